//! Private Redis servers: standalone, a primary behind Sentinel, or a cluster of three primaries.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, InfoDict, Value, cmd};
use tempfile::TempDir;

use crate::process::{Process, find_free_port};
use crate::resp::parse_command;
use crate::tools::{self, REDIS};
use crate::wait;

/// The start of the names of the leader's keys, for the database `app`.
pub const LEADER_KEYS: &str = "nullgate:v1:{app}";
/// Names the RedisBloom module for the servers to load.
pub const MODULE_VARIABLE: &str = "NULLGATE_REDISBLOOM";
pub const TOPOLOGY_VARIABLE: &str = "NULLGATE_TEST_REDIS";

const CONVERGENCE_TIMEOUT: Duration = Duration::from_secs(60);
const SLOT_COUNT: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Topology {
    Single,
    Sentinel,
    Cluster,
}

impl Topology {
    fn get_primary_count(self) -> usize {
        if self == Self::Cluster { 3 } else { 1 }
    }

    pub fn from_env() -> Result<Self> {
        let name = std::env::var(TOPOLOGY_VARIABLE).unwrap_or_else(|_| "single".to_owned());
        clap::ValueEnum::from_str(&name, true).map_err(anyhow::Error::msg)
    }
}

/// Returns the path of the RedisBloom module, if `MODULE_VARIABLE` is set.
pub fn get_module_path() -> Option<PathBuf> {
    std::env::var_os(MODULE_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

pub struct LoggedScript {
    pub duration: Duration,
    /// The number of arguments after the first 31, which are all that Redis logs.
    pub omitted_argument_count: u64,
}

pub struct Node {
    pub process: Process,
    pub port: u16,
    pub directory: TempDir,
}

impl Node {
    /// Starts a server. `settings` are lines of `redis.conf`, and `flags` are command-line arguments.
    pub async fn start(settings: &str, flags: &[&str]) -> Result<Self> {
        let (directory, port) = (tempfile::tempdir()?, find_free_port());
        let config = directory.path().join("redis.conf");
        std::fs::write(
            &config,
            format!("bind 127.0.0.1\nport {port}\ndir {:?}\n{settings}\n", directory.path()),
        )?;
        let mut command = tools::build_command(REDIS.resolve_path()?);
        command.arg(config).args(flags);
        let mut node =
            Self { process: Process::spawn(command, directory.path().join("log"))?, port, directory };
        node.process.wait_for_port(port).await?;
        Ok(node)
    }

    pub async fn restart(&mut self) -> Result<()> {
        self.process.restart()?;
        self.process.wait_for_port(self.port).await
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(Duration::from_secs(10)));
        let mut connection = Client::open(("127.0.0.1", self.port))?
            .get_multiplexed_async_connection_with_config(&config)
            .await?;
        Ok(command.query_async(&mut connection).await?)
    }

    /// Runs `command_line`, split at spaces, so no argument may contain one.
    pub async fn run_command<T: FromRedisValue>(&self, command_line: &str) -> Result<T> {
        self.query(&parse_command(command_line)).await
    }

    /// Returns `field` of `INFO all`, or `None` if it is missing or the server doesn't respond.
    pub async fn get_info_field(&self, field: &str) -> Option<String> {
        self.run_command::<InfoDict>("INFO all").await.ok()?.get(field)
    }

    pub async fn get_received_bytes(&self) -> Result<f64> {
        Ok(self
            .get_info_field("total_net_input_bytes")
            .await
            .context("can't read total_net_input_bytes from Redis")?
            .parse()?)
    }

    /// Returns the script calls in the slow log.
    pub async fn get_logged_scripts(&self) -> Result<Vec<LoggedScript>> {
        let mut scripts = Vec::new();
        for entry in self.run_command::<Vec<Vec<Value>>>("SLOWLOG GET -1").await? {
            let (micros, arguments): (u64, Vec<Vec<u8>>) =
                (redis::from_redis_value_ref(&entry[2])?, redis::from_redis_value_ref(&entry[3])?);
            let last = String::from_utf8_lossy(&arguments[arguments.len() - 1]);
            let further_arguments =
                last.strip_circumfix("... (", " more arguments)").map_or(Ok(0), str::parse)?;
            if arguments[0].starts_with(b"EVAL") {
                scripts.push(LoggedScript {
                    duration: Duration::from_micros(micros),
                    omitted_argument_count: further_arguments,
                });
            }
        }
        Ok(scripts)
    }

    /// Returns how many times the server has run `command`.
    pub async fn count_calls(&self, command: &str) -> Result<u64> {
        let counts = self
            .run_command::<InfoDict>("INFO commandstats")
            .await?
            .get::<String>(&format!("cmdstat_{command}"));
        counts.map_or(Ok(0), |counts| Ok(counts.split([',', '=']).nth(1).unwrap_or_default().parse()?))
    }

    /// Returns whether the reply to `command_line` contains `expected`.
    async fn reply_contains(&self, command_line: &str, expected: &str) -> bool {
        self.run_command::<Value>(command_line)
            .await
            .is_ok_and(|reply| format!("{reply:?}").contains(expected))
    }

    /// Makes this node a replica of `primary`, and waits for the initial sync.
    pub async fn replicate_from(&self, primary: &Self) -> Result<()> {
        self.run_command::<()>(&format!("REPLICAOF 127.0.0.1 {}", primary.port)).await?;
        wait::wait_until(CONVERGENCE_TIMEOUT, async || self.is_in_sync().await).await.map(drop)
    }

    async fn is_in_sync(&self) -> bool {
        self.get_info_field("master_link_status").await.as_deref() == Some("up")
    }
}

pub struct Redis {
    pub nodes: Vec<Node>,
    pub sentinel: Option<Node>,
    topology: Topology,
}

impl Redis {
    /// Starts the servers of `topology`. With `with_replicas`, every primary gets a replica.
    pub async fn start(
        topology: Topology,
        module: Option<PathBuf>,
        with_replicas: bool,
        settings: &str,
    ) -> Result<Self> {
        let module = module.map_or_default(|path| format!("loadmodule {path:?}"));
        let primary_count = topology.get_primary_count();
        let mut nodes = Vec::new();
        for _ in 0..primary_count * (1 + usize::from(with_replicas)) {
            let cluster = match topology {
                Topology::Cluster => {
                    format!(
                        "cluster-enabled yes\ncluster-node-timeout 2000\ncluster-port {}",
                        find_free_port()
                    )
                }
                _ => String::new(),
            };
            let common = "save \"\"\nrepl-diskless-sync-delay 0\nenable-debug-command local";
            nodes.push(Node::start(&format!("{common}\n{module}\n{cluster}\n{settings}"), &[]).await?);
        }
        let mut redis = Self { nodes, sentinel: None, topology };
        match topology {
            Topology::Cluster => redis.form_cluster(primary_count).await?,
            _ if with_replicas => redis.nodes[1].replicate_from(&redis.nodes[0]).await?,
            _ => {}
        }
        if topology == Topology::Sentinel {
            let monitor = format!("monitor main 127.0.0.1 {} 1", redis.nodes[0].port);
            let lines = [&monitor, "down-after-milliseconds main 1000", "failover-timeout main 3000"]
                .map(|line| format!("sentinel {line}"));
            redis.sentinel = Some(Node::start(&lines.join("\n"), &["--sentinel"]).await?);
        }
        if with_replicas {
            redis.wait_for_replicas().await?;
        }
        Ok(redis)
    }

    async fn form_cluster(&self, primary_count: usize) -> Result<()> {
        for (index, node) in self.nodes.iter().enumerate() {
            let (_, bus_port): (String, u16) = node.run_command("CONFIG GET cluster-port").await?;
            node.run_command::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1)).await?;
            if index < primary_count {
                let (first, last) =
                    (index * SLOT_COUNT / primary_count, (index + 1) * SLOT_COUNT / primary_count - 1);
                node.run_command::<()>(&format!("CLUSTER ADDSLOTSRANGE {first} {last}")).await?;
            }
            for earlier_node in &self.nodes[..index] {
                earlier_node
                    .run_command::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus_port}", node.port))
                    .await?;
            }
        }
        for node in &self.nodes {
            wait::wait_until(CONVERGENCE_TIMEOUT, async || {
                node.reply_contains("CLUSTER INFO", "cluster_state:ok").await
            })
            .await?;
        }
        for (primary, replica) in self.nodes.iter().zip(&self.nodes[primary_count..]) {
            let id: String = primary.run_command("CLUSTER MYID").await?;
            replica.run_command::<()>(&format!("CLUSTER REPLICATE {id}")).await?;
        }
        Ok(())
    }

    /// Returns the `redis_sentinel` line of `nullgate.toml`, or an empty string without a Sentinel.
    pub fn format_sentinel_setting(&self) -> String {
        let setting = |sentinel: &Node| {
            format!("redis_sentinel = {{ name = \"main\", urls = [\"{}\"] }}\n", format_url(sentinel.port))
        };
        self.sentinel.as_ref().map_or_default(setting)
    }

    pub async fn get_primaries(&self) -> Vec<&Node> {
        let mut primaries = Vec::new();
        for node in &self.nodes {
            primaries
                .extend((node.get_info_field("role").await.as_deref() == Some("master")).then_some(node));
        }
        primaries
    }

    pub async fn run_on_primaries(&self, command_line: &str) -> Result<()> {
        for primary in self.get_primaries().await {
            primary.run_command::<Value>(command_line).await?;
        }
        Ok(())
    }

    /// Runs `command_line` on the primary that owns its key.
    pub async fn run_command<T: FromRedisValue>(&self, command_line: &str) -> Result<T> {
        let mut result = Err(anyhow::anyhow!("there is no primary"));
        for primary in self.get_primaries().await {
            result = primary.run_command(command_line).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    pub async fn list_keys(&self, pattern: &str) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        for primary in self.get_primaries().await {
            keys.extend(primary.query::<Vec<String>>(cmd("KEYS").arg(pattern)).await?);
        }
        Ok(keys)
    }

    /// Returns the memory usage in bytes of the keys that start with `prefix`.
    pub async fn get_memory_usage(&self, prefix: &str) -> Result<u64> {
        let mut bytes = 0;
        for key in self.list_keys(&format!("{prefix}*")).await? {
            bytes +=
                self.run_command::<Option<u64>>(&format!("MEMORY USAGE {key} SAMPLES 0")).await?.unwrap_or(0);
        }
        Ok(bytes)
    }

    pub async fn restart(&mut self) -> Result<()> {
        self.nodes.iter_mut().for_each(|node| node.process.kill());
        for node in &mut self.nodes {
            node.restart().await?;
        }
        Ok(())
    }

    /// Kills the primary that owns `key`, waits until its replica is promoted, and restarts it.
    pub async fn fail_over(&mut self, key: &str) -> Result<()> {
        let mut owner_index = None;
        for (index, node) in self.nodes.iter().enumerate() {
            if node.get_info_field("role").await.as_deref() == Some("master")
                && node.query::<bool>(cmd("EXISTS").arg(key)).await.is_ok()
            {
                owner_index = Some(index);
            }
        }
        let (owner_index, primary_count) =
            (owner_index.context("no primary has the key")?, self.topology.get_primary_count());
        if self.topology == Topology::Single {
            bail!("the topology `single` has no automatic failover");
        }
        self.nodes[owner_index].process.kill();
        wait::wait_until(CONVERGENCE_TIMEOUT, async || self.get_primaries().await.len() == primary_count)
            .await
            .context("no replica was promoted")?;
        self.nodes[owner_index].restart().await?;
        wait::wait_until(CONVERGENCE_TIMEOUT, async || self.get_primaries().await.len() == primary_count)
            .await
            .context("the restarted primary did not become a replica")
            .map(drop)
    }

    /// Waits until every replica is eligible for promotion.
    pub async fn wait_for_replicas(&self) -> Result<()> {
        // Each poll counts all nodes, since a busy machine can cause a failover that changes their roles.
        let are_in_sync = async || {
            let mut in_sync_count = 0;
            for node in &self.nodes {
                in_sync_count += usize::from(node.is_in_sync().await);
            }
            in_sync_count == self.nodes.len() - self.topology.get_primary_count()
        };
        wait::wait_until(CONVERGENCE_TIMEOUT, are_in_sync).await.context("the replicas did not sync")?;
        if let Some(sentinel) = &self.sentinel {
            wait::wait_until(CONVERGENCE_TIMEOUT, async || {
                sentinel.reply_contains("SENTINEL REPLICAS main", "\"ok\"").await
            })
            .await?;
        }
        Ok(())
    }
}

pub fn format_url(port: u16) -> String {
    format!("redis://127.0.0.1:{port}")
}
