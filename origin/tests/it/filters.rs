//! Filter growth, key deletion, and the filter's cost at the edge.

use std::time::{Duration, Instant};

use xtask::generated::{GeneratedOrigin, KeySet};

use crate::app::*;

#[tokio::test]
async fn a_bloom_filter_follows_a_table_that_grows_tenfold_and_then_halves() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(50_000).await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let edge = start_warm_edge(&origin, "/users/999999999").await?;
    let mut absent = 1_000_000_000..;
    let mut assert_protected = async |max_id: u64| {
        let rate = origin.measure_false_positive_rate("users", absent.by_ref().take(50_000)).await?;
        assert!(rate <= 0.0002, "{rate} at {max_id} rows");
        let sample = origin.public.flood(4, format_user_paths((2..=max_id).rev().step_by(5_000))).await?;
        assert_eq!(sample.count_by_status(200), sample.latencies.len() as u64);
        anyhow::Ok(())
    };
    let changes = async {
        for rows in (50_000..500_000).step_by(25_000) {
            stack.mysql.insert_rows("users (id, name)", &format!("n + {rows}, ''"), 25_000).await?;
            assert_protected(rows + 25_000).await?;
        }
        let build_count = origin.get_resource_status("users").await["builds_finished"].as_u64().unwrap();
        assert!((2..10).contains(&build_count), "{build_count} builds");

        stack.mysql.run_sql("DELETE FROM users WHERE id % 2 = 1").await?;
        assert_protected(500_000).await?;
        wait_until(TIMEOUT, async || {
            origin
                .measure_false_positive_rate("users", (1..500_000).step_by(50))
                .await
                .is_ok_and(|rate| rate <= 0.0002)
        })
        .await?;
        // Only a filter rebuilt after the delete rejects this id.
        edge.warm_up("/users/1").await?;
        let sample = edge.api.flood(4, format_user_paths((500..=500_000).step_by(500))).await?;
        assert_eq!(sample.count_by_status(200), 1_000, "{:?}", sample.replies);
        Ok(())
    };
    let assert_filter_available = async {
        loop {
            assert_eq!(
                origin.get_resource_status("users").await["why_no_filter"],
                json!(null),
                "the old generation must serve until it is replaced"
            );
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let read_through_edge = async {
        loop {
            let flood = edge.api.flood(4, format_user_paths((500..=50_000).step_by(500))).await?;
            assert_eq!(flood.count_by_status(200), 100, "{:?}", flood.replies);
        }
    };
    tokio::select! {
        result = changes => result,
        failure = read_through_edge => failure,
        failure = assert_filter_available => failure,
    }
}

#[tokio::test]
async fn a_scan_pauses_between_pages_when_mysql_is_slow() -> Result<()> {
    const SLOW_PAGE: Duration = Duration::from_secs(2);
    let stack = start_servers().await?;
    stack.mysql.create_users(15_000).await?;
    let proxy = Proxy::start(stack.mysql.port).await?;
    let mut first = proxy.block(Traffic::Requests, FIRST_PAGE);
    let mut second = proxy.block(Traffic::Requests, LATER_PAGE);
    let _origin = start_origin_through(&proxy, &stack, &build_users_config()).await?;

    first.wait_for_match().await?;
    tokio::time::sleep(SLOW_PAGE).await;
    let released_at = Instant::now();
    drop(first);
    second.wait_for_match().await?;
    assert!(released_at.elapsed() >= SLOW_PAGE / 2, "the next page came after {:?}", released_at.elapsed());
    Ok(())
}

#[tokio::test]
async fn redisbloom_stores_every_key_when_the_module_is_loaded() -> Result<()> {
    let app = App::start().await?;
    let id = app.run_sql("INSERT INTO users (name) VALUES ('new')").await?;
    app.wait_for_replication().await?;
    let (redis, key) = (&app.stack.redis, format!("{LEADER_KEYS}:users:filter"));
    let store = app.origin.get_resource_status("users").await["filter"]["store"].clone();
    if xtask::redis::get_module_path().is_some() {
        assert_eq!(store, "redis_bloom");
        assert_eq!(
            redis.run_command::<Vec<bool>>(&format!("BF.MEXISTS {key} 1 {id} 150")).await?,
            [true, true, false]
        );
    } else {
        assert_eq!((store, redis.list_keys(&key).await?), (json!("journal"), vec![]));
    }
    Ok(())
}

#[tokio::test]
async fn an_exact_set_of_a_million_ids_is_small_and_removes_deleted_keys_immediately() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(1_000_000).await?;
    stack.mysql.run_sql("DELETE FROM users WHERE CRC32(id) % 20 = 0 OR id = 150").await?;
    let app = App::start_on_stack(stack, &build_users_config_with_filter("exact")).await?;
    let before = count_lookup_selects(&app.origin).await?;
    assert_eq!(app.origin.measure_false_positive_rate("users", 1_000_001..1_100_000).await?, 0.0);
    assert_eq!(count_lookup_selects(&app.origin).await?, before);

    app.run_sql("DELETE FROM users WHERE id = 1000000").await?;
    app.edge.warm_up("/users/1000001").await?;
    assert_eq!(app.get("/users/1000000").await?.get_responder(), "edge filter");

    // A burst of writes must not leave the journal large.
    app.stack.mysql.insert_rows("users (name)", "''", 40_000).await?;
    app.wait_for_replication().await?;
    let get_redis_bytes = async || app.stack.redis.get_memory_usage(LEADER_KEYS).await.unwrap();
    wait_until(TIMEOUT, async || get_redis_bytes().await < 400_000).await?;
    let snapshot =
        app.origin.get_resource_status("users").await["filter"]["snapshot_bytes"].as_u64().unwrap();
    println!("snapshot {snapshot} bytes, {} bytes in Redis", get_redis_bytes().await);
    assert!(snapshot <= 170_000);
    Ok(())
}

