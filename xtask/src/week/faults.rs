//! The operations of `cargo xtask week` in which one resource has a fault.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::sleep;
use xtask::mysql::execute;
use xtask::redis::LEADER_KEYS;
use xtask::stack::format_resource_section;
use xtask::wait::wait_until;

use super::fleet::Fleet;

const TIMEOUT: Duration = Duration::from_secs(300);
const KILL_COUNT: usize = 3;

/// Runs a dump's statements for `orders`, and restarts both origins while they have it locked.
pub async fn restore_orders(fleet: &mut Fleet) -> Result<()> {
    let mut session = fleet.stack.mysql.open_session().await?;
    let start = "CREATE TABLE dumped LIKE orders; INSERT INTO dumped SELECT * FROM orders; DROP TABLE orders; \
        CREATE TABLE orders LIKE dumped; LOCK TABLES orders WRITE, dumped READ; ALTER TABLE orders DISABLE KEYS";
    execute(&mut session, start).await?;
    fleet.restart_origins().await?;
    let finish = "INSERT INTO orders SELECT * FROM dumped; ALTER TABLE orders ENABLE KEYS; UNLOCK TABLES; DROP TABLE dumped";
    execute(&mut session, finish).await.map(drop)
}

pub async fn restart_without_orders(fleet: &mut Fleet) -> Result<()> {
    fleet.stack.mysql.run_sql("RENAME TABLE orders TO elsewhere").await?;
    fleet.restart_origins().await?;
    fleet.reload_origins(|config| config).await?;
    fleet.stack.mysql.run_sql("RENAME TABLE elsewhere TO orders").await.map(drop)
}

/// Adds a resource whose filter needs more than Redis can free, until the fault has lasted for 10 s.
pub async fn add_oversized_filter(fleet: &mut Fleet) -> Result<()> {
    let redis = &fleet.stack.redis;
    // Large cached rows could be evicted for it.
    for key in redis.list_keys("*:row:documents:*").await? {
        redis.run_command::<()>(&format!("DEL {key}")).await?;
    }
    let used_bytes: u64 =
        redis.nodes[0].get_info_field("used_memory").await.context("Redis has no used_memory")?.parse()?;
    let limit = format!("CONFIG SET maxmemory-policy volatile-lru maxmemory {}", used_bytes + 2_000_000);
    redis.run_command::<()>(&limit).await?;
    let section = format_resource_section("oversized", "users", "id") + "error_rate = 1e-9\n";
    fleet.reload_origins(|config| config + &section).await?;
    wait_until(TIMEOUT, async || fleet.origins[0].get_status().await.to_string().contains("bytes in Redis"))
        .await?;
    sleep(Duration::from_secs(10)).await;
    fleet.reload_origins(|config| config.replace(&section, "")).await?;
    let is_removed = async || {
        !fleet
            .stack
            .redis
            .run_command::<Vec<String>>(&format!("ZRANGE {LEADER_KEYS}:wanted 0 -1"))
            .await
            .is_ok_and(|specs| specs.concat().contains("oversized"))
    };
    wait_until(TIMEOUT, is_removed).await?;
    fleet.stack.redis.run_command("CONFIG SET maxmemory 0").await
}

/// Rebuilds `users` while its scan's connection is killed and a resource is added. Returns the scan's
/// progress as a note.
pub async fn interrupt_rebuild(fleet: &mut Fleet) -> Result<String> {
    fleet.stack.redis.run_command::<()>(&format!("SADD {LEADER_KEYS}:requests rebuild:users")).await?;
    let section = format_resource_section("added", "tags", "id");
    let mut scanned_counts = Vec::new();
    for index in 0..KILL_COUNT {
        let has_killed =
            async || fleet.stack.mysql.kill_statements("LIMIT 10000").await.is_ok_and(|count| count > 0);
        wait_until(TIMEOUT, has_killed).await?;
        if index == 1 {
            fleet.reload_origins(|config| config + &section).await?;
        }
        sleep(Duration::from_secs(1)).await;
        scanned_counts
            .extend(fleet.origins[0].get_resource_status("users").await["build"]["scanned"].as_u64());
    }
    fleet.reload_origins(|config| config.replace(&section, "")).await?;
    Ok(format!("keys scanned after each kill: {scanned_counts:?}"))
}
