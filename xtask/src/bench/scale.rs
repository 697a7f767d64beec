//! The three filters side by side, builds of a million and ten million rows, and the edge's memory.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nullgate_shared::filter::FilterKind;
use redis::cmd;
use sqlx::AssertSqlSafe;
use xtask::generated::{GeneratedOrigin, KeySet};
use xtask::origin::Origin;
use xtask::stack::HIGH_RATE_LIMIT_CONFIG;

use super::report::{FILTERS, Goal};
use super::{Bench, ROWS, median};

/// Paging by OFFSET is quadratic, so on ten million rows it is stopped after this timeout.
const PEER_TIMEOUT: Duration = Duration::from_secs(60);

fn build_config(table: &str, kind: FilterKind) -> String {
    format!(
        "{HIGH_RATE_LIMIT_CONFIG}\n[resources.ids]\ntable = \"{table}\"\nkey = \"id\"\ncolumns = [\"id\"]\npublic = true\nfilter = \"{}\"",
        kind.name()
    )
}

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    eprintln!("Measuring: the filters");
    compare_filters(bench).await?;
    measure_default_filter_sizes(bench).await?;

    eprintln!("Measuring: builds");
    bench.stack.mysql.run_sql(&xtask::mysql::USERS_TABLE.replace("users", "many")).await?;
    bench
        .stack
        .mysql
        .insert_rows("many", "n, CONCAT('user ', n), CONCAT('user', n, '@example.com')", 10 * ROWS)
        .await?;
    let (small, large) =
        (measure_build(bench, "users", "1M").await?, measure_build(bench, "many", "10M").await?);
    bench.report.add_ratio("build time, 10M rows against 1M", large.0 / small.0, Goal::AtMost(12.0));
    bench.report.add_ratio("build memory, 10M rows against 1M", large.1 / small.1, Goal::AtMost(12.0));

    eprintln!("Measuring: the edge's memory");
    for (key_set, kind) in [(KeySet::Ids, "ids"), (KeySet::Uuids, "UUIDs")] {
        let memory_usage = GeneratedOrigin::measure_edge_memory(key_set, 100 * ROWS).await?;
        let label = format!("edge MB through three swaps, 100M {kind}");
        bench.report.add_ratio(&label, memory_usage.peak_overhead_bytes as f64 / 1e6, Goal::AtMost(100.0));
        let megabytes = memory_usage.snapshot_bytes as f64 / 1e6;
        bench
            .report
            .add_figure(&format!("What an isolate loads for 100M {kind}"), format!("{megabytes:.1} MB"));
        if key_set == KeySet::Uuids {
            bench.report.add_ratio(
                "edge, % stopped of 100M UUIDs",
                100.0 * memory_usage.rejected_fraction,
                Goal::AtLeast(70.0),
            );
        }
    }
    Ok(())
}

async fn compare_filters(bench: &Bench<'_>) -> Result<()> {
    let (mysql, redis) = (&bench.stack.mysql, &bench.stack.redis);
    mysql.run_sql("CREATE TABLE holed (id BIGINT UNSIGNED AUTO_INCREMENT PRIMARY KEY) SELECT id FROM users WHERE CRC32(id) % 20 > 0").await?;
    for kind in FilterKind::ALL {
        redis.run_on_primaries("FLUSHALL").await?;
        let origin = bench.stack.start_origin(&build_config("holed", kind)).await?;
        let (snapshot, edge_bytes) = (
            get_filter_size(&origin, "snapshot_bytes").await?,
            get_filter_size(&origin, "edge_bytes").await?,
        );
        let redis_bytes = redis.get_memory_usage(xtask::redis::LEADER_KEYS).await?;
        let false_positives = origin.measure_false_positive_rate("ids", 2 * ROWS..4 * ROWS).await?;
        let delete_clause = format!("FROM holed WHERE id % 100 = {}", kind as u8);
        let deleted: Vec<u64> = sqlx::query_scalar(AssertSqlSafe(format!("SELECT id {delete_clause}")))
            .fetch_all(&mysql.pool)
            .await?;
        mysql.run_sql(&format!("DELETE {delete_clause}")).await?;
        // A delete this large reaches the filter after its own checkpoint, but before that of any later
        // commit.
        origin.public.get(format!("/ids/{}", 5 * ROWS)).await?;
        mysql.run_sql("ALTER TABLE tokens COMMENT ''").await?;
        origin.public.get(format!("/ids/{}", 5 * ROWS)).await?;
        bench.report.add_row(
            FILTERS,
            [
                ("Filter", kind.name().to_owned()),
                ("Snapshot kB", format!("{:.0}", snapshot / 1e3)),
                ("At the edge kB", format!("{:.0}", edge_bytes / 1e3)),
                ("In Redis kB", format!("{:.0}", redis_bytes as f64 / 1e3)),
                ("False positives per million", format!("{:.1}", false_positives * 1e6)),
                (
                    "Deleted keys that still pass",
                    format!("{:.1}%", origin.measure_false_positive_rate("ids", deleted).await? * 100.0),
                ),
            ],
        );
    }
    Ok(())
}

