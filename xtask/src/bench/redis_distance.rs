//! The latency of a 404 when Redis is far from the origins, and every resource is being written.

use std::time::Duration;

use anyhow::{Result, ensure};
use xtask::distance::LatencyProxy;
use xtask::origin::Origin;
use xtask::redis::format_url;
use xtask::stack::HIGH_RATE_LIMIT_CONFIG;

use super::Bench;
use super::report::Goal;

const ROUND_TRIP: Duration = Duration::from_millis(10);
const RESOURCE_COUNT: usize = 30;
const REQUEST_COUNT: u64 = 200;

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let stack = &bench.stack;
    let config = stack.mysql.create_small_tables(RESOURCE_COUNT).await? + HIGH_RATE_LIMIT_CONFIG;
    let proxy = LatencyProxy::start(stack.redis.nodes[0].port, ROUND_TRIP).await?;
    let mut origins = Vec::new();
    for _ in 0..2 {
        let installation =
            stack.install(&config)?.with_variable("NULLGATE_REDIS_URL", &format_url(proxy.port));
        let origin = Origin::start(installation).await?;
        origin.wait_until_protected().await?;
        origins.push(origin);
    }
    // The proxy's timers add to the nominal delay.
    let round_trip = measure_round_trip(proxy.port).await?;
    for connection_count in [1, 32] {
        let mut medians = Vec::new();
        for written_count in [1, RESOURCE_COUNT] {
            let paths =
                (0..REQUEST_COUNT * connection_count).map(|index| format!("/small0/{}", 1_000_000 + index));
            // The origin that is not the leader is the slower one.
            let flood = tokio::select! {
                Err(error) = stack.mysql.write_small_tables(written_count) => return Err(error),
                flood = origins[1].public.flood(connection_count as usize, paths) => flood?,
            };
            let total = flood.latencies.len() as u64;
            ensure!(flood.count_by_responder("origin filter") * 100 >= total * 99, "{:?}", flood.replies);
            let [median, p99] =
                [50, 99].map(|percent| flood.get_latency_percentile(percent).div_duration_f64(round_trip));
            let name =
                format!("A 404 with Redis 10 ms away, {written_count} written, {connection_count} at a time");
            bench.report.add_figure(&name, format!("{median:.1} round trips, p99 {p99:.1}"));
            medians.push(median);
        }
        let name = format!("Redis 10 ms away, {connection_count} at a time, 30 resources against one");
        bench.report.add_ratio(&name, medians[1] / medians[0], Goal::AtMost(1.3));
    }
    Ok(())
}

async fn measure_round_trip(port: u16) -> Result<Duration> {
    const PING_COUNT: u32 = 50;
    let mut connection = redis::Client::open(format_url(port))?.get_multiplexed_async_connection().await?;
    let started_at = std::time::Instant::now();
    for _ in 0..PING_COUNT {
        redis::cmd("PING").exec_async(&mut connection).await?;
    }
    Ok(started_at.elapsed() / PING_COUNT)
}
