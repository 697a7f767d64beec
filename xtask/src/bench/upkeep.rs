//! Benchmarks other than floods: writes, replication lag, start-up, large rows and many resources.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xtask::http::Flood;
use xtask::mysql::execute;
use xtask::origin::Origin;
use xtask::stack::HIGH_RATE_LIMIT_CONFIG;

use super::wrk::{self, Load};
use super::{Bench, median};

fn format_resource_section(name: &str) -> String {
    format!(
        "\n[resources.{name}]\ntable = \"{name}\"\nkey = \"id\"\ncolumns = [\"id\", \"body\"]\nwritable = [\"body\"]\npublic = true\n"
    )
}

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    eprintln!("Measuring: writes, start-up, large rows and many resources");
    for resource_count in [1, 50] {
        bench.stack.redis.run_on_primaries("FLUSHALL").await?;
        let mut config = HIGH_RATE_LIMIT_CONFIG.to_owned();
        for table in (0..resource_count).map(|index| format!("t{index}")) {
            bench
                .stack
                .mysql
                .run_sql(&format!(
                    "DROP TABLE IF EXISTS {table}; CREATE TABLE {table} (id SERIAL, body MEDIUMTEXT)"
                ))
                .await?;
            bench.stack.mysql.insert_rows(&table, "n, 'a short row'", 1_000).await?;
            config += &format_resource_section(&table);
        }
        let format_label = |name: &str| {
            format!("{name}, {resource_count} resource{}", if resource_count == 1 { "" } else { "s" })
        };
        let start = Instant::now();
        let origin = bench.stack.start_origin(&config).await?;
        bench
            .report
            .add_figure(&format_label("Start-up with an empty Redis"), format!("{:.0?}", start.elapsed()));
        let start = Instant::now();
        drop(bench.stack.start_origin(&config).await?);
        bench
            .report
            .add_figure(&format_label("Start-up beside a leader"), format!("{:.0?}", start.elapsed()));

        let build_paths = |keys: std::ops::Range<u64>| {
            keys.map(|key| format!("/t{}/{}", key % resource_count, key / resource_count + 1))
                .collect::<Vec<_>>()
        };
        for (name, paths, status, connections) in [
            ("Cached rows", build_paths(0..1_000), 200, 64),
            ("Absent ids", build_paths(9_000_000..9_001_000), 404, 1_000),
        ] {
            let run = wrk::run(
                origin.public.port,
                &paths,
                status,
                Load::unthrottled(connections),
                bench.options.seconds,
            )
            .await?;
            bench.report.add_figure(&format_label(name), format!("{:.0}/s", run.requests_per_second));
        }
        measure_writes(bench, &origin, format_label).await?;
        if resource_count == 1 {
            measure_large_rows(bench, &origin).await?;
            measure_bulk_inserts(bench, &origin).await?;
        }
    }
    Ok(())
}

async fn measure_writes(
    bench: &Bench<'_>,
    origin: &Origin,
    format_label: impl Fn(&str) -> String,
) -> Result<()> {
    for connections in [1, 32] {
        let creates =
            (0..2_000).map(|_| origin.internal.build_request("POST", "/t0").body(r#"{"body": "new"}"#));
        let flood = Flood::run(connections, creates).await?;
        ensure!(flood.count_by_status(201) == 2_000, "{:?}", flood.replies);
        let (p99, max_latency) = (flood.get_latency_percentile(99), flood.get_latency_percentile(100));
        let figure =
            format!("{:.0}/s, p99 {p99:.1?}, longest {max_latency:.1?}", flood.get_requests_per_second());
        bench.report.add_figure(&format_label(&format!("Creates, {connections} at a time")), figure);
    }
    let (mut session, mut delays) = (bench.stack.mysql.open_session().await?, Vec::new());
    for version in 0..200 {
        execute(&mut session, &format!("UPDATE t0 SET body = 'v{version}' WHERE id = 1")).await?;
        let committed_at = Instant::now();
        while origin.public.get("/t0/1").await?.json()["body"] != format!("v{version}") {
            ensure!(
                committed_at.elapsed() < Duration::from_secs(10),
                "an update was not visible within 10 s"
            );
        }
        delays.push(committed_at.elapsed().as_secs_f64() * 1e3);
    }
    let max_latency = delays.iter().copied().fold(0.0, f64::max);
    bench.report.add_figure(
        &format_label("Direct commit to visible"),
        format!("median {:.1} ms, longest {max_latency:.1} ms", median(delays)),
    );
    Ok(())
}

async fn measure_large_rows(bench: &Bench<'_>, origin: &Origin) -> Result<()> {
    for kilobytes in [10, 100, 1_000] {
        bench
            .stack
            .mysql
            .run_sql(&format!("UPDATE t0 SET body = REPEAT('x', {kilobytes}000) WHERE id <= 100"))
            .await?;
        wait_for_replication(origin).await?;
        let paths: Vec<_> = (1..=100).map(|id| format!("/t0/{id}")).collect();
        let run =
            wrk::run(origin.public.port, &paths, 200, Load::unthrottled(16), bench.options.seconds).await?;
        let figure = format!(
            "{:.0}/s, {:.0} MB/s",
            run.requests_per_second,
            run.requests_per_second * f64::from(kilobytes) / 1e3
        );
        bench.report.add_figure(&format!("Cached rows of {kilobytes} kB"), figure);
    }
    Ok(())
}

async fn measure_bulk_inserts(bench: &Bench<'_>, origin: &Origin) -> Result<()> {
    for rows in [50_000, 500_000] {
        let start = Instant::now();
        bench.stack.mysql.insert_rows("t0 (body)", "'bulk'", rows).await?;
        let insert_duration = start.elapsed();
        wait_for_replication(origin).await?;
        let figure = format!(
            "MySQL takes {insert_duration:.1?}, the replicator {:.0?} more",
            start.elapsed() - insert_duration
        );
        bench.report.add_figure(&format!("Bulk insert of {rows} rows"), figure);
    }
    Ok(())
}

/// Waits until the replicator has applied all earlier commits, by sending a write: it succeeds only after
/// those.
async fn wait_for_replication(origin: &Origin) -> Result<()> {
    let is_replicated =
        async || origin.internal.send("PATCH", "/t0/1000", "{}").await.is_ok_and(|reply| reply.status == 200);
    xtask::wait::wait_until(Duration::from_secs(60), is_replicated).await.map(drop)
}
