//! The load that a fleet of flooded isolates puts on the origin and Redis.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::{interval, sleep};
use xtask::counted::CountingClient;
use xtask::isolate::Isolate;
use xtask::origin::Origin;
use xtask::stack::USERS_CONFIG;

use super::distance::{TABLES, Table};
use super::report::{FLEET, Goal};
use super::{Bench, TOKENS};

/// Per isolate of the full fleet. The same total load, from the same clients, is also sent to a fleet a tenth
/// the size.
const MISSES_PER_SECOND: u32 = 50;
/// Misses per task. One task per miss would need more than two cores.
const BATCH_SIZE: u32 = 5;
const INSERTS_PER_SECOND: u64 = 200;
/// Enough client addresses to keep the flood within the default rate limit.
const ADDRESSES_PER_ISOLATE: u32 = 100;
/// A cold isolate forwards all its requests, so the isolates start sequentially over this period. Each pauses
/// after loading its filter until all have started.
const RAMP_UP_DURATION: Duration = Duration::from_secs(25);
const WARM_UP_DURATION: Duration = Duration::from_secs(5);
const MEASUREMENT_DURATION: Duration = Duration::from_secs(10);

/// Running totals, or rates a second.
#[derive(Clone, Copy)]
struct Load {
    requests: f64,
    calls: f64,
    origin_bytes: f64,
    redis_commands: f64,
    redis_bytes: f64,
}

struct Fleet {
    origin: Arc<CountingClient>,
    not_found_count: AtomicU64,
    unexpected_count: AtomicU64,
    has_started: AtomicBool,
    /// Each isolate's load, as a multiple of `MISSES_PER_SECOND`.
    load_factor: u32,
    table: &'static Table,
}

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let origin = bench.stack.start_origin(&[USERS_CONFIG, TOKENS].concat()).await?;
    let isolate_counts = [bench.options.isolates / 10, bench.options.isolates];
    for table in &TABLES {
        eprintln!("Measuring: a fleet, {}", table.kind);
        let [small_fleet, full_fleet] = tokio::select! {
            loads = async { anyhow::Ok([measure_load(bench, &origin, table, isolate_counts[0]).await?, measure_load(bench, &origin, table, isolate_counts[1]).await?]) } => loads?,
            failure = table.insert_at_rate(bench, INSERTS_PER_SECOND) => return failure,
        };
        for (isolate_count, load) in isolate_counts.into_iter().zip([small_fleet, full_fleet]) {
            bench.report.add_row(
                FLEET,
                [
                    ("Keys", table.kind.to_owned()),
                    ("Isolates", isolate_count.to_string()),
                    ("Requests/s", format!("{:.0}", load.requests)),
                    ("Origin calls/s", format!("{:.0}", load.calls)),
                    ("Origin MB/s", format!("{:.2}", load.origin_bytes / 1e6)),
                    ("Redis commands/s", format!("{:.0}", load.redis_commands)),
                    ("Redis MB/s", format!("{:.2}", load.redis_bytes / 1e6)),
                ],
            );
        }
        for (name, ratio, goal) in [
            ("requests per origin call", full_fleet.requests / full_fleet.calls, Goal::AtLeast(10.0)),
            (
                "MB/s out of the origin",
                full_fleet.origin_bytes / 1e6,
                Goal::AtMost(f64::from(isolate_counts[1]) / 200.0),
            ),
            (
                "Redis's commands, against a tenth as many",
                full_fleet.redis_commands / small_fleet.redis_commands,
                Goal::AtMost(1.1),
            ),
        ] {
            bench.report.add_ratio(
                &format!("{} isolates, {}, {name}", isolate_counts[1], table.kind),
                ratio,
                goal,
            );
        }
    }
    super::ensure_nothing_was_shed(&origin).await
}

