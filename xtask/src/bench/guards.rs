//! Guards: in front of a real WordPress, at the check route alone, and in the Worker.

use std::time::Instant;

use anyhow::{Result, ensure};
use xtask::edge::Worker;
use xtask::http::HttpClient;
use xtask::origin::Origin;
use xtask::stack::{HIGH_RATE_LIMIT_CONFIG, TRUST_LOOPBACK_CONFIG, USERS_CONFIG};
use xtask::web_server::generate_snippet;

use super::comparison::{ABSENT_IDS, Candidate, HOT_IDS, KeyGenerator, skip_preparation};
use super::report::Goal;
use super::wordpress::{Editor, WordPress};
use super::wrk::Load;
use super::{Bench, HOT_ROWS, ROWS, median};

const WORDPRESS_GUARDS: &str = r#"
[resources.posts]
table = "wp_posts"
key = "ID"
guards = ["/?p={ID}"]

[resources.authors]
table = "wp_users"
key = "user_nicename"
guards = ["/?author_name={user_nicename}"]
"#;

/// The installer's own posts have lower ids.
const FIRST_POST: u64 = 101;
const POST_COUNT: u64 = 100_000;
/// A page takes fifty times as long as its check, so the difference needs many samples.
const SAMPLE_PAIRS: u64 = 1_000;

const FLOOD: Load = Load::unthrottled(1_000);
/// More connections would only queue in front of PHP.
const PHP_LOAD: Load = Load::unthrottled(8);

const ABSENT_NUMBERS: KeyGenerator =
    |run_index| ABSENT_IDS(run_index).iter().map(|path| path[1..].to_owned()).collect();

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let site = WordPress::install(&bench.stack.mysql).await?;
    add_posts(bench).await?;
    let users = format!("{USERS_CONFIG}guards = [\"/people/{{id}}\"]\n");
    let mut origin = bench
        .stack
        .start_origin(&[TRUST_LOOPBACK_CONFIG, WORDPRESS_GUARDS, &users, HIGH_RATE_LIMIT_CONFIG].concat())
        .await?;
    measure_check_route(bench, &origin).await?;
    measure_worker_guard(bench, &origin).await?;

    let unguarded = site.start_nginx(&Default::default()).await?;
    let guarded = site.start_nginx(&generate_snippet(&origin.installation, "nginx").await?).await?;
    for (kind, prefix) in [("post", "/?p="), ("author", "/?author_name=someone")] {
        let scenario = format!("WordPress, absent {kind}");
        let baseline = Candidate {
            name: "unguarded",
            port: unguarded.api.port,
            prefix,
            keys: ABSENT_NUMBERS,
            status: 404,
            processes: &[&site.php, &unguarded.process],
        };
        let protected = Candidate {
            name: "Nullgate behind nginx",
            port: guarded.api.port,
            processes: &[&origin.process, &guarded.process, &site.php],
            ..baseline
        };
        let [baseline] = bench.compare_candidates(&scenario, PHP_LOAD, [baseline], skip_preparation).await?;
        let [protected] = bench.compare_candidates(&scenario, FLOOD, [protected], skip_preparation).await?;
        let report = &bench.report;
        report.add_figure(
            &format!("{scenario}, unguarded"),
            format!("{:.0} statements", baseline.statements_per_request),
        );
        let ratio = protected.requests_per_second / baseline.requests_per_second;
        report.add_ratio(&format!("{scenario}, against unguarded"), ratio, Goal::AtLeast(200.0));
        report.add_ratio(
            &format!("{scenario}, statements a request"),
            protected.statements_per_request,
            Goal::AtMost(0.01),
        );
    }

    let (_, added_uncached) = measure_added_latency(&unguarded.api, &guarded.api).await?;
    let (page_millis, added_cached) = measure_added_latency(&unguarded.api, &guarded.api).await?;
    bench.report.add_figure("WordPress, existing post, unguarded", format!("{page_millis:.1} ms"));
    bench.report.add_figure("Added by the check, key not yet cached", format!("{added_uncached:.2} ms"));
    bench.report.add_ratio(
        "WordPress, existing post, ms added by the check",
        added_cached,
        Goal::AtMost(0.3),
    );

    ensure_new_posts_are_served(&guarded.api).await?;
    super::ensure_nothing_was_shed(&origin).await?;
    origin.process.kill();
    measure_post_latency(&guarded.api, FIRST_POST).await.map(drop)
}

