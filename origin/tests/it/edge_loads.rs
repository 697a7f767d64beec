//! Snapshot downloads by an isolate, and their failure modes.

use axum::response::Response;
use nullgate_shared::protocol::{MAX_REPLY_CHANGES, SNAPSHOTS_PATH, count_snapshot_parts};
use xtask::origin::EDGE_SECRET;

use crate::app::*;
use crate::interceptor::{Interceptor, PASS_THROUGH, ResponseHook};

type BufferedResponse = Response<Vec<u8>>;

/// Adds enough users with sparse ids for a Bloom filter snapshot of two parts.
async fn start_origin_with_many_users() -> Result<(Stack, Origin)> {
    let stack = start_servers_with_users().await?;
    stack.mysql.insert_rows("users (id, name)", "n * 50000, ''", 100_000).await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let bytes = origin.get_resource_status("users").await["filter"]["edge_bytes"].as_u64().unwrap();
    assert_eq!(count_snapshot_parts(bytes as usize), 2);
    Ok((stack, origin))
}

fn corrupt_first_part(
    path: &str,
    mut response: BufferedResponse,
    corrupt: fn(&mut Vec<u8>),
) -> Option<BufferedResponse> {
    if path.contains("/snapshots/") && path.ends_with("/0") {
        corrupt(response.body_mut());
    }
    Some(response)
}

const ZERO_FILTER_BITS: ResponseHook =
    |path, response| corrupt_first_part(path, response, |bytes| bytes[50..].fill(0));

async fn request_until_logged(edge: &Worker, error_message: &str) -> Result<()> {
    wait_until(TIMEOUT, async || {
        edge.api.get(ABSENT_USER).await.is_ok() && edge.process.read_log().contains(error_message)
    })
    .await?;
    Ok(())
}

