//! Redis faults. After each one, protection recovers automatically.

use std::time::Duration;

use crate::app::*;

#[tokio::test]
async fn flushall_hides_no_row() -> Result<()> {
    let app = App::start().await?;
    let old = app.get_generation().await;
    run_under_load(&app.edge.api, &app.stack.mysql.pool, async {
        app.stack.redis.run_on_primaries("FLUSHALL").await?;
        app.wait_for_recovery("FLUSHALL").await?;
        app.wait_for_rebuild(&old).await
    })
    .await
}

#[tokio::test]
async fn the_loss_of_any_one_key_hides_no_row() -> Result<()> {
    let app = App::start().await?;
    let filter = if xtask::redis::get_module_path().is_some() { "users:filter" } else { "users:snapshot" };
    let names =
        ["lock", "claims", "state", "epochs", "wanted", "traffic", "users:journal", "users:compact", filter]
            .into_iter();
    let keys: Vec<_> = names.map(|name| format!("{LEADER_KEYS}:{name}")).collect();
    wait_until(TIMEOUT, async || {
        app.stack.redis.list_keys("*:traffic").await.is_ok_and(|found| !found.is_empty())
    })
    .await?;
    let mut stored = app.stack.redis.list_keys(&format!("{LEADER_KEYS}:*")).await?;
    // These keys are transient.
    stored.retain(|key| !key.ends_with(":waiting") && !key.contains(":reports:"));
    assert_eq!(stored.len(), keys.len(), "{stored:?}");
    run_under_load(&app.edge.api, &app.stack.mysql.pool, async {
        for key in &keys {
            app.stack.redis.run_command::<()>(&format!("DEL {key}")).await?;
            let is_restored = async || {
                app.stack
                    .redis
                    .list_keys(&format!("{LEADER_KEYS}:*"))
                    .await
                    .is_ok_and(|current| keys.iter().all(|key| current.contains(key)))
            };
            println!("{key} was restored after {:.1?}", wait_until(TIMEOUT, is_restored).await?);
            app.wait_for_recovery("the loss of one key").await?;
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_corrupt_snapshot_is_replaced() -> Result<()> {
    let app = App::start().await?;
    for name in ["snapshot", "compact"] {
        app.stack.redis.run_command::<()>(&format!("SETRANGE {LEADER_KEYS}:users:{name} 50 damage")).await?;
        let new_origin = app.stack.start_origin(&build_users_config()).await?;
        assert_eq!(
            new_origin.public.flood(4, list_existing_user_paths()).await?.count_by_status(200),
            ROWS - 1
        );
        assert_all_served(&start_warm_edge(&new_origin, ABSENT_USER).await?).await?;
    }
    Ok(())
}

#[tokio::test]
async fn rows_are_served_while_redis_is_down_or_paused() -> Result<()> {
    let mut app = App::start().await?;
    let (edge, pool) = (app.edge.api.clone(), app.stack.mysql.pool.clone());
    run_under_load(&edge, &pool, async {
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            app.stack.redis.nodes.iter_mut().for_each(|node| node.process.send_signal(signal));
            wait_until_degraded(&app.origin).await?;
            assert_eq!(edge.flood(8, list_existing_user_paths()).await?.count_by_status(200), ROWS - 1);
            if signal == Signal::SIGSTOP {
                app.stack.redis.nodes.iter_mut().for_each(|node| node.process.send_signal(Signal::SIGCONT));
            } else {
                app.stack.redis.restart().await?;
            }
            app.wait_for_recovery(&format!("{signal} to Redis")).await?;
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn without_redis_mysql_sees_no_more_than_the_cap_and_the_excess_gets_503() -> Result<()> {
    let mut app = App::start_on_stack(
        start_servers_with_users().await?,
        &format!("max_table_reads = 4\n{}", build_users_config()),
    )
    .await?;
    app.stack.redis.nodes.iter_mut().for_each(|node| node.process.kill());
    // This lock blocks each SELECT inside MySQL, where the process list shows it.
    let mut locking_session = app.stack.mysql.open_session().await?;
    execute(&mut locking_session, "LOCK TABLES users WRITE").await?;
    let mut max_concurrency = 0;
    let monitor = async {
        loop {
            let running = "SELECT COUNT(*) FROM information_schema.processlist \
                WHERE INFO LIKE 'SELECT /*+ INDEX(t) */ @@global.read_only%'";
            max_concurrency = max_concurrency.max(app.stack.mysql.query_text(running).await?.parse()?);
        }
    };
    let flood: Flood = tokio::select! {
        flood = app.origin.public.flood(100, list_existing_user_paths().chain(list_existing_user_paths()).chain(list_existing_user_paths())) => flood?,
        failure = monitor => return failure,
    };
    assert!((1..=4).contains(&max_concurrency), "{max_concurrency} concurrent reads");
    assert_eq!(flood.count_by_responder("origin shed"), 3 * (ROWS - 1), "{:?}", flood.replies);
    assert!(
        flood.get_latency_percentile(100) < Duration::from_secs(5),
        "a read hung for as long as the lock"
    );
    drop(locking_session);
    wait_until(TIMEOUT, async || app.get("/users/1").await.is_ok_and(|reply| reply.status == 200))
        .await
        .map(drop)
}

#[tokio::test]
async fn a_redis_at_its_memory_limit_hides_no_row() -> Result<()> {
    for policy in ["allkeys-lru", "noeviction"] {
        let app = App::start_on_single_redis().await?;
        let (redis, node) = (&app.stack.redis, &app.stack.redis.nodes[0]);
        let limit = node.get_info_field("used_memory").await.unwrap().parse::<u64>()? + 300_000;
        redis.run_command::<()>(&format!("CONFIG SET maxmemory-policy {policy} maxmemory {limit}")).await?;
        run_under_load(&app.edge.api, &app.stack.mysql.pool, async {
            for index in 0..150 {
                redis.run_command::<()>(&format!("SETRANGE junk{index} 200000 x")).await.ok();
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            let info_field = if policy == "noeviction" { "errorstat_OOM" } else { "evicted_keys" };
            assert!(
                node.get_info_field(info_field).await.is_some_and(|count| count != "0"),
                "Redis never reached its limit"
            );
            redis.run_command::<()>("CONFIG SET maxmemory 0").await?;
            app.wait_for_recovery(policy).await
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_failover_to_a_replica_that_lags_serves_nothing_stale() -> Result<()> {
    for topology in [Topology::Sentinel, Topology::Cluster] {
        let (mysql, redis) = tokio::try_join!(
            Mysql::start(&[]),
            Redis::start(topology, xtask::redis::get_module_path(), true, "")
        )?;
        let mut app = App::start_on_stack(
            add_users(Stack::new(get_binary_path(), mysql, redis)).await?,
            &build_users_config(),
        )
        .await?;
        let batch = format_user_batch(1..=100);
        // In a cluster, one failover affects the replicator's shard and one affects another.
        for (round, key) in [format!("{LEADER_KEYS}:state"), "a".into()].iter().enumerate() {
            app.warm_cache(&batch).await?;
            let primaries = app.stack.redis.get_primaries().await;
            let ports: Vec<_> = primaries.iter().map(|primary| primary.port).collect();
            for primary in primaries {
                assert!(
                    primary.run_command::<Vec<String>>(&format!("KEYS {ROW_KEYS}:*")).await?.len() > 10,
                    "rows are spread over the shards"
                );
                primary.run_command::<()>("WAIT 1 1000").await?;
            }
            // A replica that can't authenticate again misses the subsequent invalidations.
            for replica in app.stack.redis.nodes.iter().filter(|node| !ports.contains(&node.port)) {
                replica.run_command::<()>("CONFIG SET masteruser nobody masterauth wrong").await?;
                replica.run_command::<()>("CLIENT KILL TYPE master").await?;
            }
            let name = format!("round {round}");
            app.run_sql(&format!("UPDATE users SET name = '{name}'")).await?;
            app.wait_for_replication().await?;

            let (edge, pool) = (app.edge.api.clone(), app.stack.mysql.pool.clone());
            run_under_load(&edge, &pool, async {
                app.stack.redis.fail_over(key).await?;
                assert_eq!(app.get(&batch).await?.body.matches(&name).count(), 100);
                app.wait_for_recovery(&format!("a {topology:?} failover")).await
            })
            .await?;
            assert_eq!(app.warm_cache(&batch).await?.body.matches(&name).count(), 100);
            for node in &app.stack.redis.nodes {
                node.run_command::<()>("CONFIG SET masteruser  masterauth ").await?;
            }
            app.stack.redis.wait_for_replicas().await?;
        }
    }
    Ok(())
}
