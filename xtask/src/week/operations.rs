//! The maintenance operations and faults that `cargo xtask week` applies.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::time::{interval, sleep, timeout};
use xtask::http::format_batch_query;
use xtask::mysql::{build_import_statement, execute};
use xtask::stack::{USERS_CONFIG, format_resource_section};

use super::faults;
use super::fleet::{DOCUMENT_COUNT, Fleet, ORDER_COUNT};
use super::traffic::Traffic;

const OBSERVATION_PERIOD: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, strum::Display, strum::EnumIter)]
pub enum Operation {
    #[strum(to_string = "Nothing but the traffic")]
    Baseline,
    #[strum(to_string = "Rolling restart: new resource, `filter` and `columns`")]
    Rollout,
    #[strum(to_string = "Rollback by SIGHUP")]
    Rollback,
    #[strum(to_string = "`ALTER`: two columns and a comment")]
    AddColumns,
    #[strum(to_string = "`ALTER`: an index")]
    AddIndex,
    #[strum(to_string = "150,000 rows in one transaction")]
    Insert,
    #[strum(to_string = "MySQL restarts cleanly")]
    Restart,
    #[strum(to_string = "`pt-table-checksum`, and a statement-format write a second")]
    Checksum,
    #[strum(to_string = "Another table locked for 6 s")]
    Lock,
    #[strum(to_string = "20 cold batches of 200 kB rows")]
    ColdBatches,
    #[strum(to_string = "50 clients that don't read")]
    SlowClients,
    #[strum(to_string = "A rebuild in a full `noeviction` Redis")]
    FullRedis,
    #[strum(to_string = "500 commits a second elsewhere, 50 resources, no traffic")]
    UnrelatedCommits,
    #[strum(to_string = "A dump restores another table, across a leader change")]
    Restore,
    #[strum(to_string = "A restart and a reload while another table is missing")]
    MissingTable,
    #[strum(to_string = "A compressed transaction of 1 GB elsewhere")]
    CompressedTransaction,
    #[strum(to_string = "A row of 200 MB in another table")]
    LargeRow,
    #[strum(to_string = "A new filter that doesn't fit in Redis")]
    OversizedFilter,
    #[strum(to_string = "A rebuild with killed connections and a reload")]
    InterruptedRebuild,
    #[strum(to_string = "A snapshot is published")]
    Publish,
    #[strum(to_string = "2 million rows imported during a rebuild")]
    Import,
    #[strum(to_string = "`pt-online-schema-change`, with its table swap")]
    OnlineSchemaChange,
}

impl Operation {
    /// Runs the operation, and returns an optional note for its row of the table.
    pub async fn run(self, fleet: &mut Fleet, traffic: &Traffic) -> Result<Option<String>> {
        let run_sql = async |statements: &str| fleet.stack.mysql.run_sql(statements).await.map(drop);
        match self {
            Self::Baseline => {}
            Self::Rollout => run_rolling_restart(fleet).await?,
            Self::Rollback => fleet.reload_origins(|config| config.replace(&build_rollout_config(), USERS_CONFIG)).await?,
            Self::AddColumns => {
                run_sql("ALTER TABLE users ADD note TEXT; ALTER TABLE users ADD tier INT FIRST; ALTER TABLE users COMMENT 'people'").await?
            }
            Self::AddIndex => run_sql("ALTER TABLE users ADD INDEX (clicks)").await?,
            Self::Insert => run_sql(&build_import_statement(1_000_000_000, 150)).await?,
            Self::Restart => fleet.stack.mysql.restart_cleanly().await?,
            Self::Checksum => run_checksum(fleet).await?,
            Self::Lock => lock_orders_table(fleet).await?,
            Self::ColdBatches => return request_cold_batches(fleet).await.map(Some),
            Self::SlowClients => connect_slow_clients(fleet).await?,
            Self::FullRedis => rebuild_in_full_redis(fleet).await?,
            Self::UnrelatedCommits => return measure_unrelated_commits(fleet, traffic).await.map(Some),
            Self::Restore => faults::restore_orders(fleet).await?,
            Self::MissingTable => faults::restart_without_orders(fleet).await?,
            Self::CompressedTransaction => fleet.stack.mysql.commit_compressed_transaction("other.bulk", 1_000).await?,
            Self::LargeRow => run_sql("INSERT INTO documents VALUES (0, REPEAT('x', 200000000))").await?,
            Self::OversizedFilter => faults::add_oversized_filter(fleet).await?,
            Self::InterruptedRebuild => return faults::interrupt_rebuild(fleet).await.map(Some),
            Self::Publish => fleet.run_job("publish users").await?,
            Self::Import => tokio::try_join!(fleet.run_job("rebuild users"), import_in_batches(fleet)).map(drop)?,
            Self::OnlineSchemaChange => {
                let arguments = ["--execute", "--no-check-alter", "--alter", "ADD score INT"];
                run_percona_tool(fleet, "pt-online-schema-change", &arguments, ",D=app,t=users").await?
            }
        }
        // An operation's side effects may start only after it returns.
        sleep(OBSERVATION_PERIOD).await;
        Ok(None)
    }
}

