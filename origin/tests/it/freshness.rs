//! A row with any id is found immediately after its commit, and misses wait for the read barrier.

use std::time::{Duration, Instant};

use crate::app::*;
use crate::interceptor::{Interceptor, PASS_THROUGH};

/// Returns each hop's API, with the number of rounds that its rate limit allows in a few seconds.
fn list_hops(app: &App) -> [(&HttpClient, u64); 2] {
    [(&app.origin.public, 500), (&app.edge.api, 12)]
}

/// For each id, expects 404, inserts it with `create`, and immediately expects 200.
async fn assert_found_immediately(
    app: &App,
    mut ids: impl Iterator<Item = u64>,
    mut create: impl AsyncFnMut(u64) -> Result<()>,
) -> Result<()> {
    for (api, rounds) in list_hops(app) {
        for id in ids.by_ref().take(rounds as usize) {
            let path = format!("/users/{id}");
            assert_eq!(api.get(&path).await?.status, 404, "{path}");
            create(id).await?;
            assert_eq!(api.get(&path).await?.status, 200, "{path}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_next_id_is_found_immediately_when_the_origin_inserts_it() -> Result<()> {
    let app = App::start().await?;
    assert_found_immediately(&app, ROWS + 1.., async |_| {
        app.origin.internal.send("POST", "/users", json!({"name": "new"})).await.map(drop)
    })
    .await
}

#[tokio::test]
async fn generated_explicit_and_restored_ids_are_found_immediately_when_another_program_inserts_them()
-> Result<()> {
    let app = App::start().await?;
    let mut session = app.stack.mysql.open_session().await?;
    assert_found_immediately(&app, ROWS + 1.., async |_| {
        execute(&mut session, "INSERT INTO users (name) VALUES ('generated')").await.map(drop)
    })
    .await?;

    let generate_sparse_ids = || (1..).map(|step| step * 10_000_000);
    let mut insert = async |id| {
        execute(&mut session, &format!("INSERT INTO users VALUES ({id}, 'explicit', NULL)")).await.map(drop)
    };
    assert_found_immediately(&app, generate_sparse_ids(), &mut insert).await?;

    // The filter still contains these ids, so this tests that stale sentinels are not served.
    app.run_sql("DELETE FROM users WHERE name = 'explicit'").await?;
    app.wait_for_replication().await?;
    assert_found_immediately(&app, generate_sparse_ids(), insert).await
}

#[tokio::test]
async fn an_id_that_commits_after_a_higher_one_is_found_immediately() -> Result<()> {
    let app = App::start().await?;
    let (mut slow, mut fast) = (app.stack.mysql.open_session().await?, app.stack.mysql.open_session().await?);
    for (api, rounds) in list_hops(&app) {
        for _ in 0..rounds {
            execute(&mut slow, "BEGIN").await?;
            let early = execute(&mut slow, "INSERT INTO users (name) VALUES ('')").await?.last_insert_id();
            let late = execute(&mut fast, "INSERT INTO users (name) VALUES ('')").await?.last_insert_id();
            assert_eq!(api.get(format!("/users/{early}")).await?.status, 404);
            assert_eq!(api.get(format!("/users/{late}")).await?.status, 200);
            execute(&mut slow, "COMMIT").await?;
            assert_eq!(api.get(format!("/users/{early}")).await?.status, 200);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_plain_insert_is_found_immediately_after_and_during_bulk_inserts() -> Result<()> {
    let app = App::start().await?;
    let import = async |rows| app.stack.mysql.insert_rows("users (name)", "'bulk'", rows).await;
    let assert_new_row_is_found = async || {
        for (api, _) in list_hops(&app) {
            let id = app.run_sql("INSERT INTO users (name) VALUES ('plain')").await?;
            assert_eq!(api.get(format!("/users/{id}")).await?.status, 200);
        }
        anyhow::Ok(())
    };
    for _ in 0..5 {
        import(9_000).await?;
        assert_new_row_is_found().await?;
    }
    let concurrent_inserts = async {
        loop {
            assert_new_row_is_found().await?;
        }
    };
    tokio::select! {
        imported = import(200_000) => imported,
        failure = concurrent_inserts => failure,
    }
}

#[tokio::test]
async fn a_write_with_any_id_is_served_by_an_origin_whose_read_barrier_stalls() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let config = format_resource("users", "users", "id", &["id", "name"], "");
    let writer = stack.start_origin(&config).await?;
    let (reader, proxy) = start_origin_behind_proxy(&stack, &config).await?;
    assert_eq!(reader.public.get("/users/5000000").await?.get_responder(), "origin filter");
    let _position_block = proxy.block(Traffic::Requests, "@@global.read_only NOT IN ('0', 'OFF');");
    let created = writer.internal.send("POST", "/users", json!({"id": 5_000_000, "name": "far"})).await?;
    assert_eq!((created.status, reader.public.get("/users/5000000").await?.status), (201, 200));
    Ok(())
}

#[tokio::test]
async fn sequential_misses_are_throttled_to_the_sync_and_barrier_rates() -> Result<()> {
    let app = App::start().await?;
    for (api, reader, misses, per_second) in [
        (&app.edge.api, "edge_calls_total", 24, 4.0),
        (&app.origin.public, "position_reads_total", 600, 200.0),
    ] {
        let count_calls = async || app.origin.sum_metric(&[reader, "catch_up"]).await;
        let (start, before) = (Instant::now(), count_calls().await?);
        let flood = api.flood(1, format_user_paths(1_000..1_000 + misses)).await?;
        assert_eq!(flood.count_by_status(404), misses);
        // The burst allowance, plus a background refresh.
        let max_calls = 12.0 + per_second * start.elapsed().as_secs_f64();
        let call_count = count_calls().await? - before;
        assert!(
            (misses as f64..=max_calls).contains(&call_count),
            "{call_count} syncs or read barriers in {:?}",
            start.elapsed()
        );
    }
    Ok(())
}

#[tokio::test]
async fn max_staleness_lets_misses_skip_the_read_barrier_until_it_expires() -> Result<()> {
    const MAX_STALENESS: Duration = Duration::from_secs(5);
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql(TOKENS_TABLE).await?;
    let setting = format!("max_staleness = \"{MAX_STALENESS:?}\"\n");
    let app = App::start_on_stack(
        stack,
        &[HIGH_RATE_LIMIT_CONFIG, USERS_CONFIG, &setting, &build_tokens_config(), &setting].concat(),
    )
    .await?;
    app.edge.warm_up(ABSENT_TOKEN).await?;
    app.run_sql("DELETE FROM users WHERE id = 7").await?;
    app.wait_for_replication().await?;
    app.warm_cache("/users/7").await?;

    // From here on, no read barrier can complete.
    let _binlog_block = app.proxy.block(Traffic::Binlog, "");
    let token = ABSENT_TOKEN.trim_prefix("/tokens/");
    app.run_sql(&format!(
        "INSERT INTO users (id, name) VALUES (7, ''), (150, ''); INSERT INTO tokens VALUES ('{token}', '')"
    ))
    .await?;
    for path in [ABSENT_USER, ABSENT_TOKEN] {
        assert_eq!(app.get(path).await?.get_responder(), "edge filter");
        assert_eq!(app.origin.public.get(path).await?.get_responder(), "origin filter");
    }
    assert_eq!(app.get("/users/7").await?.get_responder(), "origin sentinel");

    tokio::time::sleep(MAX_STALENESS).await;
    for path in [ABSENT_USER, ABSENT_TOKEN, "/users/7"] {
        assert_eq!((app.get(path).await?.status, app.origin.public.get(path).await?.status), (200, 200));
    }
    Ok(())
}

#[tokio::test]
async fn every_call_of_the_worker_bypasses_the_zones_cache() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let interceptor = Interceptor::start(&origin, PASS_THROUGH).await?;
    let edge = Worker::start_edge(interceptor.port).await?;
    edge.warm_up(ABSENT_USER).await?;
    edge.api.get("/users/1").await?;
    for kind in ["/catch-up", "/snapshots/", ABSENT_USER, "/users/1"] {
        let calls = interceptor.get_request_headers(kind);
        // workerd sends `cache: "no-store"` as this header.
        let bypasses_cache =
            |headers: &http::HeaderMap| headers.get("pragma").is_some_and(|value| value == "no-cache");
        assert!(!calls.is_empty() && calls.iter().all(bypasses_cache), "{kind}: {calls:?}");
    }
    Ok(())
}
