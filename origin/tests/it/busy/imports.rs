//! Transactions with more keys than the replicator buffers, and the work that follows them.

use xtask::mysql::build_import_statement;

use super::*;

async fn assert_all_exist(origin: &Origin, ids: impl Iterator<Item = u64>) -> Result<()> {
    let ids: Vec<_> = ids.collect();
    let flood = origin.public.flood(4, format_user_paths(ids.clone())).await?;
    assert_eq!(flood.count_by_status(200), ids.len() as u64, "{:?}", flood.replies);
    Ok(())
}

/// Returns the largest argument count of any script since `LOG_EACH_COMMAND` ran.
async fn get_max_script_argument_count(redis: &Redis) -> Result<u64> {
    let scripts = redis.nodes[0].get_logged_scripts().await?;
    Ok(scripts.iter().map(|script| script.omitted_argument_count).max().expect("scripts have run"))
}

const LOG_EACH_COMMAND: &str = "CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 1000000";

#[tokio::test]
async fn a_large_transaction_streams_in_while_the_filter_serves() -> Result<()> {
    for filter in FILTER_KINDS {
        let stack = start_single_redis_with_users().await?;
        let origin = stack.start_origin(&build_users_config_with_filter(filter)).await?;
        let (first_generation, row) =
            (get_generation(&origin, "users").await, warm_cache(&origin, "/users/199").await?.body);
        stack.redis.run_command::<()>(LOG_EACH_COMMAND).await?;
        // The delete and the reinsert of a key are in different chunks of the transaction.
        let (delete, reinsert) =
            ("DELETE FROM users WHERE id < 100", "INSERT INTO users VALUES (1, 'back', NULL)");
        let purge = "DELETE FROM users WHERE id BETWEEN 1000 AND 20999";
        stack
            .mysql
            .run_sql(&format!(
                "BEGIN; {delete}; {}; {reinsert}; {purge}; COMMIT",
                build_import_statement(1_000, 150)
            ))
            .await?;

        assert_all_exist(&origin, (21_000..151_000).step_by(499).chain([1, 150_999])).await?;
        wait_for_replication(&origin, ABSENT_USER).await?;
        assert_all_exist(&origin, (21_000..151_000).step_by(101).chain([1])).await?;
        let cached = origin.public.get("/users/199").await?;
        assert_eq!((cached.get_responder().as_str(), cached.body), ("origin cache", row));
        if filter == "exact" {
            assert_eq!(get_generation(&origin, "users").await, first_generation);
            let list_deleted_ids = || (2..100).chain(1_000..21_000);
            wait_until(TIMEOUT, async || {
                origin.measure_false_positive_rate("users", list_deleted_ids()).await.unwrap() == 0.0
            })
            .await?;
        }
        // A filter that exceeds its capacity is replaced, but never invalidated.
        let log = origin.process.read_log();
        let reasons: Vec<_> = log.lines().filter(|line| line.contains("building a new")).skip(1).collect();
        assert!(reasons.iter().all(|line| line.contains("the table has grown")), "{reasons:?}");
        assert!(get_max_script_argument_count(&stack.redis).await? < 15_000);
    }
    Ok(())
}

#[tokio::test]
async fn a_large_transaction_that_is_interrupted_is_read_again_and_loses_no_key() -> Result<()> {
    for filter in &FILTER_KINDS[1..] {
        let stack = start_servers().await?;
        stack.mysql.create_users(60_000).await?;
        let (origin, proxy) =
            start_origin_behind_proxy(&stack, &build_users_config_with_filter(filter)).await?;
        let get_key_count =
            async || origin.get_resource_status("users").await["filter"]["keys"].as_u64().unwrap();
        let mut last_row_block = proxy.block(Traffic::Binlog, "the last row");
        let (purge, last_insert) =
            ("DELETE FROM users WHERE id <= 20000", "INSERT INTO users VALUES (1, 'the last row', NULL)");
        stack
            .mysql
            .run_sql(&format!(
                "BEGIN; {purge}; {}; {last_insert}; COMMIT",
                build_import_statement(100_000, 30)
            ))
            .await?;
        last_row_block.wait_for_match().await?;
        wait_until(TIMEOUT, async || get_key_count().await > 70_000).await?;
        proxy.close_connections();
        drop(last_row_block);

        wait_for_replication(&origin, "/users/999999").await?;
        let existing_ids: Vec<_> = [1].into_iter().chain(20_001..=60_000).chain(100_000..130_000).collect();
        for ids in existing_ids.chunks(10_000) {
            let reply = post_exists(&origin.internal, "users", json!(ids)).await?;
            assert_eq!(reply.body.matches("true").count(), ids.len(), "{filter}");
        }
        assert_eq!(get_build_count(&origin, "users").await, 1, "{filter}: {}", origin.process.read_log());
    }
    Ok(())
}