/// Returns the resource sections that the rollout deploys.
fn build_rollout_config() -> String {
    let users =
        USERS_CONFIG.replace(r#"columns = ["id", "name", "email"]"#, r#"columns = ["name", "email"]"#);
    format!("{users}filter = 'exact'\n{}", format_resource_section("totals", "orders", "id"))
}

async fn run_rolling_restart(fleet: &mut Fleet) -> Result<()> {
    for origin in &fleet.origins {
        origin.edit_config(|config| config.replace(USERS_CONFIG, &build_rollout_config()))?;
    }
    fleet.restart_origins().await
}

/// Inserts 2 million users in transactions of 50,000 rows.
async fn import_in_batches(fleet: &Fleet) -> Result<()> {
    for index in 0..40 {
        fleet.stack.mysql.run_sql(&build_import_statement(2_000_000_000 + index * 1_000_000, 50)).await?;
    }
    Ok(())
}

/// Runs the Percona Toolkit program `tool`. `dsn_suffix` is appended to the server's DSN.
async fn run_percona_tool(fleet: &Fleet, tool: &str, arguments: &[&str], dsn_suffix: &str) -> Result<()> {
    let mut command = tokio::process::Command::new(tool);
    // The version check would call Percona's server.
    command.args(["--no-version-check", "--recursion-method=none"]).args(arguments);
    command.arg(format!("h=127.0.0.1,P={},u=root{dsn_suffix}", fleet.stack.mysql.port));
    let output = command.kill_on_drop(true).output().await?;
    ensure!(
        output.status.success(),
        "{tool}: {}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
    Ok(())
}

/// Runs `pt-table-checksum` during one statement-format write a second.
async fn run_checksum(fleet: &Fleet) -> Result<()> {
    let write_each_second = async {
        loop {
            fleet
                .stack
                .mysql
                .run_sql("SET binlog_format = STATEMENT; INSERT INTO other.log (note) VALUES (1)")
                .await?;
            sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::select! {
        result = run_percona_tool(fleet, "pt-table-checksum", &["--tables=app.users"], "") => result,
        failure = write_each_second => failure,
    }
}

/// Locks `orders` for 6 s while both origins receive requests for it.
async fn lock_orders_table(fleet: &Fleet) -> Result<()> {
    let mut blocker = fleet.stack.mysql.open_session().await?;
    execute(&mut blocker, "LOCK TABLES orders WRITE").await?;
    let generate_paths = || (1..=ORDER_COUNT).map(|id| format!("/orders/{id}"));
    let floods = futures_util::future::try_join_all(
        fleet.origins.iter().map(|origin| origin.public.flood(100, generate_paths())),
    );
    ensure!(
        timeout(Duration::from_secs(6), floods).await.is_err(),
        "requests for the locked table completed"
    );
    Ok(())
}

/// Returns the path that requests batch `index` of 100 documents.
fn format_batch_path(index: u64) -> String {
    format!("/documents{}", format_batch_query(index * 100 + 1..=index * 100 + 100))
}

async fn request_cold_batches(fleet: &Fleet) -> Result<String> {
    let flood = fleet.origins[0].public.flood(20, (0..DOCUMENT_COUNT / 100).map(format_batch_path)).await?;
    flood.assert_served_or_shed();
    Ok(format!("{} of the batches got 503", flood.count_by_status(503)))
}

async fn connect_slow_clients(fleet: &Fleet) -> Result<()> {
    let mut clients = Vec::new();
    for _ in 0..50 {
        clients.push(fleet.origins[0].public.get_without_reading(&format_batch_path(0)).await?);
        sleep(Duration::from_millis(100)).await;
    }
    sleep(OBSERVATION_PERIOD).await;
    Ok(())
}

async fn rebuild_in_full_redis(fleet: &Fleet) -> Result<()> {
    let redis = &fleet.stack.redis;
    fleet.origins[0].public.flood(1, (0..DOCUMENT_COUNT / 100).map(format_batch_path)).await?;
    let used_memory =
        redis.nodes[0].get_info_field("used_memory").await.context("can't read used_memory from Redis")?;
    redis
        .run_command::<()>(&format!("CONFIG SET maxmemory-policy noeviction maxmemory {used_memory}"))
        .await?;
    fleet.run_job("rebuild users").await?;
    redis.run_command("CONFIG SET maxmemory 0").await
}

/// Commits 500 times a second to another database, with 50 resources and no traffic. Returns the resulting
/// load as a note.
async fn measure_unrelated_commits(fleet: &mut Fleet, traffic: &Traffic) -> Result<String> {
    let extra_sections: String =
        (4..=50).map(|index| format_resource_section(&format!("more{index}"), "documents", "id")).collect();
    fleet.reload_origins(|config| config + &extra_sections).await?;
    fleet.wait_until_protected().await?;
    traffic.set_paused(true);
    sleep(Duration::from_secs(1)).await;

    let read_counters = async || {
        let mut reads = 0.0;
        for origin in &fleet.origins {
            reads += origin.sum_metric(&["position_reads_total"]).await?;
        }
        anyhow::Ok((reads, fleet.stack.redis.nodes[0].get_received_bytes().await?))
    };
    let (before, started_at) = (read_counters().await?, Instant::now());
    let (mut session, mut ticks) =
        (fleet.stack.mysql.open_session().await?, interval(Duration::from_millis(2)));
    for _ in 0..5_000 {
        ticks.tick().await;
        execute(&mut session, "INSERT INTO other.log (note) VALUES (2)").await?;
    }
    let (after, seconds) = (read_counters().await?, started_at.elapsed().as_secs_f64());

    traffic.set_paused(false);
    fleet.reload_origins(|config| config.replace(&extra_sections, "")).await?;
    let (reads, kilobytes) = ((after.0 - before.0) / seconds, (after.1 - before.1) / seconds / 1e3);
    Ok(format!("{reads:.0} position reads and {kilobytes:.0} kB into Redis a second"))
}
