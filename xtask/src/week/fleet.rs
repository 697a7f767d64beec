//! The servers for `cargo xtask week`: MySQL with its tables, Redis, and two origins.

use std::time::Duration;

use anyhow::{Result, ensure};
use xtask::origin::{Origin, build_release};
use xtask::redis::Topology;
use xtask::stack::{HIGH_RATE_LIMIT_CONFIG, Stack, USERS_CONFIG, format_resource_section};
use xtask::wait::wait_until;

pub const DOCUMENT_COUNT: u64 = 2_000;
pub const ORDER_COUNT: u64 = 100_000;
const PROTECTION_TIMEOUT: Duration = Duration::from_secs(900);

/// Imports use the ids below the `AUTO_INCREMENT` value.
const SCHEMA_SQL: &str = "ALTER TABLE users ADD clicks INT NOT NULL DEFAULT 0; ALTER TABLE users AUTO_INCREMENT = 3000000000; \
    CREATE TABLE orders (id INT PRIMARY KEY, total INT); CREATE TABLE documents (id INT PRIMARY KEY, body LONGTEXT); \
    CREATE TABLE tags (id SERIAL); INSERT INTO tags VALUES (1); \
    CREATE DATABASE other; CREATE TABLE other.log (id SERIAL, note INT)";

pub struct Fleet {
    pub origins: [Origin; 2],
    pub stack: Stack,
    /// The users with ids `1..=row_count` exist for the whole run.
    pub row_count: u64,
}

impl Fleet {
    pub async fn start(row_count: u64) -> Result<Self> {
        let binary = build_release()?.join("nullgate");
        let flags =
            ["--innodb-buffer-pool-size=3G", "--innodb-redo-log-capacity=1G", "--max-allowed-packet=1G"];
        let stack = Stack::start(&binary, Topology::Single, &flags).await?;
        eprintln!("Creating {row_count} users");
        stack.mysql.create_users(row_count).await?;
        stack.mysql.run_sql(SCHEMA_SQL).await?;
        stack.mysql.insert_rows("orders", "n, n", ORDER_COUNT).await?;
        stack.mysql.insert_rows("documents", "n, REPEAT('x', 200000)", DOCUMENT_COUNT).await?;
        stack
            .redis
            .run_command::<()>("CONFIG SET slowlog-log-slower-than 1000 slowlog-max-len 100000")
            .await?;

        let other_resources = format_resource_section("orders", "orders", "total")
            + &format_resource_section("documents", "documents", "body")
            + &format_resource_section("tags", "tags", "id");
        let config = [HIGH_RATE_LIMIT_CONFIG, USERS_CONFIG, &other_resources].concat();
        let origins = [stack.start_origin(&config).await?, stack.start_origin(&config).await?];
        Ok(Self { origins, stack, row_count })
    }

    pub async fn wait_until_protected(&self) -> Result<()> {
        for origin in &self.origins {
            wait_until(PROTECTION_TIMEOUT, async || origin.is_protected().await).await?;
        }
        Ok(())
    }

    /// Restarts the origins in turn, each once the other is ready.
    pub async fn restart_origins(&mut self) -> Result<()> {
        // The first leader restarts last, so a new origin depends on an old one.
        for origin in self.origins.iter_mut().rev() {
            origin.process.stop().await?;
            origin.restart().await?;
            wait_until(PROTECTION_TIMEOUT, async || origin.is_ready().await).await?;
            // Wait for the load balancer's next readiness probe.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    pub async fn reload_origins(&mut self, edit: impl Fn(String) -> String) -> Result<()> {
        for origin in &mut self.origins {
            let log_output = origin.reload(&edit).await?;
            ensure!(log_output.contains("reloaded"), log_output);
        }
        Ok(())
    }

    /// Runs `nullgate {command}` with the first origin's configuration, and fails unless it succeeds.
    pub async fn run_job(&self, command: &str) -> Result<()> {
        let mut command = tokio::process::Command::from(self.origins[0].installation.build_command(command));
        let output = command.kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }

    /// Resets the peak memory and Redis's slow log, and returns [`Self::get_build_count`].
    pub async fn reset_statistics(&self) -> Result<u64> {
        for origin in &self.origins {
            origin.process.reset_peak_memory()?;
        }
        self.stack.redis.run_command::<()>("SLOWLOG RESET").await?;
        Ok(self.get_build_count().await)
    }

    /// Returns the number of finished builds of the `users` filter.
    pub async fn get_build_count(&self) -> u64 {
        self.origins[0].get_resource_status("users").await["builds_finished"].as_u64().unwrap_or(0)
    }

    /// Returns the higher of the two origins' peak memory, in bytes.
    pub fn get_peak_memory(&self) -> Result<u64> {
        Ok(self.origins[0].process.get_peak_memory()?.max(self.origins[1].process.get_peak_memory()?))
    }

    pub async fn get_max_script_duration(&self) -> Result<Duration> {
        let scripts = self.stack.redis.nodes[0].get_logged_scripts().await?;
        Ok(scripts.iter().map(|script| script.duration).max().unwrap_or_default())
    }

    pub fn read_logs(&self) -> [String; 2] {
        self.origins.each_ref().map(|origin| origin.process.read_log())
    }
}