async fn add_posts(bench: &Bench<'_>) -> Result<()> {
    let columns = "wp_posts (ID, post_title, post_name, post_author, post_date, post_date_gmt, post_modified, \
        post_modified_gmt, post_content, post_excerpt, to_ping, pinged, post_content_filtered)";
    let (id, dates) = (format!("n + {FIRST_POST} - 1"), "'2020-01-01' + INTERVAL n MINUTE, ".repeat(4));
    let values =
        format!("{id}, CONCAT('Post ', {id}), CONCAT('post-', n), 1, {dates} 'Text', '', '', '', ''");
    bench.stack.mysql.insert_rows(columns, &values, POST_COUNT).await
}

/// Compares the check route with the origin's own route, for absent ids.
async fn measure_check_route(bench: &Bench<'_>, origin: &Origin) -> Result<()> {
    let own_route = Candidate {
        name: "Nullgate, its own route",
        port: origin.public.port,
        prefix: "/users",
        keys: ABSENT_IDS,
        status: 404,
        processes: &[&origin.process],
    };
    let check = Candidate { name: "Nullgate, check route", prefix: "/_nullgate/check /people", ..own_route };
    let [check, own_route] = bench
        .compare_candidates("check route, absent id", FLOOD, [check, own_route], skip_preparation)
        .await?;
    let ratio = check.requests_per_second / own_route.requests_per_second;
    bench.report.add_ratio("check route, absent id, against the origin's own", ratio, Goal::AtLeast(0.9));
    Ok(())
}

/// Compares the Worker as a guard with a plain proxy. The origin's cached rows serve as the application,
/// since a slow one would hide the Worker's cost.
async fn measure_worker_guard(bench: &Bench<'_>, origin: &Origin) -> Result<()> {
    let port = origin.public.port;
    let (guard, proxy) = (Worker::start_guard(port, port).await?, Worker::start_peer("proxy", port).await?);
    guard.warm_up(&format!("/people/{}", ROWS + 1)).await?;
    origin.public.flood(32, (1..=HOT_ROWS).map(|id| format!("/users/{id}"))).await?;
    let nullgate = Candidate {
        name: "Nullgate",
        port: guard.api.port,
        prefix: "/users",
        keys: HOT_IDS,
        status: 200,
        processes: &[&guard.process, &origin.process],
    };
    let peer = Candidate {
        name: "JavaScript proxy",
        port: proxy.api.port,
        processes: &[&proxy.process, &origin.process],
        ..nullgate
    };
    let scenario = "edge as a guard, unguarded URL";
    let [nullgate, peer] =
        bench.compare_candidates(scenario, Load::unthrottled(32), [nullgate, peer], skip_preparation).await?;
    let ratio = nullgate.requests_per_second / peer.requests_per_second;
    bench.report.add_ratio(&format!("{scenario}, against a proxy"), ratio, Goal::AtLeast(0.9));
    Ok(())
}

/// Returns the median latency of a post without the guard, and the median latency that the guard adds to the
/// same post, in milliseconds.
async fn measure_added_latency(unguarded: &HttpClient, guarded: &HttpClient) -> Result<(f64, f64)> {
    let (mut page_latencies, mut added) = (Vec::new(), Vec::new());
    for id in FIRST_POST..FIRST_POST + SAMPLE_PAIRS {
        // Alternate the order, since the second request finds MySQL's pages cached.
        let (baseline, protected) = if id % 2 == 0 {
            (measure_post_latency(unguarded, id).await?, measure_post_latency(guarded, id).await?)
        } else {
            let protected = measure_post_latency(guarded, id).await?;
            (measure_post_latency(unguarded, id).await?, protected)
        };
        page_latencies.push(baseline);
        added.push(protected - baseline);
    }
    Ok((median(page_latencies), median(added)))
}

/// Returns the latency of post `id` in milliseconds. Fails unless WordPress serves the post.
async fn measure_post_latency(frontend: &HttpClient, id: u64) -> Result<f64> {
    let start = Instant::now();
    let reply = frontend.get(format!("/?p={id}")).await?;
    let millis = start.elapsed().as_secs_f64() * 1e3;
    ensure!(reply.status == 200 && reply.body.contains(&format!("Post {id}")), "post {id}: {reply:?}");
    Ok(millis)
}

/// Fails unless an id that the guard rejected is served as soon as its post is published.
async fn ensure_new_posts_are_served(frontend: &HttpClient) -> Result<()> {
    let editor = Editor::sign_in(frontend).await?;
    for _ in 0..20 {
        let next_id = editor.publish_post("Another post").await? + 1;
        let before = frontend.get(format!("/?p={next_id}")).await?;
        ensure!(before.get_responder().starts_with("origin"), "post {next_id} wasn't refused: {before:?}");
        measure_post_latency(frontend, editor.publish_post(&format!("Post {next_id}")).await?).await?;
    }
    Ok(())
}