#[tokio::test]
async fn a_connection_that_ends_within_an_event_costs_no_rebuild() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql("CREATE TABLE notes (body LONGTEXT)").await?;
    let (origin, proxy) = start_origin_behind_proxy(&stack, &build_users_config()).await?;
    let mut midpoint_block = proxy.block(Traffic::Binlog, "halfway");
    stack
        .mysql
        .run_sql("INSERT INTO notes VALUES (CONCAT(REPEAT('x', 1000000), REPEAT(REVERSE('yawflah'), 2)))")
        .await?;
    midpoint_block.wait_for_match().await?;
    proxy.close_connections();
    drop(midpoint_block);
    wait_for_replication(&origin, ABSENT_USER).await?;
    assert_eq!(get_build_count(&origin, "users").await, 1, "{}", origin.process.read_log());
    Ok(())
}

async fn start_origin_behind_redis_proxy(stack: &Stack, config: &str) -> Result<(Origin, Proxy)> {
    let proxy = Proxy::start(stack.redis.nodes[0].port).await?;
    let url = xtask::redis::format_url(proxy.port);
    let origin = Origin::start(stack.install(config)?.with_variable("NULLGATE_REDIS_URL", &url)).await?;
    origin.wait_until_protected().await?;
    Ok((origin, proxy))
}

#[tokio::test]
async fn changes_buffered_during_a_build_are_applied_by_small_scripts() -> Result<()> {
    let stack = start_single_redis_with_users().await?;
    let (origin, proxy) = start_origin_behind_proxy(&stack, &build_users_config()).await?;
    let old_generation = get_generation(&origin, "users").await;
    // The scan ends after the import, which the replicator reads only after the upload.
    let binlog_block = proxy.block(Traffic::Binlog, "the first row");
    stack.mysql.run_sql("UPDATE users SET name = 'the first row' WHERE id = 1").await?;
    stack.mysql.insert_rows("users (id, name)", "n + 1000, ''", 40_000).await?;
    stack.redis.run_command::<()>(LOG_EACH_COMMAND).await?;
    stack.redis.run_command::<()>(&format!("SADD {LEADER_KEYS}:requests rebuild:users")).await?;
    wait_until(TIMEOUT, async || {
        !stack.redis.list_keys(&format!("{LEADER_KEYS}:staging:*")).await.unwrap().is_empty()
    })
    .await?;
    drop(binlog_block);

    wait_until(TIMEOUT, async || get_generation(&origin, "users").await != old_generation).await?;
    wait_for_replication(&origin, ABSENT_USER).await?;
    assert_all_exist(&origin, (1_001..=41_000).step_by(97)).await?;
    assert!(get_max_script_argument_count(&stack.redis).await? < 15_000);
    Ok(())
}

#[tokio::test]
async fn read_barriers_complete_during_a_snapshot_that_contains_all_earlier_commits() -> Result<()> {
    let stack = start_single_redis_with_users().await?;
    let (origin, proxy) = start_origin_behind_redis_proxy(&stack, &build_users_config()).await?;
    stack.mysql.run_sql("INSERT INTO users VALUES (300, 'before', NULL)").await?;
    let mut upload = proxy.block(Traffic::Requests, "SETRANGE");
    let concurrent_write = async {
        upload.wait_for_match().await?;
        stack.mysql.run_sql("INSERT INTO users VALUES (301, 'during', NULL)").await?;
        assert_eq!(origin.public.get(ABSENT_USER).await?.get_responder(), "origin filter");
        assert_eq!(origin.get_resource_status("users").await["filter"]["keys"], ROWS + 1);
        drop(upload);
        anyhow::Ok(())
    };
    tokio::try_join!(
        assert_output(&origin.installation, "publish users --out file", 0, &[]),
        concurrent_write
    )?;

    let file = std::fs::read(origin.installation.directory.path().join("file"))?;
    assert!(
        nullgate_shared::snapshot::Snapshot::decode(file)?
            .may_contain(&nullgate_shared::key::Key::integer(300))
    );
    assert_all_exist(&stack.start_origin(&build_users_config()).await?, 300..=301).await
}

#[tokio::test]
async fn a_key_that_minimal_images_set_to_its_own_value_is_added_once() -> Result<()> {
    let stack = start_servers().await?;
    stack
        .mysql
        .run_sql("CREATE TABLE t (id INT PRIMARY KEY, k INT UNIQUE, n INT); INSERT INTO t VALUES (1, 7, 0)")
        .await?;
    let filter = "filter = 'cuckoo'".to_owned();
    let origin = stack
        .start_origin(&(format_resource("t", "t", "k", &["n"], &filter) + HIGH_RATE_LIMIT_CONFIG))
        .await?;
    for _ in 0..20 {
        stack.mysql.run_sql("SET binlog_row_image = MINIMAL; UPDATE t SET k = 7, n = n + 1").await?;
        wait_for_replication(&origin, "/t/1").await?;
    }
    assert_eq!(origin.get_resource_status("t").await["filter"]["keys"], 2);
    for change in [
        "DELETE FROM t",
        "INSERT INTO t VALUES (1, 8, 0)",
        "SET binlog_row_image = MINIMAL; UPDATE t SET k = 7",
    ] {
        stack.mysql.run_sql(change).await?;
        wait_for_replication(&origin, "/t/1").await?;
    }
    assert_eq!(origin.public.get("/t/7").await?.status, 200);
    Ok(())
}
