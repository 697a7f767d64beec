//! Many resources and origins on one Redis, which may be far away or have another time.

use std::time::{Duration, SystemTime};

use xtask::distance::LatencyProxy;

use super::*;

#[tokio::test]
async fn thirty_busy_resources_stay_protected_with_a_distant_redis() -> Result<()> {
    let stack = start_single_redis_with_users().await?;
    let config = stack.mysql.create_small_tables(30).await? + HIGH_RATE_LIMIT_CONFIG;
    // A round trip for each resource would exceed the read barrier's timeout.
    let proxy = LatencyProxy::start(stack.redis.nodes[0].port, Duration::from_millis(40)).await?;
    let url = xtask::redis::format_url(proxy.port);
    let origin = Origin::start(stack.install(&config)?.with_variable("NULLGATE_REDIS_URL", &url)).await?;
    origin.wait_until_protected().await?;
    let list_paths = || (0..30).step_by(2).map(|index| format!("/small{index}/{}", 1_000_000 + index));
    tokio::select! {
        Err(error) = stack.mysql.write_small_tables(30) => Err(error),
        outcome = wait_until_all_stopped(&origin, 3, list_paths) => outcome,
    }
}

/// Returns the number of commands that Redis runs for 8 commits of an idle leader, besides the test's own.
async fn count_idle_commands(redis: &Redis) -> Result<u64> {
    let node = &redis.nodes[0];
    node.run_command::<()>("CONFIG RESETSTAT").await?;
    // Each commit renames the state twice.
    wait_until(TIMEOUT, async || node.count_calls("rename").await.is_ok_and(|count| count >= 16)).await?;
    let total: u64 = node.get_info_field("total_commands_processed").await.unwrap().parse()?;
    Ok(total.saturating_sub(node.count_calls("info").await? + node.count_calls("client|setinfo").await?))
}

#[tokio::test]
async fn small_resources_cost_redis_little_memory_and_no_idle_commands() -> Result<()> {
    const RESOURCE_COUNT: u64 = 100;
    let stack = start_single_redis_with_users().await?;
    stack.mysql.create_small_tables(1).await?;
    let format_sections = |indexes: std::ops::Range<u64>| -> String {
        indexes.map(|index| format_resource(&format!("r{index}"), "small0", "id", &["id"], "")).collect()
    };
    let mut origin = stack.start_origin(&format_sections(0..4)).await?;
    let few_count = count_idle_commands(&stack.redis).await?;
    origin.reload(|config| config + &format_sections(4..RESOURCE_COUNT)).await?;
    origin.wait_until_protected().await?;
    let many_count = count_idle_commands(&stack.redis).await?;
    assert!(many_count < few_count * 2, "{many_count} commands, against {few_count}");
    let bytes = stack.redis.get_memory_usage(LEADER_KEYS).await?;
    assert!(bytes < RESOURCE_COUNT * 30_000, "{bytes} bytes");
    Ok(())
}

/// Starts an origin whose system time is off by `offset`, in libfaketime's notation.
async fn start_skewed_origin(stack: &Stack, config: &str, offset: &str) -> Result<Origin> {
    let library = format!("../lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    let program = xtask::tools::FAKETIME.resolve_path()?;
    let library = program.parent().unwrap().join(library).canonicalize()?;
    let installation = stack.install(config)?.with_variable("LD_PRELOAD", library.to_str().unwrap());
    Origin::start(
        installation.with_variable("FAKETIME", offset).with_variable("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
    )
    .await
}

#[tokio::test]
async fn skewed_clocks_affect_no_stored_time() -> Result<()> {
    let stack = start_single_redis_with_users().await?;
    let config = add_other_resource(&stack).await?;
    let leader = start_skewed_origin(&stack, &build_users_config(), "+365d").await?;
    leader.wait_until_protected().await?;
    let follower = start_skewed_origin(&stack, &config, "-17").await?;
    follower.wait_until_protected().await?;
    let get_year = |origin: &Origin| origin.process.read_log()[..4].to_owned();
    assert_ne!(get_year(&leader), get_year(&follower), "the clocks are not skewed");

    // Announcements last 20 s, and are renewed every 5 s.
    let expiries: Vec<(String, u64)> =
        stack.redis.run_command(&format!("ZRANGE {LEADER_KEYS}:wanted 0 -1 WITHSCORES")).await?;
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    assert_eq!(expiries.len(), 2);
    assert!(
        expiries.iter().all(|(_, expiry)| (now + 10..=now + 21).contains(expiry)),
        "{expiries:?} at {now}"
    );
    let document: String = stack.redis.run_command(&format!("HGET {LEADER_KEYS}:state document")).await?;
    let built_at = serde_json::from_str::<serde_json::Value>(&document)?["resources"]["users"]["generation"]
        ["built_at"]
        .clone();
    assert!(built_at.as_u64().is_some_and(|built_at| now.abs_diff(built_at) < 300), "{built_at} at {now}");
    assert_eq!(get_build_count(&follower, "users").await, 1);
    Ok(())
}