#[tokio::test]
async fn a_cold_isolate_forwards_and_loads_its_snapshot_once() -> Result<()> {
    let (_stack, origin) = start_origin_with_many_users().await?;
    let interceptor = Interceptor::start(&origin, PASS_THROUGH).await?;
    let edge = Worker::start_edge(interceptor.port).await?;
    let paths =
        list_existing_user_paths().flat_map(|path| [path, ABSENT_USER.to_owned()]).collect::<Vec<_>>();
    let flood = edge.api.flood(256, paths.iter().cycle().take(10 * paths.len()).cloned()).await?;
    assert_eq!((flood.count_by_status(200), flood.count_by_status(404)), (10 * (ROWS - 1), 10 * (ROWS - 1)));
    edge.warm_up(ABSENT_USER).await?;
    assert_eq!(interceptor.get_request_headers("/snapshots/").len(), 2);
    assert_eq!(origin.sum_metric(&["edge_calls_total", "snapshot"]).await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn a_filter_keeps_serving_while_the_next_generation_loads_unless_the_rebuild_was_requested()
-> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(3_000).await?;
    stack.mysql.run_sql("DELETE FROM users WHERE id = 150").await?;
    let app = App::start_on_stack(stack, &build_users_config()).await?;
    let interceptor = Interceptor::start(&app.origin, PASS_THROUGH).await?;
    let edge = Worker::start_edge(interceptor.port).await?;
    edge.warm_up(ABSENT_USER).await?;

    // This many deletes trigger a rebuild.
    let old_generation = app.get_generation().await;
    let mut inserted = Vec::new();
    app.run_sql("DELETE FROM users WHERE id > 1000").await?;
    let has_new_generation = async || {
        let id = app.run_sql("INSERT INTO users (name) VALUES ('new')").await.unwrap();
        inserted.push(id);
        assert_eq!(edge.api.get(format!("/users/{id}")).await.unwrap().status, 200);
        assert_eq!(edge.api.get(ABSENT_USER).await.unwrap().get_responder(), "edge filter");
        edge.api.get("/users/2000").await.unwrap().get_responder() == "edge filter"
    };
    wait_until(TIMEOUT, has_new_generation).await?;
    assert_ne!(app.get_generation().await, old_generation);
    assert_eq!(
        edge.api.flood(4, format_user_paths(inserted.clone())).await?.count_by_status(200),
        inserted.len() as u64
    );

    interceptor.set_hook(|path, response| (!path.contains("/snapshots/")).then_some(response));
    app.run_sql("SET sql_log_bin = 0; INSERT INTO users VALUES (150, 'unlogged', NULL); SET sql_log_bin = 1")
        .await?;
    assert_output(&app.origin.installation, "rebuild", 0, &[]).await?;
    assert_eq!(edge.api.get(ABSENT_USER).await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn a_long_journal_delays_no_other_resource() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.create_tokens(MANY_ROWS).await?;
    let origin = stack.start_origin(&[build_users_config(), build_tokens_config()].concat()).await?;
    let edge = start_warm_edge(&origin, ABSENT_USER).await?;
    edge.warm_up(ABSENT_TOKEN).await?;
    // Waits until the isolate no longer detects a flood.
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    stack.mysql.insert_rows("tokens (id, name)", "UUID(), ''", 3 * MAX_REPLY_CHANGES as u64).await?;
    stack.mysql.run_sql("INSERT INTO users (name) VALUES ('new')").await?;
    // Until the leader has applied both inserts, misses go to the table.
    let is_filtered = async |path| origin.public.get(path).await.unwrap().get_responder() == "origin filter";
    let started_at = std::time::Instant::now();
    wait_until(TIMEOUT, async || is_filtered(ABSENT_USER).await && is_filtered(ABSENT_TOKEN).await).await?;
    println!("the leader caught up in {:.1?}", started_at.elapsed());

    assert_eq!(edge.api.get(ABSENT_USER).await?.get_responder(), "edge filter");
    assert_eq!(edge.api.get(ABSENT_TOKEN).await?.get_responder(), "origin filter");
    assert_eq!(edge.api.get(format!("/users/{}", ROWS + 1)).await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn the_origin_serves_no_part_of_an_unknown_snapshot_or_beyond_the_end() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let generation = origin.get_resource_status("users").await["filter"]["generation"].clone();
    let (as_edge, generation) = (origin.public.with_bearer_token(EDGE_SECRET), generation.as_str().unwrap());
    let get_part =
        async |id: &str, offset: u64| as_edge.get(format!("{SNAPSHOTS_PATH}/users/{id}/{offset}")).await;
    let other = get_part("0000000000000001", 0).await?;
    assert!(other.status == 503 && other.body.contains("replaced"), "{other:?}");
    assert_eq!(get_part(generation, 10).await?.status, 200);
    assert_eq!(get_part(generation, u64::MAX).await?.status, 404);
    Ok(())
}

#[tokio::test]
async fn a_part_that_is_truncated_or_hangs_is_resumed() -> Result<()> {
    let (_stack, origin) = start_origin_with_many_users().await?;
    let interceptor = Interceptor::start(&origin, |path, response| {
        corrupt_first_part(path, response, |bytes| bytes.truncate(1_000))
            .filter(|_| !path.ends_with("/65536"))
    })
    .await?;
    let edge = Worker::start_edge(interceptor.port).await?;
    request_until_logged(&edge, "can't load the snapshot").await?;
    interceptor.set_hook(PASS_THROUGH);
    println!("recovered from a hung part in {:.1?}", edge.warm_up(ABSENT_USER).await?);
    assert_all_served(&edge).await?;
    assert_eq!(origin.sum_metric(&["edge_calls_total", "snapshot"]).await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn a_part_whose_connection_breaks_is_resumed() -> Result<()> {
    let (_stack, origin) = start_origin_with_many_users().await?;
    let interceptor = Interceptor::start(&origin, |path, mut response| {
        // A body shorter than its `Content-Length` aborts the connection.
        if path.ends_with("/65536") {
            let length = response.body().len();
            response.headers_mut().insert("content-length", length.into());
            response.body_mut().truncate(length / 2);
        }
        Some(response)
    })
    .await?;
    let edge = Worker::start_edge(interceptor.port).await?;
    request_until_logged(&edge, "can't load the snapshot").await?;
    interceptor.set_hook(PASS_THROUGH);
    edge.warm_up(ABSENT_USER).await?;
    assert_all_served(&edge).await?;
    assert_eq!(origin.sum_metric(&["edge_calls_total", "snapshot"]).await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn an_invalid_snapshot_is_never_used() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let faults: [(&str, ResponseHook); 3] = [
        ("checksum", ZERO_FILTER_BITS),
        ("larger than announced", |path, response| {
            corrupt_first_part(path, response, |bytes| bytes.resize(1_000_000, 0))
        }),
        ("format version 3", |path, response| corrupt_first_part(path, response, |bytes| bytes[8] = 3)),
    ];
    for (error_message, hook) in faults {
        let interceptor = Interceptor::start(&origin, hook).await?;
        let edge = Worker::start_edge(interceptor.port).await?;
        request_until_logged(&edge, error_message).await?;
        assert_all_served(&edge).await?;
        assert_eq!(edge.api.get(ABSENT_USER).await?.get_responder(), "origin filter");
        interceptor.set_hook(PASS_THROUGH);
        println!(
            "recovered from a bad snapshot ({error_message}) in {:.1?}",
            edge.warm_up(ABSENT_USER).await?
        );
    }
    Ok(())
}

#[tokio::test]
async fn isolates_share_parts_through_the_cache_and_replace_a_corrupt_one() -> Result<()> {
    let (_stack, origin) = start_origin_with_many_users().await?;
    let (interceptor, cache) = (Interceptor::start(&origin, ZERO_FILTER_BITS).await?, tempfile::tempdir()?);
    let start_isolate = async || Worker::start_wrangler_dev(interceptor.port, "", cache.path()).await;
    request_until_logged(&start_isolate().await?, "checksum").await?;

    interceptor.set_hook(PASS_THROUGH);
    let second_isolate = start_isolate().await?;
    second_isolate.warm_up(ABSENT_USER).await?;
    assert!(second_isolate.process.read_log().contains("checksum"));
    assert_all_served(&second_isolate).await?;
    drop(second_isolate);

    let download_count = interceptor.get_request_headers("/snapshots/").len();
    let third_isolate = start_isolate().await?;
    third_isolate.warm_up(ABSENT_USER).await?;
    assert_eq!(interceptor.get_request_headers("/snapshots/").len(), download_count);
    assert_all_served(&third_isolate).await
}
