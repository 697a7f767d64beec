//! The system under test, and fault injection.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use strum::{EnumIter, IntoEnumIterator};
use tokio::time::sleep;

use super::clients::Clients;
use super::neighbor::Neighbor;
use crate::app::*;

/// Far above the low ids that writers choose.
pub const FIRST_GENERATED_ID: u64 = 1_000_000_000;
/// Between the writers' low ids and `FIRST_GENERATED_ID`, in a range that no client uses.
const FIRST_UNUSED_ID: u64 = 500_000_000;

#[derive(Debug, Clone, Copy, EnumIter)]
pub enum Fault {
    RedisFlushed,
    RedisKeyLost,
    RedisPaused,
    RedisRestored,
    RedisRolledBack,
    RedisFailover,
    MysqlCrashed,
    MysqlRestarted,
    MysqlPaused,
    MysqlDisconnected,
    SlowSelects,
    ColumnsChanged,
    TableRenamed,
    BinlogPurged,
    BinlogStalled,
    OriginKilled,
    OriginPaused,
    Rebuild,
    Reloaded,
    RowsBulkReplaced,
    NeighborTakeover,
    ReleaseSwitched,
}

pub struct System {
    pub edge: Worker,
    pub guard: Worker,
    _application: Application,
    pub origins: Vec<Origin>,
    proxies: Vec<Proxy>,
    pub neighbor: Neighbor,
    pub stack: Stack,
    /// The previous release has no Redis-protocol listener.
    pub has_resp: bool,
    /// `None` for the in-memory store.
    topology: Option<Topology>,
}

/// The binary that `cargo xtask history --upgrade-from` names.
fn get_previous_binary() -> Option<PathBuf> {
    std::env::var_os("NULLGATE_HISTORY_PREVIOUS_BINARY").map(PathBuf::from)
}

/// The origin runs a symbolic link, so that a restart can switch its release.
async fn start_origin(stack: &Stack, config: &str) -> Result<(Origin, Proxy)> {
    let proxy = Proxy::start(stack.mysql.port).await?;
    let mut installation =
        stack.install(config)?.with_variable("NULLGATE_MYSQL_URL", &xtask::mysql::format_url(proxy.port));
    installation.binary = installation.directory.path().join("nullgate");
    symlink(get_previous_binary().as_deref().unwrap_or(get_binary_path()), &installation.binary)?;
    let origin = Origin::start(installation).await?;
    origin.wait_until_protected().await?;
    Ok((origin, proxy))
}

impl System {
    /// The faults that apply to this system.
    pub fn list_faults(&self) -> Vec<Fault> {
        let is_upgrade = get_previous_binary().is_some();
        let count_occurrences = |fault| match fault {
            Fault::RedisRestored | Fault::RedisRolledBack => (self.topology == Some(Topology::Single)).into(),
            Fault::RedisFailover => self.topology.is_some_and(|topology| topology != Topology::Single).into(),
            Fault::RedisFlushed | Fault::RedisKeyLost | Fault::RedisPaused => self.topology.is_some().into(),
            Fault::NeighborTakeover => (self.topology.is_some() && !is_upgrade).into(),
            Fault::ReleaseSwitched => 8 * usize::from(is_upgrade),
            _ => 1,
        };
        Fault::iter().flat_map(|fault| std::iter::repeat_n(fault, count_occurrences(fault))).collect()
    }

    pub async fn start(topology: Option<Topology>, users_filter: &str, tokens_filter: &str) -> Result<Self> {
        let redis_topology = topology.unwrap_or(Topology::Single);
        let redis = Redis::start(
            redis_topology,
            xtask::redis::get_module_path(),
            redis_topology != Topology::Single,
            "",
        );
        let (mysql, redis) = tokio::try_join!(Mysql::start(&[]), redis)?;
        let mut stack = Stack::new(get_binary_path(), mysql, redis);
        stack.uses_redis = topology.is_some();
        stack
            .mysql
            .run_sql(&format!(
                "{} AUTO_INCREMENT = {FIRST_GENERATED_ID}; {TOKENS_TABLE}",
                xtask::mysql::USERS_TABLE
            ))
            .await?;
        let format_section = |name, filter| {
            format_resource(
                name,
                name,
                "id",
                &["id", "name"],
                &format!("filter = {filter:?}\nguards = ['/{name}/{{id}}']"),
            )
        };
        let has_resp = get_previous_binary().is_none();
        let config = [
            if has_resp { RESP_CONFIG } else { "" },
            TRUST_LOOPBACK_CONFIG,
            &format_section("users", users_filter),
            &format_section("tokens", tokens_filter),
            HIGH_RATE_LIMIT_CONFIG,
        ]
        .concat();
        let (mut origins, mut proxies) = (Vec::new(), Vec::new());
        for _ in 0..if stack.uses_redis { 2 } else { 1 } {
            let (origin, proxy) = start_origin(&stack, &config).await?;
            origins.push(origin);
            proxies.push(proxy);
        }
        let (edge, application) =
            (start_warm_edge(&origins[0], ABSENT_TOKEN).await?, Application::start().await?);
        let guard = Worker::start_guard(origins[origins.len() - 1].public.port, application.port).await?;
        // An earlier release may not isolate deployments.
        let namespace = get_previous_binary().map_or("", |_| "redis_namespace = 'neighbor'\n");
        let neighbor = Neighbor::start(&stack, &[namespace, &config].concat()).await?;
        Ok(Self {
            edge,
            guard,
            _application: application,
            origins,
            proxies,
            neighbor,
            stack,
            has_resp,
            topology,
        })
    }