/// Returns the byte count `field` from the filter status of the resource `ids`.
async fn get_filter_size(origin: &Origin, field: &str) -> Result<f64> {
    origin.get_resource_status("ids").await["filter"][field].as_f64().context("no snapshot")
}

async fn measure_default_filter_sizes(bench: &Bench<'_>) -> Result<()> {
    for (table, kind, max_kilobytes) in [("holed", "dense ids", 200.0), ("tokens", "UUIDs", 1_400.0)] {
        bench.stack.redis.run_on_primaries("FLUSHALL").await?;
        let origin = bench.stack.start_origin(&build_config(table, FilterKind::default())).await?;
        let (edge_bytes, redis_bytes) = (
            get_filter_size(&origin, "edge_bytes").await?,
            bench.stack.redis.get_memory_usage(xtask::redis::LEADER_KEYS).await?,
        );
        bench.report.add_ratio(
            &format!("kB that an isolate loads for 1M {kind}"),
            edge_bytes / 1e3,
            Goal::AtMost(max_kilobytes),
        );
        bench.report.add_ratio(
            &format!("Redis MB for 1M {kind}"),
            redis_bytes as f64 / 1e6,
            Goal::AtMost(5.0),
        );
    }
    Ok(())
}

/// Returns the median seconds from an origin's start on an empty Redis until it is protected, and its median
/// peak memory in bytes. Reports them under `size_label`.
async fn measure_build(bench: &Bench<'_>, table: &str, size_label: &str) -> Result<(f64, f64)> {
    let (mut times, mut peaks) = (Vec::new(), Vec::new());
    for _ in 0..bench.options.runs {
        bench.stack.redis.run_on_primaries("FLUSHALL").await?;
        let start = Instant::now();
        let origin = bench.stack.start_origin(&build_config(table, FilterKind::Bloom)).await?;
        times.push(start.elapsed().as_secs_f64());
        peaks.push(origin.process.get_peak_memory()? as f64);
    }
    let (time, peak) = (median(times), median(peaks));
    let peer_duration =
        tokio::time::timeout(PEER_TIMEOUT, measure_offset_pagination(bench, table)).await.ok().transpose()?;
    let peer_figure =
        peer_duration.map_or(format!("cut off after {PEER_TIMEOUT:?}"), |duration| format!("{duration:.1?}"));
    bench.report.add_figure(
        &format!("Build of {size_label} rows"),
        format!("{time:.1}s and {:.0} MB; paging by OFFSET: {peer_figure}", peak / 1e6),
    );
    let name = format!(
        "build of {size_label} rows, against paging by OFFSET{}",
        if peer_duration.is_some() { "" } else { " (a lower bound)" }
    );
    bench.report.add_ratio(
        &name,
        peer_duration.unwrap_or(PEER_TIMEOUT).as_secs_f64() / time,
        Goal::AtLeast(2.0),
    );
    Ok((time, peak))
}

/// Returns how long it takes to load the ids of `table` into RedisBloom with OFFSET pagination. Without
/// RedisBloom the ids are discarded, which is cheaper.
async fn measure_offset_pagination(bench: &Bench<'_>, table: &str) -> Result<Duration> {
    let (start, redis, has_module) =
        (Instant::now(), &bench.stack.redis.nodes[0], xtask::redis::get_module_path().is_some());
    if has_module {
        let rows = bench.stack.mysql.query_text(&format!("SELECT MAX(id) FROM {table}")).await?;
        redis.run_command::<()>(&format!("BF.RESERVE paged 0.0001 {rows}")).await?;
    }
    for offset in (0..).step_by(5_000) {
        let page = sqlx::query_scalar(AssertSqlSafe(format!(
            "SELECT id FROM {table} ORDER BY id LIMIT 5000 OFFSET {offset}"
        )));
        let ids: Vec<u64> = page.fetch_all(&bench.stack.mysql.pool).await?;
        if ids.is_empty() {
            break;
        }
        if has_module {
            redis.query::<()>(cmd("BF.MADD").arg("paged").arg(ids)).await?;
        }
    }
    Ok(start.elapsed())
}
