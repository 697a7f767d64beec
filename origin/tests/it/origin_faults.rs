//! Faults of an origin and its replicator.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::app::*;

async fn wait_until_leader(origin: &Origin) -> Result<()> {
    wait_until(TIMEOUT, async || origin.get_status().await["is_keeper"] == true).await?;
    origin.wait_until_protected().await.map(drop)
}

#[tokio::test]
async fn a_leader_that_is_killed_or_paused_mid_batch_is_replaced() -> Result<()> {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let stack = start_servers_with_users().await?;
        let redis_proxy = Proxy::start(stack.redis.nodes[0].port).await?;
        let mut first = Origin::start(
            stack
                .install(&build_users_config())?
                .with_variable("NULLGATE_REDIS_URL", &xtask::redis::format_url(redis_proxy.port)),
        )
        .await?;
        wait_until_leader(&first).await?;
        let app = App::start_on_stack(stack, &build_users_config()).await?;
        let generation = app.get_generation().await;

        // The rows are invalidated and the commit is in flight. It arrives only after the takeover.
        // With Sentinel or a cluster, the replicator discovers the Redis nodes and bypasses the proxy.
        let mut commit = redis_proxy.block(Traffic::Requests, "XADD");
        let id = app.run_sql("INSERT INTO users (name) VALUES ('mid-batch')").await?;
        if Topology::from_env()? == Topology::Single {
            commit.wait_for_match().await?;
        }
        first.process.send_signal(signal);
        run_under_load(&app.edge.api, &app.stack.mysql.pool, async {
            app.wait_for_recovery(&format!("{signal} to the leader")).await?;
            wait_until_leader(&app.origin).await?;
            drop(commit);
            first.process.send_signal(Signal::SIGCONT);
            if signal == Signal::SIGSTOP {
                assert_eq!(first.public.get(format!("/users/{id}")).await?.status, 200);
                wait_until(TIMEOUT, async || first.get_status().await["is_keeper"] == false).await?;
            }
            app.wait_for_replication().await
        })
        .await?;
        assert_eq!(
            (app.get(&format!("/users/{id}")).await?.status, app.get_generation().await),
            (200, generation)
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_build_that_is_interrupted_is_never_used() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(30_000).await?;
    for fault in [None, Some(Signal::SIGKILL), Some(Signal::SIGSTOP)] {
        stack.redis.run_on_primaries("FLUSHALL").await?;
        let proxy = Proxy::start(stack.mysql.port).await?;
        let mut midpoint_block = proxy.block(Traffic::Requests, LATER_PAGE);
        let mut builder = start_origin_through(&proxy, &stack, &build_users_config()).await?;
        midpoint_block.wait_for_match().await?;
        let reader = Origin::start(stack.install(&build_users_config())?).await?;
        wait_until(TIMEOUT, async || reader.get_resource_status("users").await["build"]["scanned"] == 10_000)
            .await?;
        assert_eq!(reader.internal.get("/readyz").await?.status, 503);
        let concurrent_id =
            stack.mysql.run_sql("INSERT INTO users (name) VALUES ('during')").await?.last_insert_id();

        fault.map_or_else(|| proxy.close_connections(), |signal| builder.process.send_signal(signal));
        drop(midpoint_block);
        let assert_all_found = async || {
            let flood = reader
                .public
                .flood(4, format_user_paths((1..=30_000).step_by(997).chain([concurrent_id])))
                .await
                .unwrap();
            assert_eq!(flood.count_by_status(200), flood.latencies.len() as u64, "{:?}", flood.replies);
        };
        let elapsed = wait_until(TIMEOUT, async || {
            assert_all_found().await;
            reader.internal.get("/readyz").await.is_ok_and(|reply| reply.status == 200)
        });
        println!("recovered from {fault:?} mid-build in {:.1?}", elapsed.await?);
        builder.process.send_signal(Signal::SIGCONT);
        assert_all_found().await;
    }
    Ok(())
}

#[tokio::test]
async fn a_rolling_restart_drops_no_request_and_keeps_filter_and_cache() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let mut origins =
        [stack.start_origin(&build_users_config()).await?, stack.start_origin(&build_users_config()).await?];
    let apis = origins.each_ref().map(|origin| origin.internal.clone());
    let generation = origins[0].get_resource_status("users").await["filter"]["generation"].clone();
    apis[0].get("/users/1").await?;

    let is_done = AtomicBool::new(false);
    // Sends each request to every origin that is ready, and returns how many it sent.
    let send_to_ready_origins = async |method: &str, path: &str, expected: &str| {
        let mut request_count = 0;
        while !is_done.load(Ordering::Relaxed) {
            for api in &apis {
                if api.get("/readyz").await.is_ok_and(|ready| ready.status == 200) {
                    let body = if method == "GET" {
                        String::new()
                    } else {
                        json!({"name": request_count.to_string()}).to_string()
                    };
                    let reply = api.send(method, path, body).await?;
                    assert_eq!((reply.status, reply.get_responder().as_str()), (200, expected));
                    request_count += 1;
                }
            }
        }
        anyhow::Ok(request_count)
    };
    let restarts = async {
        for origin in &mut origins {
            origin.process.stop().await?;
            origin.restart().await?;
            origin.wait_until_protected().await?;
        }
        is_done.store(true, Ordering::Relaxed);
        Ok(())
    };
    let (reads, writes) = (
        send_to_ready_origins("GET", "/users/1", "origin cache"),
        send_to_ready_origins("PATCH", "/users/2", "origin mysql"),
    );
    let (reads, writes, ()) = tokio::try_join!(reads, writes, restarts)?;
    assert!(reads > 10 && writes > 0);
    assert_eq!(origins[0].get_resource_status("users").await["filter"]["generation"], generation);
    Ok(())
}

#[tokio::test]
async fn a_load_outlives_the_client_that_started_it() -> Result<()> {
    let app = App::start().await?;
    let before = count_lookup_selects(&app.origin).await?;
    let mut slow = app.proxy.block(Traffic::Replies, "user5@");
    let leader = tokio::spawn(Reply::fetch(app.origin.public.build_request("GET", "/users/5")));
    slow.wait_for_match().await?;
    let mut others = Box::pin(app.origin.public.flood(20, format_user_paths([5; 20])));
    leader.abort();
    assert!(is_still_pending(&mut others).await);
    drop(slow);
    assert_eq!(others.await?.count_by_status(200), 20);
    assert_eq!(count_lookup_selects(&app.origin).await? - before, 1);
    Ok(())
}

#[tokio::test]
async fn requests_that_share_a_load_share_its_failure() -> Result<()> {
    let app = App::start().await?;
    let mut slow = app.proxy.block(Traffic::Replies, "user5@");
    let mut flood = Box::pin(app.origin.public.flood(20, format_user_paths([5; 20])));
    assert!(is_still_pending(&mut flood).await);
    slow.wait_for_match().await?;
    app.proxy.close_connections();
    assert_eq!(flood.await?.count_by_status(503), 20);
    assert_eq!(app.origin.sum_metric(&["nullgate_table_reads_total"]).await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn a_leader_that_can_not_follow_the_binlog_releases_the_lock() -> Result<()> {
    let app = App::start().await?;
    let healthy = app.stack.start_origin(&build_users_config()).await?;
    let _binlog_block = app.proxy.block(Traffic::Binlog, "");
    wait_until_leader(&healthy).await
}
