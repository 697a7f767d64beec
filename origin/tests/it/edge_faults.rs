//! Faults of the edge, and of its connection to the origin.

use axum::response::Response;

use crate::app::*;
use crate::interceptor::{Interceptor, PASS_THROUGH};

#[tokio::test]
async fn an_edge_that_can_not_reach_the_origin_stops_reporting_keys_absent() -> Result<()> {
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        let mut app = App::start().await?;
        app.origin.process.send_signal(signal);
        app.run_sql("INSERT INTO users VALUES (201, 'near', NULL), (5000000, 'far', NULL)").await?;
        let flood = app.edge.api.flood(3, format_user_paths([1, 201, 5_000_000])).await?;
        assert_eq!(flood.count_by_responder("edge shed"), 3, "{:?}", flood.replies);
        if signal == Signal::SIGSTOP {
            app.origin.process.send_signal(Signal::SIGCONT);
        } else {
            app.origin.restart().await?;
        }
        app.wait_for_recovery(&format!("{signal} to the origin, at the edge")).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_refresh_that_hangs_and_loses_its_request_blocks_other_requests_only_briefly() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let interceptor = Interceptor::start(&origin, PASS_THROUGH).await?;
    let edge = Worker::start_edge(interceptor.port).await?;
    edge.warm_up(ABSENT_USER).await?;

    interceptor.set_hook(|path, response| (!path.contains("catch-up")).then_some(response));
    let id = stack.mysql.run_sql("INSERT INTO users (name) VALUES ('new')").await?.last_insert_id();
    assert!(is_still_pending(&mut Box::pin(edge.api.get(ABSENT_USER))).await);
    assert_eq!(edge.api.get(format!("/users/{id}")).await?.status, 200);
    interceptor.set_hook(PASS_THROUGH);
    println!("recovered from a hung refresh in {:.1?}", edge.warm_up(ABSENT_USER).await?);
    Ok(())
}

#[tokio::test]
async fn a_404_that_is_not_the_origins_is_not_forwarded() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let interceptor = Interceptor::start(&origin, |_, _| {
        Response::builder().status(404).body(b"no such tunnel".to_vec()).ok()
    })
    .await?;
    assert_eq!(Worker::start_edge(interceptor.port).await?.api.get("/users/1").await?.status, 503);
    Ok(())
}

#[tokio::test]
async fn an_edge_with_a_wrong_or_missing_secret_reports_it() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let misconfigured_edge = Worker::start(
        xtask::edge::get_bundle()?,
        &Worker::build_variables(origin.public.port, "not-the-secret-at-all"),
    )
    .await?;
    assert_all_served(&misconfigured_edge).await?;
    wait_until(TIMEOUT, async || misconfigured_edge.process.read_log().contains("EDGE_SECRET")).await?;
    let reply = Worker::start(xtask::edge::get_bundle()?, &Worker::build_variables(origin.public.port, ""))
        .await?
        .api
        .get("/users/1")
        .await?;
    assert!(reply.status == 503 && reply.body.contains("EDGE_SECRET"), "{reply:?}");
    Ok(())
}

#[tokio::test]
async fn an_isolate_restarts_after_a_trap() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let (origin, bundle) = (stack.start_origin(&build_users_config()).await?, build_trapping_bundle()?);
    let edge = Worker::start(
        bundle.path(),
        &Worker::build_variables(origin.public.port, xtask::origin::EDGE_SECRET),
    )
    .await?;
    // The sixteenth request triggers the first sync.
    edge.api.flood(1, list_existing_user_paths().take(15)).await?;
    assert!(edge.api.get("/users/1").await?.body.contains("has restarted"));
    edge.warm_up(ABSENT_USER).await?;
    assert_all_served(&edge).await
}