/// Floods `isolate_count` isolates with absent keys of `table`, and returns the rates per second.
async fn measure_load(
    bench: &Bench<'_>,
    origin: &Origin,
    table: &'static Table,
    isolate_count: u32,
) -> Result<Load> {
    let fleet = Arc::new(Fleet {
        origin: Arc::new(CountingClient::new(origin.public.port)),
        not_found_count: AtomicU64::new(0),
        unexpected_count: AtomicU64::new(0),
        has_started: AtomicBool::new(false),
        load_factor: bench.options.isolates / isolate_count,
        table,
    });
    let mut floods = JoinSet::new();
    for isolate_index in 0..isolate_count {
        floods.spawn(fleet.clone().flood_isolate(isolate_index));
        sleep(RAMP_UP_DURATION / isolate_count).await;
    }
    sleep(WARM_UP_DURATION).await;
    fleet.has_started.store(true, Ordering::Relaxed);
    sleep(WARM_UP_DURATION).await;

    let (start, before) = (Instant::now(), read_totals(bench, &fleet).await?);
    sleep(MEASUREMENT_DURATION).await;
    let (after, seconds) = (read_totals(bench, &fleet).await?, start.elapsed().as_secs_f64());
    let unexpected_count = fleet.unexpected_count.load(Ordering::Relaxed);
    ensure!(unexpected_count == 0, "{unexpected_count} requests for absent keys did not return 404");
    let compute_rate = |get_field: fn(Load) -> f64| (get_field(after) - get_field(before)) / seconds;
    Ok(Load {
        requests: compute_rate(|load| load.requests),
        calls: compute_rate(|load| load.calls),
        origin_bytes: compute_rate(|load| load.origin_bytes),
        redis_commands: compute_rate(|load| load.redis_commands),
        redis_bytes: compute_rate(|load| load.redis_bytes),
    })
}

impl Fleet {
    async fn flood_isolate(self: Arc<Self>, isolate_index: u32) {
        let isolate = Isolate::new(self.origin.clone(), Duration::from_millis(fastrand::u64(20..=200)));
        let mut ticks =
            interval(Duration::from_secs(1) * BATCH_SIZE / (MISSES_PER_SECOND * self.load_factor));
        let pause_at = Instant::now() + WARM_UP_DURATION;
        loop {
            ticks.tick().await;
            if self.has_started.load(Ordering::Relaxed) || Instant::now() < pause_at {
                let (fleet, isolate) = (self.clone(), isolate.clone());
                tokio::spawn(async move {
                    join_all((0..BATCH_SIZE).map(|_| fleet.request_absent_key(&isolate, isolate_index))).await
                });
            }
        }
    }

    async fn request_absent_key(&self, isolate: &Arc<Isolate>, isolate_index: u32) {
        let address_count = ADDRESSES_PER_ISOLATE * self.load_factor;
        let address =
            Ipv4Addr::from_bits((10 << 24) + isolate_index * address_count + fastrand::u32(..address_count));
        let response = isolate.get(&(self.table.generate_absent_path)(), &address.to_string()).await;
        let counter =
            if matches!(response, Ok((404, _))) { &self.not_found_count } else { &self.unexpected_count };
        counter.fetch_add(1, Ordering::Relaxed);
    }
}

async fn read_totals(bench: &Bench<'_>, fleet: &Fleet) -> Result<Load> {
    let read_redis_field = async |field| {
        anyhow::Ok(
            bench.stack.redis.nodes[0]
                .get_info_field(field)
                .await
                .context("the field is missing from Redis's INFO")?
                .parse()?,
        )
    };
    let read_counter = |counter: &AtomicU64| counter.load(Ordering::Relaxed) as f64;
    Ok(Load {
        requests: read_counter(&fleet.not_found_count),
        calls: read_counter(&fleet.origin.call_count),
        origin_bytes: read_counter(&fleet.origin.received_bytes),
        redis_commands: read_redis_field("total_commands_processed").await?,
        redis_bytes: read_redis_field("total_net_output_bytes").await?,
    })
}
