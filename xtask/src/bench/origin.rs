//! The origin against nginx + LuaJIT and plain axum.

use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::Result;
use nullgate_shared::key::Key;
use nullgate_shared::limit::Network;
use nullgate_shared::top::TopTracker;
use redis::cmd;
use uuid::Uuid;
use xtask::http::HttpClient;
use xtask::origin::Origin;
use xtask::stack::{HIGH_RATE_LIMIT_CONFIG, USERS_CONFIG};

use super::comparison::{
    ABSENT_IDS, ABSENT_NAMES, ABSENT_UUIDS, ALL_IDS, Candidate, HOT_BATCHES, HOT_IDS, skip_preparation,
};
use super::report::Goal;
use super::wrk::{self, Load};
use super::{Bench, HOT_ROWS, ROWS, build_config, median};
use crate::peers::Peer;

pub const LOAD: Load = Load::unthrottled(64);
/// Each connection gets one miss answered per read barrier round, so a flood needs many connections.
pub const FLOOD: Load = Load::unthrottled(1_000);

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let origin = bench.stack.start_origin(&build_config()).await?;
    let (nginx, axum) = (
        Peer::start_nginx(&bench.stack).await?,
        Peer::start_axum(&bench.binary_directory, &bench.stack).await?,
    );
    fill_peer_filter(bench).await?;
    let (origin_processes, nginx_processes, axum_processes) =
        ([&origin.process], [&nginx.process], [&axum.process]);
    let absent = Candidate {
        name: "Nullgate",
        port: origin.public.port,
        prefix: "/users",
        keys: ABSENT_IDS,
        status: 404,
        processes: &origin_processes,
    };
    let nginx_absent =
        Candidate { name: "nginx + LuaJIT", port: nginx.port, processes: &nginx_processes, ..absent };
    let empty = Candidate {
        name: "empty axum handler",
        port: axum.port,
        prefix: "/empty",
        processes: &axum_processes,
        ..absent
    };
    let report = &bench.report;

    let stale = Candidate { name: "Nullgate, max_staleness", prefix: "/stale", ..absent };
    let by_uuid = Candidate { name: "Nullgate, UUIDs", prefix: "/tokens", keys: ABSENT_UUIDS, ..absent };
    let by_name = Candidate { name: "Nullgate, folded names", keys: ABSENT_NAMES, ..by_uuid };
    let [by_id, by_uuid, by_name, by_nginx, baseline] = bench
        .compare_candidates(
            "origin, absent id",
            FLOOD,
            [absent, by_uuid, by_name, nginx_absent, empty],
            skip_preparation,
        )
        .await?;
    for (kind, nullgate_summary) in [("id", by_id), ("UUID", by_uuid), ("name", by_name)] {
        for (peer, peer_summary, goal) in
            [("nginx + LuaJIT", &by_nginx, 2.5), ("an empty axum handler", &baseline, 0.9)]
        {
            let name = format!("origin, absent {kind}, against {peer}");
            report.add_ratio(
                &name,
                nullgate_summary.requests_per_second / peer_summary.requests_per_second,
                Goal::AtLeast(goal),
            );
        }
    }
    let [_, with_staleness, baseline] =
        bench.compare_candidates("origin, absent id", LOAD, [absent, stale, empty], skip_preparation).await?;
    report.add_ratio(
        "origin, absent id with max_staleness, against an empty axum handler",
        with_staleness.requests_per_second / baseline.requests_per_second,
        Goal::AtLeast(0.9),
    );
    report.add_ratio(
        "top's counting, % of each second at that rate",
        100.0 * measure_miss_tracking_seconds() * with_staleness.requests_per_second,
        Goal::AtMost(3.0),
    );

    for (port, prefix) in [(origin.public.port, "users"), (axum.port, "cache-aside")] {
        HttpClient::new(port).flood(32, (1..=HOT_ROWS).map(|id| format!("/{prefix}/{id}"))).await?;
    }
    let cached = Candidate { keys: HOT_IDS, status: 200, ..absent };
    let nginx_cached = Candidate { keys: HOT_IDS, status: 200, ..nginx_absent };
    let [single, by_nginx] = bench
        .compare_candidates("origin, cached row", LOAD, [cached, nginx_cached], skip_preparation)
        .await?;
    report.add_ratio(
        "origin, cached row, against nginx + LuaJIT",
        single.requests_per_second / by_nginx.requests_per_second,
        Goal::AtLeast(2.5),
    );
    compare_in_memory_store(bench, cached, empty).await?;
    let [batch] = bench
        .compare_candidates(
            "origin, batch of 100",
            LOAD,
            [Candidate { keys: HOT_BATCHES, ..cached }],
            skip_preparation,
        )
        .await?;
    report.add_ratio(
        "origin, batch of 100, against single reads, in rows",
        100.0 * batch.requests_per_second / single.requests_per_second,
        Goal::AtLeast(10.0),
    );

    measure_row_latency_under_flood(bench, cached, stale, empty, with_staleness.requests_per_second / 2.0)
        .await?;

    let select =
        Candidate { name: "axum, one SELECT each", prefix: "/select", keys: ALL_IDS, status: 200, ..empty };
    let evict_cached_rows = async || {
        let script = "for _, key in ipairs(redis.call('KEYS', '*:row:*')) do redis.call('DEL', key) end";
        bench.stack.redis.nodes[0].query::<()>(cmd("EVAL").arg(script).arg(0)).await?;
        // The script blocks Redis for so long that the origin may have marked it unavailable.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        origin.wait_until_protected().await.map(drop)
    };
    let [cold, selects] = bench
        .compare_candidates(
            "origin, cold rows",
            LOAD,
            [Candidate { keys: ALL_IDS, ..cached }, select],
            evict_cached_rows,
        )
        .await?;
    report.add_ratio(
        "origin, cold rows, against one SELECT each",
        cold.requests_per_second / selects.requests_per_second,
        Goal::AtLeast(2.0),
    );
    super::ensure_nothing_was_shed(&origin).await
}

