//! The load on the origin and Redis from idle, numerous and high-latency isolates.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use nullgate_shared::pacer::REFRESH_INTERVAL;
use nullgate_shared::protocol::MAX_REPLY_CHANGES;
use xtask::counted::CountingClient;
use xtask::distance::LatencyProxy;
use xtask::isolate::Isolate;

use crate::app::*;
use crate::interceptor::{Interceptor, PASS_THROUGH};

async fn count_edge_calls(origin: &Origin, kind: &str) -> Result<f64> {
    origin.sum_metric(&["edge_calls_total", kind]).await
}

#[tokio::test]
async fn an_isolate_with_few_misses_adds_few_calls_and_loads_nothing() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let edge = Worker::start_edge(origin.public.port).await?;
    for path in [ABSENT_USER, "/users/1"].repeat(20) {
        assert!(edge.api.get(path).await?.get_responder().starts_with("origin"), "{path}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(
        [count_edge_calls(&origin, "forward").await?, count_edge_calls(&origin, "catch_up").await?],
        [40.0, 2.0]
    );

    assert_eq!(
        edge.api.flood(8, format_user_paths((1..=100).cycle().take(2_000))).await?.count_by_status(200),
        2_000
    );
    assert_eq!(count_edge_calls(&origin, "snapshot").await?, 0.0);
    Ok(())
}

#[tokio::test]
async fn batches_of_absent_keys_also_enable_the_edge_filter() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    start_warm_edge(&origin, &format_user_batch([150, 9_999])).await.map(drop)
}