/// Looks up `ids` in the authoritative cuckoo filter: RedisBloom's, or the snapshot plus its journal.
async fn check_stored_filter(app: &App, ids: &[u64]) -> Result<Vec<bool>> {
    if xtask::redis::get_module_path().is_some() {
        let check = redis::cmd("CF.MEXISTS").arg(format!("{LEADER_KEYS}:users:filter")).arg(ids).take();
        return app.stack.redis.nodes[0].query(&check).await;
    }
    assert_output(&app.origin.installation, "publish --out file", 0, &[]).await?;
    let bytes = std::fs::read(app.origin.installation.directory.path().join("file"))?;
    let snapshot = nullgate_shared::snapshot::Snapshot::decode(bytes)?;
    Ok(ids.iter().map(|id| snapshot.filter.contains(&nullgate_shared::key::Key::integer(*id))).collect())
}

#[tokio::test]
async fn no_delete_ever_removes_an_existing_key_from_a_cuckoo_filter() -> Result<()> {
    let stack = Stack::start(get_binary_path(), Topology::Single, &[]).await?;
    stack.mysql.create_users(60_000).await?;
    stack.mysql.run_sql("DELETE FROM users WHERE id = 150").await?;
    let mut app = App::start_on_stack(stack, &build_users_config_with_filter("cuckoo")).await?;
    let assert_existing_keys_remain = async |app: &App, after: &str| {
        app.wait_for_replication().await?;
        app.origin.wait_until_protected().await?;
        let existing_ids: Vec<u64> =
            sqlx::query_scalar("SELECT id FROM users").fetch_all(&app.stack.mysql.pool).await?;
        let memberships = check_stored_filter(app, &existing_ids).await?;
        assert!(memberships.iter().all(|is_member| *is_member), "Redis lost a key after {after}");
        for batch in existing_ids.chunks(100) {
            let reply = app.origin.public.get(format_user_batch(batch.iter().copied())).await?;
            assert_eq!(
                reply.body.matches("\"id\"").count(),
                batch.len(),
                "the replica lost a key after {after}"
            );
        }
        anyhow::Ok(())
    };

    // If 10,000 deletes were wrongly applied, dozens would remove the fingerprint of an existing key.
    app.stack.redis.run_command::<()>("SAVE").await?;
    app.run_sql("DELETE FROM users WHERE id BETWEEN 1001 AND 11000").await?;
    app.wait_for_replication().await?;
    // A large batch of deletes is applied shortly after the checkpoint.
    let are_removed =
        async || app.origin.measure_false_positive_rate("users", 1_001..=11_000).await.unwrap() < 0.015;
    wait_until(TIMEOUT, are_removed).await?;
    app.stack.redis.restart().await?;
    assert_existing_keys_remain(&app, "a replayed delete").await?;

    let mut midpoint_block = app.proxy.block(Traffic::Requests, "LIMIT 10000");
    let old_generation = app.get_generation().await;
    app.stack.redis.run_command::<()>(&format!("SADD {LEADER_KEYS}:requests rebuild:users")).await?;
    // A connection that has prepared the scan's statement doesn't send its text again.
    app.proxy.close_connections();
    midpoint_block.wait_for_match().await?;
    app.run_sql("DELETE FROM users WHERE id > 50000").await?;
    app.wait_for_replication().await?;
    drop(midpoint_block);
    app.wait_for_rebuild(&old_generation).await?;
    assert_existing_keys_remain(&app, "a delete during a build").await?;

    let candidates: Vec<u64> = (100_000..120_000).collect();
    let memberships = check_stored_filter(&app, &candidates).await?;
    let false_positives: Vec<_> =
        candidates.iter().zip(memberships).filter(|(_, is_member)| *is_member).map(|(id, _)| id).collect();
    assert!(false_positives.len() > 10);
    for id in false_positives {
        assert_eq!(app.origin.internal.send("DELETE", &format!("/users/{id}"), "").await?.status, 404);
        app.run_sql(&format!("INSERT INTO users VALUES ({id}, '', NULL); DELETE FROM users WHERE id = {id}"))
            .await?;
    }
    assert_existing_keys_remain(&app, "deletes of false positives").await?;
    assert_eq!(app.origin.installation.run_command("publish").await?.0, 0);
    start_warm_edge(&app.origin, ABSENT_USER).await.map(drop)
}