    pub async fn inject_fault(&mut self, fault: Fault, random: &mut Rng, clients: &Clients) -> Result<()> {
        let duration = Duration::from_millis(random.u64(300..1_500));
        let origin_index = random.usize(..self.origins.len());
        let table = if random.bool() { "users" } else { "tokens" };
        let Stack { mysql, redis, .. } = &mut self.stack;
        match fault {
            Fault::RedisFlushed => redis.run_on_primaries("FLUSHALL").await?,
            Fault::RedisKeyLost => {
                let key = random.choice(redis.list_keys(&format!("{LEADER_KEYS}:*")).await?).unwrap();
                redis.run_command(&format!("DEL {key}")).await?
            }
            Fault::RedisPaused => {
                pause_process(&mut random.choice(&mut redis.nodes).unwrap().process, duration).await
            }
            Fault::RedisRestored | Fault::RedisRolledBack => {
                redis.run_command::<()>("SAVE").await?;
                sleep(duration).await;
                if let Fault::RedisRestored = fault {
                    return redis.restart().await;
                }
                let start = clients.get_elapsed();
                redis.run_command::<()>("DEBUG RELOAD NOSAVE").await?;
                clients
                    .history
                    .lock()
                    .unwrap()
                    .rollbacks
                    .push(start..clients.get_elapsed() + Duration::from_secs(2));
                sleep(Duration::from_secs(2)).await;
            }
            Fault::RedisFailover => {
                for key in [LEADER_KEYS, random.choice(["a", "b"]).unwrap()] {
                    redis.fail_over(key).await?;
                    redis.wait_for_replicas().await?;
                }
            }
            Fault::MysqlCrashed => mysql.restart().await?,
            Fault::MysqlRestarted => mysql.restart_cleanly().await?,
            Fault::MysqlPaused => pause_process(&mut mysql.process, duration).await,
            Fault::MysqlDisconnected => self.proxies.iter().for_each(Proxy::close_connections),
            Fault::SlowSelects => {
                for _ in 0..15 {
                    // Only a result set contains this column name.
                    let slow = random.choice(&self.proxies).unwrap().block(Traffic::Replies, "name");
                    sleep(Duration::from_millis(100)).await;
                    drop(slow);
                    sleep(Duration::from_millis(50)).await;
                }
            }
            Fault::ColumnsChanged => {
                for change in ["ADD extra INT DEFAULT 7 FIRST", "DROP extra"] {
                    mysql.run_sql(&format!("ALTER TABLE {table} {change}")).await?;
                    sleep(duration / 2).await;
                }
            }
            Fault::TableRenamed => {
                mysql.run_sql(&format!("RENAME TABLE {table} TO aside, aside TO {table}")).await?;
            }
            Fault::BinlogPurged => {
                let _reconnect_block: Vec<_> = self
                    .proxies
                    .iter()
                    .map(|proxy| proxy.block(Traffic::Requests, "@source_heartbeat_period"))
                    .collect();
                self.proxies.iter().for_each(Proxy::close_connections);
                sleep(duration).await;
                mysql.run_sql("FLUSH BINARY LOGS; PURGE BINARY LOGS BEFORE NOW() + INTERVAL 1 DAY").await?;
            }
            Fault::BinlogStalled => {
                let _binlog_block: Vec<_> =
                    self.proxies.iter().map(|proxy| proxy.block(Traffic::Binlog, "")).collect();
                sleep(duration * 2).await;
            }
            Fault::OriginKilled => self.origins[origin_index].restart().await?,
            Fault::OriginPaused => {
                let last = self.origins.len() - 1;
                let leader =
                    if self.origins[last].get_status().await["is_keeper"] == true { last } else { 0 };
                pause_process(&mut self.origins[leader].process, Duration::from_secs(3) + duration).await;
            }
            Fault::Reloaded => {
                // Reordering the columns changes the row shape.
                let orders = [r#"["id", "name"]"#, r#"["name", "id"]"#];
                let reorder = |file: String| {
                    let current_index = usize::from(file.contains(orders[1]));
                    file.replace(orders[current_index], orders[1 - current_index])
                };
                let log_output = self.origins[origin_index].reload(reorder).await?;
                assert!(log_output.contains("reloaded"), "{log_output}");
            }
            Fault::RowsBulkReplaced => {
                let purge = format!(
                    "DELETE FROM users WHERE id BETWEEN {FIRST_UNUSED_ID} AND {FIRST_UNUSED_ID} + 9999"
                );
                mysql
                    .run_sql(&format!(
                        "BEGIN; {purge}; {}; COMMIT",
                        xtask::mysql::build_import_statement(FIRST_UNUSED_ID, 10)
                    ))
                    .await?;
            }
            Fault::NeighborTakeover => self.neighbor.take_over(redis, duration).await?,
            Fault::ReleaseSwitched => {
                let (origin, previous) = (&mut self.origins[origin_index], get_previous_binary().unwrap());
                let link = origin.installation.binary.clone();
                let target =
                    if std::fs::read_link(&link)? == previous { get_binary_path() } else { &previous };
                origin.process.stop().await?;
                std::fs::remove_file(&link)?;
                symlink(target, &link)?;
                origin.restart().await?;
            }
            Fault::Rebuild => {
                for job in ["publish", "rebuild"] {
                    let (code, output) = self.origins[origin_index].installation.run_command(job).await?;
                    assert_eq!(code, 0, "{output}");
                }
            }
        }
        Ok(())
    }
}

async fn pause_process(process: &mut xtask::process::Process, duration: Duration) {
    process.send_signal(Signal::SIGSTOP);
    sleep(duration).await;
    process.send_signal(Signal::SIGCONT);
}
