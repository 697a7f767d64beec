//! MySQL and Redis together, and origins configured for them.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::mysql::{self, Mysql};
use crate::origin::{Installation, Origin};
use crate::redis::{self, Redis, Topology};
use crate::server::Server;

pub const USERS_CONFIG: &str = r#"
[resources.users]
table = "users"
key = "id"
columns = ["id", "name", "email"]
writable = ["name", "email"]
public = true
min_key = 1
max_key = 10_000_000_000
"#;

/// Enables the check route for loopback clients. It must precede every TOML section.
pub const TRUST_LOOPBACK_CONFIG: &str = "trusted_proxies = [\"127.0.0.1\"]\n";

/// Enables the rate limiter with a limit that no test reaches.
pub const HIGH_RATE_LIMIT_CONFIG: &str = "\n[rate_limit]\nrequests = 4_000_000_000\n";

/// If this is set, origins get no `redis_url`, and so use the in-memory store.
pub const IN_MEMORY_VARIABLE: &str = "NULLGATE_TEST_IN_MEMORY";

/// Returns the TOML section of a public resource `name` that serves `column` of `table`.
pub fn format_resource_section(name: &str, table: &str, column: &str) -> String {
    format!("\n[resources.{name}]\ntable = '{table}'\nkey = 'id'\ncolumns = ['{column}']\npublic = true\n")
}

pub struct Stack {
    pub mysql: Mysql,
    pub redis: Redis,
    pub uses_redis: bool,
    binary: PathBuf,
}

impl Stack {
    /// Starts MySQL and Redis. Redis loads RedisBloom if `NULLGATE_REDISBLOOM` is set.
    pub async fn start(binary: &Path, topology: Topology, mysql_flags: &[&str]) -> Result<Self> {
        Self::start_on(Server::from_env()?, binary, topology, mysql_flags).await
    }

    pub async fn start_on(
        server: Server,
        binary: &Path,
        topology: Topology,
        mysql_flags: &[&str],
    ) -> Result<Self> {
        let flags: Vec<_> = mysql_flags.iter().map(ToString::to_string).collect();
        let (mysql, redis) = tokio::try_join!(
            Mysql::start_on(server, &flags),
            Redis::start(topology, redis::get_module_path(), false, "")
        )?;
        Ok(Self::new(binary, mysql, redis))
    }

    pub fn new(binary: &Path, mysql: Mysql, redis: Redis) -> Self {
        Self {
            mysql,
            redis,
            uses_redis: std::env::var_os(IN_MEMORY_VARIABLE).is_none(),
            binary: binary.to_owned(),
        }
    }

    /// Origins that are installed from now on use the in-memory store.
    pub fn without_redis(self) -> Self {
        Self { uses_redis: false, ..self }
    }

    /// Creates an installation whose `nullgate.toml` is this stack's server URLs followed by `config`.
    pub fn install(&self, config: &str) -> Result<Installation> {
        let mut settings = self.format_mysql_setting();
        if self.uses_redis {
            settings += &format!("redis_url = \"{}\"\n", redis::format_url(self.redis.nodes[0].port));
            settings += &self.redis.format_sentinel_setting();
        }
        Installation::new(&self.binary, &(settings + config))
    }

    /// As [`Self::install`], always with the in-memory store.
    pub fn install_without_redis(&self, config: &str) -> Result<Installation> {
        Installation::new(&self.binary, &(self.format_mysql_setting() + config))
    }

    fn format_mysql_setting(&self) -> String {
        format!("mysql_url = \"{}\"\n", mysql::format_url(self.mysql.port))
    }

    /// Starts an origin with `config`, and waits until all its resources are protected.
    pub async fn start_origin(&self, config: &str) -> Result<Origin> {
        let origin = Origin::start(self.install(config)?).await?;
        origin.wait_until_protected().await?;
        Ok(origin)
    }
}