#[tokio::test]
async fn a_filter_that_does_not_fit_the_edge_is_sent_as_a_small_bloom_filter() -> Result<()> {
    let stack = start_servers().await?;
    // The ids are so sparse that each needs its own bitmap container.
    stack.mysql.run_sql(xtask::mysql::USERS_TABLE).await?;
    stack.mysql.insert_rows("users (id, name)", "n << 32, ''", 250_000).await?;
    let origin = stack
        .start_origin(
            &(format_resource("users", "users", "id", &["name"], "filter = \"exact\"")
                + HIGH_RATE_LIMIT_CONFIG),
        )
        .await?;
    let edge = start_warm_edge(&origin, "/users/5").await?;
    assert_eq!(
        edge.api
            .flood(4, format_user_paths((1..=250_000).step_by(2_500).map(|n| n << 32)))
            .await?
            .count_by_status(200),
        100
    );
    assert_output(&origin.installation, "status", 0, &["exact", "fits in 450.0 kB"]).await.map(drop)
}

#[tokio::test]
async fn a_steady_edge_downloads_only_journal_entries() -> Result<()> {
    let app = App::start().await?;
    let get_sync_bytes = async || app.origin.sum_metric(&["edge_sync_bytes_total"]).await;
    let (before, calls_before) =
        (get_sync_bytes().await?, app.origin.sum_metric(&["edge_calls_total", "catch_up"]).await?);
    for round in 0..10 {
        app.stack.mysql.insert_rows("users (name)", "''", 100).await?;
        if round % 3 == 0 {
            assert_eq!(app.origin.installation.run_command("publish").await?.0, 0);
        }
        assert_eq!(app.get(ABSENT_USER).await?.get_responder(), "edge filter");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let call_count = app.origin.sum_metric(&["edge_calls_total", "catch_up"]).await? - calls_before;
    let bytes = get_sync_bytes().await? - before;
    assert!(
        bytes < 1_000.0 * 3.0 + call_count * 150.0,
        "{bytes} bytes for 1,000 keys and {call_count} calls"
    );
    assert_eq!(app.origin.sum_metric(&["edge_calls_total", "snapshot"]).await?, 1.0);
    Ok(())
}

#[tokio::test]
async fn an_isolate_fits_the_largest_filter_in_memory_through_three_swaps() -> Result<()> {
    let usage = GeneratedOrigin::measure_edge_memory(KeySet::PartialUuids, 30_000_000).await?;
    println!("{usage:?}");
    assert!((36_000_000..56_000_000).contains(&usage.module_bytes), "one filter takes 36 MB: {usage:?}");
    assert!(usage.peak_overhead_bytes < 100_000_000 && usage.rejected_fraction > 0.99, "{usage:?}");
    Ok(())
}