#[tokio::test]
async fn dense_ids_reach_the_edge_as_an_exact_set_and_uuids_as_a_small_bloom_filter() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(100_000).await?;
    stack.mysql.run_sql("DELETE FROM users WHERE CRC32(id) % 20 = 0 OR id = 150").await?;
    stack.mysql.run_sql(TOKENS_TABLE).await?;
    stack.mysql.run_sql("INSERT INTO tokens VALUES ('jose', '')").await?;
    let app = App::start_on_stack(stack, &[build_users_config(), build_tokens_config()].concat()).await?;
    for (name, max_bytes) in [("users", 20_000), ("tokens", 100_000)] {
        let bytes = app.origin.get_resource_status(name).await["filter"]["edge_bytes"].as_u64().unwrap();
        assert!(bytes < max_bytes, "{name}: {bytes}");
    }

    // That filter's folding covers only ASCII keys.
    app.edge.warm_up(ABSENT_TOKEN).await?;
    assert_eq!(app.get("/tokens/JOSÉ").await?.status, 200);
    assert_eq!(app.get("/tokens/Ёж").await?.get_responder(), "edge filter");
    app.run_sql("INSERT INTO tokens VALUES ('еж', '')").await?;
    assert_eq!(app.get("/tokens/Ёж").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn the_exact_set_of_a_non_unique_key_retains_it_when_one_row_is_deleted() -> Result<()> {
    let (stack, application) = (start_servers().await?, Application::start().await?);
    stack.mysql.run_sql("CREATE TABLE posts (id INT PRIMARY KEY, author INT, KEY (author))").await?;
    stack.mysql.run_sql("INSERT INTO posts VALUES (1, 7), (2, 7)").await?;
    let config = "[resources.authors]\ntable = 'posts'\nkey = 'author'\nguards = ['/by/{author}']";
    let origin = stack.start_origin(config).await?;
    let follower = Worker::start_guard(origin.public.port, application.port).await?;
    follower.warm_up("/by/8").await?;
    stack.mysql.run_sql("DELETE FROM posts WHERE id = 1").await?;
    assert_output(&origin.installation, "publish", 0, &[]).await?;
    for worker in [follower, Worker::start_guard(origin.public.port, application.port).await?] {
        worker.warm_up("/by/8").await?;
        assert_eq!(worker.api.get("/by/7").await?.status, 200);
    }
    Ok(())
}

#[tokio::test]
async fn many_isolates_cost_redis_one_read_of_the_journal_and_none_of_their_own() -> Result<()> {
    let app = App::start_on_single_redis().await?;
    let origin = Arc::new(CountingClient::new(app.origin.public.port));
    let isolates = Vec::from_fn(50, |_| Isolate::new(origin.clone(), Duration::ZERO));
    let all_reject_absent_key = async || {
        let responses =
            try_join_all(isolates.iter().map(|isolate| isolate.get(ABSENT_USER, "192.0.2.1"))).await;
        responses.is_ok_and(|responses| responses.iter().all(|response| *response == (404, true)))
    };
    wait_until(TIMEOUT, all_reject_absent_key).await?;

    let redis = &app.stack.redis;
    redis.run_command::<()>("CONFIG RESETSTAT").await?;
    let (start, id) =
        (std::time::Instant::now(), app.run_sql("INSERT INTO users (name) VALUES ('new')").await?);
    for isolate in &isolates {
        assert_eq!(isolate.get(&format!("/users/{id}"), "192.0.2.1").await?, (200, false));
    }
    let count_commands = async |command: &str| {
        let statistics =
            redis.nodes[0].get_info_field(&format!("cmdstat_{command}")).await.unwrap_or_default();
        statistics.split(['=', ',']).nth(1).map_or(Ok(0), str::parse::<u128>)
    };
    // One for the origin's replica and one for the edge. The audit's copy of the two filters may add two.
    assert!((2..=4).contains(&count_commands("xrange").await?));
    // The origin exchanges its counts ten times a second, with two reads for a client.
    assert!(count_commands("hgetall").await? <= 2 * (2 + start.elapsed().as_millis() / 100));
    Ok(())
}

#[tokio::test]
async fn a_high_latency_isolate_syncs_thousands_of_inserts_between_its_calls() -> Result<()> {
    let stack = start_servers_with_many_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let distance = LatencyProxy::start(origin.public.port, Duration::from_millis(160)).await?;
    let edge = Worker::start_edge(distance.port).await?;
    edge.warm_up(ABSENT_USER).await?;
    for round in 1..=3 {
        stack.mysql.insert_rows("users (name)", "'new'", 2_000).await?;
        assert_eq!(origin.public.get(ABSENT_USER).await?.get_responder(), "origin filter");
        assert_eq!(edge.api.get(ABSENT_USER).await?.get_responder(), "edge filter");
        assert_eq!(
            edge.api
                .get(format!("/users/{}", stack.mysql.query_text("SELECT MAX(id) FROM users").await?))
                .await?
                .status,
            200,
            "{round}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn an_isolate_that_lags_forwards_immediately_and_syncs_only_in_a_flood() -> Result<()> {
    let stack = start_servers_with_many_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let interceptor = Interceptor::start(&origin, PASS_THROUGH).await?;
    let edge = Worker::start_edge(interceptor.port).await?;
    edge.warm_up(ABSENT_USER).await?;
    // Waits until the isolate no longer detects a flood.
    tokio::time::sleep(Duration::from_secs(3)).await;
    stack.mysql.insert_rows("users (name)", "'new'", MAX_REPLY_CHANGES as u64 + 1_000).await?;
    let newest = format!("/users/{}", stack.mysql.query_text("SELECT MAX(id) FROM users").await?);
    assert_eq!(origin.public.get(&newest).await?.status, 200);

    let calls_before = count_edge_calls(&origin, "catch_up").await?;
    for _ in 0..3 {
        assert_eq!(edge.api.get(&newest).await?.status, 200);
        tokio::time::sleep(REFRESH_INTERVAL).await;
    }
    assert_eq!(count_edge_calls(&origin, "catch_up").await?, calls_before + 1.0);
    let has_waited = |headers: &http::HeaderMap| headers.contains_key("nullgate-counted-client");
    assert_eq!(
        interceptor.get_request_headers(&newest).iter().map(has_waited).collect::<Vec<_>>(),
        [true, false, false]
    );
    edge.warm_up(ABSENT_USER).await.map(drop)
}
