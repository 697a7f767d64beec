//! The CPU that each request costs a new isolate while it loads the filter of a million UUIDs.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nullgate_shared::protocol::{MAX_REPLY_CHANGES, count_snapshot_parts};
use tokio::time::sleep;
use xtask::edge::Worker;

use super::report::Goal;
use super::{Bench, build_config, median};

const ISOLATE_COUNT: usize = 7;
const JOURNAL_KEYS: usize = 3 * MAX_REPLY_CHANGES;
const ABSENT_PATH_PREFIX: &str = "/tokens/absent";
/// Long enough for a request's background work to finish before the next request, and short enough to count
/// as a flood.
const REQUEST_INTERVAL: Duration = Duration::from_millis(40);
/// Far more requests than loading the filter needs.
const MAX_REQUESTS: usize = 400;

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    eprintln!("Measuring: a cold isolate");
    let origin = bench.stack.start_origin(&build_config()).await?;
    let bytes =
        origin.get_resource_status("tokens").await["filter"]["edge_bytes"].as_u64().context("no snapshot")?;
    let (mut edges, mut load_samples, mut sync_samples) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ISOLATE_COUNT {
        let edge = Worker::start_edge(origin.public.port).await?;
        // workerd is still starting up when it opens its port.
        sleep(Duration::from_millis(500)).await;
        load_samples.push(measure_cpu_until_filtered(&edge).await?);
        edges.push(edge);
    }
    bench.stack.mysql.insert_rows("tokens", "UUID(), 'new'", JOURNAL_KEYS as u64).await?;
    sleep(Duration::from_secs(1)).await;
    for edge in &edges {
        sync_samples.push(measure_cpu_until_filtered(edge).await?);
    }

    let first = median(load_samples.iter_mut().map(|samples| samples.remove(0)).collect());
    bench.report.add_figure("A new isolate's first request", format!("{first:.1} ms of CPU"));
    let part_count = count_snapshot_parts(bytes as usize);
    let max_load_millis = report_highest_cpu_times(
        bench,
        &format!("Its heaviest requests until it holds 1M UUIDs, in {part_count} parts"),
        load_samples,
    );
    let max_sync_millis = report_highest_cpu_times(
        bench,
        &format!("Its heaviest requests until it holds {JOURNAL_KEYS} more"),
        sync_samples,
    );
    bench.report.add_ratio(
        "edge ms of CPU per request while 1M UUIDs load",
        max_load_millis.max(max_sync_millis),
        Goal::AtMost(10.0),
    );
    Ok(())
}

/// Reports the medians across isolates of the three highest CPU times, and returns the highest median.
fn report_highest_cpu_times(bench: &Bench<'_>, name: &str, mut samples_by_isolate: Vec<Vec<f64>>) -> f64 {
    for samples in &mut samples_by_isolate {
        samples.sort_by(|a, b| b.total_cmp(a));
    }
    let get_median_at_rank = |rank| {
        median(samples_by_isolate.iter().map(|samples| samples.get(rank).copied().unwrap_or(0.0)).collect())
    };
    let [first, second, third] = [0, 1, 2].map(get_median_at_rank);
    bench.report.add_figure(name, format!("{first:.1}, {second:.1} and {third:.1} ms of CPU"));
    first
}

/// Requests absent keys until the edge's filter answers. Returns workerd's total CPU milliseconds for each
/// request, including background work.
async fn measure_cpu_until_filtered(edge: &Worker) -> Result<Vec<f64>> {
    let mut samples = Vec::new();
    loop {
        ensure!(
            samples.len() < MAX_REQUESTS,
            "the edge did not load its filter:\n{}",
            edge.process.read_log()
        );
        let before = edge.process.get_cpu_time()?;
        let reply = edge.api.get(format!("{ABSENT_PATH_PREFIX}-{}", samples.len())).await?;
        sleep(REQUEST_INTERVAL).await;
        samples.push((edge.process.get_cpu_time()? - before).as_secs_f64() * 1e3);
        if reply.get_responder() == "edge filter" {
            return Ok(samples);
        }
    }
}
