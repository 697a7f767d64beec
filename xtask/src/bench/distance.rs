//! Workers with high latency to the origin: at low request rates, and flooded while the table receives
//! inserts.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use tokio::time::{interval, sleep};
use xtask::distance::LatencyProxy;
use xtask::edge::Worker;
use xtask::http::{Flood, HttpClient};
use xtask::mysql::execute;
use xtask::stack::USERS_CONFIG;

use super::report::Goal;
use super::{Bench, ROWS, build_config, median};

const ROUND_TRIP: Duration = Duration::from_millis(160);
/// Long enough for the isolate with the lowest request rate to earn the budget for a sync.
const LOW_RATE_DURATION: Duration = Duration::from_secs(85);
const FLOOD_PER_SECOND: f64 = 500.0;
/// At 5,000 inserts a second, long enough for the table to outgrow its filter.
const FLOOD_DURATION: Duration = Duration::from_secs(40);
/// Above this rate, each transaction inserts several rows.
const COMMITS_PER_SECOND: u64 = 500;

pub struct Table {
    pub kind: &'static str,
    pub name: &'static str,
    /// The id of a new row, in SQL.
    new_id_sql: &'static str,
    pub generate_absent_path: fn() -> String,
}

pub static TABLES: [Table; 2] = [
    Table {
        kind: "ids",
        name: "users",
        new_id_sql: "NULL",
        generate_absent_path: || format!("/users/{}", fastrand::u64(100 * ROWS..10_000_000_000)),
    },
    Table {
        kind: "UUIDs",
        name: "tokens",
        new_id_sql: "UUID()",
        generate_absent_path: || format!("/tokens/{}", uuid::Uuid::from_u128(fastrand::u128(..))),
    },
];

impl Table {
    /// Inserts `per_second` rows a second until the future is dropped. Fails if MySQL falls 5 s behind.
    pub async fn insert_at_rate(&self, bench: &Bench<'_>, per_second: u64) -> Result<()> {
        let commits = per_second.min(COMMITS_PER_SECOND);
        let rows = vec![format!("({}, 'new')", self.new_id_sql); (per_second / commits) as usize].join(", ");
        let statement = format!("INSERT INTO {} (id, name) VALUES {rows}", self.name);
        let mut session = bench.stack.mysql.open_session().await?;
        let mut ticks = interval(Duration::from_secs(1) / commits as u32);
        loop {
            let due_at = ticks.tick().await;
            ensure!(
                due_at.elapsed() < Duration::from_secs(5),
                "MySQL can't sustain {per_second} inserts a second"
            );
            execute(&mut session, &statement).await?;
        }
    }
}

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    eprintln!("Measuring: quiet isolates");
    let workloads = [(0.2, 0.5), (1.0, 0.5), (5.0, 0.0), (5.0, 1.0)];
    let costs = try_join_all(
        workloads
            .map(|(per_second, absent_fraction)| measure_low_rate_cost(bench, per_second, absent_fraction)),
    )
    .await?;
    let get_max = |get_field: fn(&(f64, f64)) -> f64| costs.iter().map(get_field).fold(0.0, f64::max);
    bench.report.add_ratio(
        "quiet isolate, origin calls a request",
        get_max(|cost| cost.0),
        Goal::AtMost(1.1),
    );
    bench.report.add_figure("Snapshots that quiet isolates loaded", format!("{:.0}", get_max(|cost| cost.1)));

    bench.stack.redis.run_on_primaries("FLUSHALL").await?;
    let origin = bench.stack.start_origin(&build_config()).await?;
    let proxy = LatencyProxy::start(origin.public.port, ROUND_TRIP).await?;
    for table in &TABLES {
        let edge = Worker::start_edge(proxy.port).await?;
        for insert_rate in [1_500, 5_000] {
            eprintln!("Measuring: a distant flood of {} at {insert_rate} inserts a second", table.kind);
            edge.warm_up(&(table.generate_absent_path)()).await?;
            let get_build_count = async || {
                origin.get_resource_status(table.name).await["builds_finished"].as_u64().unwrap_or(0)
            };
            let builds_before = get_build_count().await;
            let flood = tokio::select! {
                flood = Flood::run_at_rate(FLOOD_PER_SECOND, FLOOD_DURATION, || edge.api.build_request("GET", &(table.generate_absent_path)())) => flood?,
                failure = table.insert_at_rate(bench, insert_rate) => return failure,
            };
            ensure!(flood.count_by_status(404) == flood.latencies.len() as u64, "{:?}", flood.replies);
            let name = format!("160 ms away, {}, {insert_rate} inserts a second", table.kind);
            let rejected_percent =
                100.0 * flood.count_by_responder("edge") as f64 / flood.latencies.len() as f64;
            bench.report.add_ratio(&format!("{name}, % stopped"), rejected_percent, Goal::AtLeast(99.0));
            let (median_latency, rebuilds) =
                (flood.get_latency_percentile(50), get_build_count().await - builds_before);
            bench.report.add_figure(
                &name,
                format!("a 404 takes {median_latency:.0?}; rebuilds meanwhile: {rebuilds}"),
            );
        }
    }
    measure_lagging_replica(bench, &Worker::start_edge(proxy.port).await?).await?;
    super::ensure_nothing_was_shed(&origin).await
}