async fn compare_in_memory_store(
    bench: &Bench<'_>,
    cached: Candidate<'_>,
    empty: Candidate<'_>,
) -> Result<()> {
    let origin =
        Origin::start(bench.stack.install_without_redis(&[USERS_CONFIG, HIGH_RATE_LIMIT_CONFIG].concat())?)
            .await?;
    origin.wait_until_protected().await?;
    origin.public.flood(32, (1..=HOT_ROWS).map(|id| format!("/users/{id}"))).await?;
    let processes = [&origin.process];
    let in_memory = Candidate {
        name: "Nullgate, in-memory store",
        port: origin.public.port,
        processes: &processes,
        ..cached
    };
    let [in_memory, baseline] =
        bench.compare_candidates("origin, cached row", LOAD, [in_memory, empty], skip_preparation).await?;
    bench.report.add_ratio(
        "origin, cached row from memory, against an empty axum handler",
        in_memory.requests_per_second / baseline.requests_per_second,
        Goal::AtLeast(0.9),
    );
    super::ensure_nothing_was_shed(&origin).await
}

/// Returns the seconds that `TopTracker` needs per miss in the worst case: a new UUID from a new address.
fn measure_miss_tracking_seconds() -> f64 {
    const ROUNDS: usize = 200;
    let generate_miss = |_| {
        let key = Key::text(&Uuid::from_u128(fastrand::u128(..)).to_string(), false);
        (Network::from(IpAddr::V4(fastrand::u32(..).into())), key)
    };
    let (misses, top) = (Vec::from_fn(10_000, generate_miss), Mutex::new(TopTracker::new(1)));
    let start = Instant::now();
    for (client, key) in std::iter::repeat_n(&misses, ROUNDS).flatten() {
        top.lock().unwrap().count_misses(*client, "tokens", [key]);
        top.lock().unwrap().count_request(*client, false);
    }
    start.elapsed().as_secs_f64() / (ROUNDS * misses.len()) as f64
}

/// Adds all user ids to the nginx peer's filter: a Bloom filter, or a bitmap without RedisBloom.
pub async fn fill_peer_filter(bench: &Bench<'_>) -> Result<()> {
    let redis = &bench.stack.redis.nodes[0];
    if xtask::redis::get_module_path().is_none() {
        return redis.query(cmd("SET").arg("bf:user_ids").arg(vec![0xff_u8; ROWS as usize / 8 + 1])).await;
    }
    redis.run_command::<()>(&format!("BF.RESERVE bf:user_ids 0.0001 {ROWS}")).await?;
    for ids in (1..=ROWS).collect::<Vec<_>>().chunks(10_000) {
        redis.query::<()>(cmd("BF.MADD").arg("bf:user_ids").arg(ids)).await?;
    }
    Ok(())
}

/// Reports the p99 latency of `rows` without a flood, with a flood of `absent` at `flood_rate`, and with that
/// flood sent to `control`, which shows the cost of only sharing the cores.
async fn measure_row_latency_under_flood(
    bench: &Bench<'_>,
    rows: Candidate<'_>,
    absent: Candidate<'_>,
    control: Candidate<'_>,
    flood_rate: f64,
) -> Result<()> {
    let readers = Load { connections: 16, delay_millis: Some(4) };
    // wrk's timer resolution is 1 ms, so a connection with a 1 ms delay sends about this many requests a
    // second.
    const RATE_PER_CONNECTION: f64 = 650.0;
    let flood = Load { connections: (flood_rate / RATE_PER_CONNECTION) as usize, delay_millis: Some(1) };
    let (mut idle_p99, mut flood_p99, mut control_p99, mut rates) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for run_index in 0..bench.options.runs {
        let (row_paths, seconds) = (rows.generate_paths(run_index), bench.options.seconds);
        let read_rows = || wrk::run(rows.port, &row_paths, rows.status, readers, seconds);
        let read_rows_during_flood = async |flood_target: Candidate<'_>| {
            let paths = flood_target.generate_paths(run_index);
            tokio::try_join!(
                read_rows(),
                wrk::run(flood_target.port, &paths, flood_target.status, flood, seconds)
            )
        };
        idle_p99.push(read_rows().await?.p99_millis);
        let (reads, flood) = read_rows_during_flood(absent).await?;
        flood_p99.push(reads.p99_millis);
        rates.push(flood.requests_per_second);
        control_p99.push(read_rows_during_flood(control).await?.0.p99_millis);
    }
    let (idle_p99, flood_p99, control_p99) = (median(idle_p99), median(flood_p99), median(control_p99));
    bench.report.add_figure("p99 of cached rows, quiet", format!("{idle_p99:.2} ms"));
    bench.report.add_figure(
        &format!(
            "p99 of cached rows, beside a flood at {:.0}% of capacity",
            50.0 * median(rates) / flood_rate
        ),
        format!("{flood_p99:.2} ms"),
    );
    bench.report.add_figure(
        "p99 of cached rows, when that flood goes to another server",
        format!("{control_p99:.2} ms"),
    );
    bench.report.add_ratio(
        "p99 of existing rows in a flood, against one elsewhere",
        flood_p99 / control_p99,
        Goal::AtMost(1.1),
    );
    Ok(())
}
