//! The edge against JavaScript Workers, all on bare workerd.

use anyhow::Result;
use xtask::edge::Worker;
use xtask::stack::USERS_CONFIG;

use super::comparison::{ABSENT_IDS, ABSENT_UUIDS, Candidate, HOT_IDS, INVALID_IDS, skip_preparation};
use super::report::Goal;
use super::wrk::Load;
use super::{Bench, HOT_ROWS, ROWS, build_config};

const LOAD: Load = Load::unthrottled(32);
/// Each connection gets one miss answered per sync, so a flood needs many connections.
const FLOOD: Load = Load::unthrottled(512);

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let origin = bench.stack.start_origin(&build_config()).await?;
    let port = origin.public.port;
    let (edge, timer) = (Worker::start_edge(port).await?, Worker::start_peer("timer", port).await?);
    let (empty, proxy) = (Worker::start_peer("empty", port).await?, Worker::start_peer("proxy", port).await?);
    edge.warm_up(&format!("/stale/{}", ROWS + 1)).await?;

    // A second origin and edge, with an exhausted rate limit.
    let strict_config =
        format!("redis_namespace = \"strict\"\n{USERS_CONFIG}\n[rate_limit]\nrequests = 1\nwindow = \"1h\"");
    let strict_origin = bench.stack.start_origin(&strict_config).await?;
    let strict_edge = Worker::start_edge(strict_origin.public.port).await?;
    strict_edge.warm_up(&format!("/users/{}", ROWS + 1)).await?;
    strict_edge.api.with_client_address("192.0.2.1").get("/users/1").await?;

    let report = &bench.report;
    let baseline = Candidate {
        name: "empty Worker",
        port: empty.api.port,
        prefix: "/users",
        keys: ABSENT_IDS,
        status: 404,
        processes: &[&empty.process],
    };
    for (scenario, edge, origin, prefix, keys, status) in [
        ("edge, absent id with max_staleness", &edge, &origin, "/stale", ABSENT_IDS, 404),
        ("edge, 400", &edge, &origin, "/users", INVALID_IDS, 400),
        ("edge, 429", &strict_edge, &strict_origin, "/users", ABSENT_IDS, 429),
    ] {
        let nullgate = Candidate {
            name: "Nullgate",
            port: edge.api.port,
            prefix,
            keys,
            status,
            processes: &[&edge.process, &origin.process],
        };
        let [nullgate, baseline] =
            bench.compare_candidates(scenario, LOAD, [nullgate, baseline], skip_preparation).await?;
        report.add_ratio(
            &format!("{scenario}, against the empty Worker"),
            nullgate.requests_per_second / baseline.requests_per_second,
            Goal::AtLeast(0.9),
        );
    }

    origin.public.flood(32, (1..=HOT_ROWS).map(|id| format!("/users/{id}"))).await?;
    let nullgate = Candidate {
        name: "Nullgate",
        port: edge.api.port,
        keys: HOT_IDS,
        status: 200,
        processes: &[&edge.process, &origin.process],
        ..baseline
    };
    let peer = Candidate {
        name: "JavaScript proxy",
        port: proxy.api.port,
        processes: &[&proxy.process, &origin.process],
        ..nullgate
    };
    let [forwarded, proxied] =
        bench.compare_candidates("edge, forwarded row", LOAD, [nullgate, peer], skip_preparation).await?;
    report.add_ratio(
        "edge, forwarded row, against a proxy",
        forwarded.requests_per_second / proxied.requests_per_second,
        Goal::AtLeast(0.85),
    );

    let read_sync_count = async || origin.sum_metric(&["nullgate_edge_calls_total", "catch_up"]).await;
    let timer_baseline = Candidate {
        name: "Worker with one timer",
        port: timer.api.port,
        processes: &[&timer.process],
        ..baseline
    };
    for (kind, prefix, keys) in [("id", "/users", ABSENT_IDS), ("UUID", "/tokens", ABSENT_UUIDS)] {
        let scenario = format!("edge, absent {kind}");
        let candidates = [nullgate, timer_baseline, peer].map(|candidate| Candidate {
            prefix,
            keys,
            status: 404,
            ..candidate
        });
        let absent_paths = candidates[0].generate_paths(0);
        edge.warm_up_with(|| absent_paths[fastrand::usize(..absent_paths.len())].clone()).await?;
        let initial_count = std::sync::OnceLock::new();
        let record_initial_count =
            async || read_sync_count().await.map(|count| *initial_count.get_or_init(|| count)).map(drop);
        let [nullgate, baseline, proxied] =
            bench.compare_candidates(&scenario, FLOOD, candidates, record_initial_count).await?;
        let sync_count = read_sync_count().await? - initial_count.get().unwrap_or(&0.0);
        for (name, ratio, goal) in [
            (
                "against a Worker with one timer",
                nullgate.requests_per_second / baseline.requests_per_second,
                0.85,
            ),
            ("against a proxy", nullgate.requests_per_second / proxied.requests_per_second, 1.0),
            ("requests per sync", nullgate.request_count / sync_count, 100.0),
        ] {
            report.add_ratio(&format!("{scenario}, {name}"), ratio, Goal::AtLeast(goal));
        }
    }
    super::ensure_nothing_was_shed(&origin).await
}