/// Sends `per_second` requests a second to a new edge, `absent_fraction` of them for absent keys. Returns the
/// origin calls per request, and the number of snapshot calls.
async fn measure_low_rate_cost(
    bench: &Bench<'_>,
    per_second: f64,
    absent_fraction: f64,
) -> Result<(f64, f64)> {
    let origin = bench.stack.start_origin(USERS_CONFIG).await?;
    let proxy = LatencyProxy::start(origin.public.port, ROUND_TRIP).await?;
    let edge = Worker::start_edge(proxy.port).await?;
    let request = || {
        let id = fastrand::u64(1..=ROWS) + if fastrand::f64() < absent_fraction { 100 * ROWS } else { 0 };
        edge.api.with_client_address("192.0.2.1").build_request("GET", &format!("/users/{id}"))
    };
    let requests = Flood::run_at_rate(per_second, LOW_RATE_DURATION, request).await?.latencies.len();
    sleep(Duration::from_secs(1)).await;
    let calls = origin.sum_metric(&["nullgate_edge_calls_total"]).await?;
    Ok((calls / requests as f64, origin.sum_metric(&["nullgate_edge_calls_total", "snapshot"]).await?))
}

/// Measures the latency of new rows after an import makes the isolate's replica lag, which its first miss
/// detects.
async fn measure_lagging_replica(bench: &Bench<'_>, edge: &Worker) -> Result<()> {
    edge.warm_up(&(TABLES[0].generate_absent_path)()).await?;
    sleep(Duration::from_secs(5)).await;
    let id_offset = 20 * ROWS;
    bench.stack.mysql.insert_rows("users (id, name)", &format!("n + {id_offset}, 'new'"), 50_000).await?;
    let mut round_trips = Vec::new();
    for id in (id_offset + 49_990..).take(9) {
        round_trips.push(measure_row_latency(&edge.api, id).await? / ROUND_TRIP.as_secs_f64());
    }
    bench.report.add_figure(
        "160 ms away, the new row that finds the view behind",
        format!("{:.1} round trips", round_trips[0]),
    );
    bench.report.add_ratio(
        "160 ms away, round trips for a new row while behind",
        median(round_trips),
        Goal::AtMost(1.1),
    );
    Ok(())
}

/// Returns the latency of user `id` in seconds. Fails unless the status is 200.
async fn measure_row_latency(edge: &HttpClient, id: u64) -> Result<f64> {
    let start = Instant::now();
    let reply = edge.get(format!("/users/{id}")).await?;
    ensure!(reply.status == 200, "{reply:?}");
    Ok(start.elapsed().as_secs_f64())
}
