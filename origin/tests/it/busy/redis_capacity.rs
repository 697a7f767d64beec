//! Redis lacks the capacity for a filter: it is at `maxmemory`, or the filter exceeds the string limit.

use super::*;

async fn set_memory_limit(redis: &Redis, policy: &str, headroom_bytes: i64) -> Result<()> {
    let used_bytes: i64 = redis.nodes[0].get_info_field("used_memory").await.unwrap().parse()?;
    redis
        .run_command(&format!(
            "CONFIG SET maxmemory-policy {policy} maxmemory {}",
            used_bytes + headroom_bytes
        ))
        .await
}

#[tokio::test]
async fn cached_rows_are_evicted_for_a_filter_and_for_a_new_leader() -> Result<()> {
    let stack = Stack::start(get_binary_path(), Topology::Single, &[]).await?;
    stack.mysql.create_users(40_000).await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    let list_batches = || (0..400).map(|number| format_user_batch(number * 100 + 1..=number * 100 + 100));
    origin.public.flood(4, list_batches()).await?;
    stack.redis.run_command::<()>("SET another_program its_value").await?;
    origin.process.stop().await?;
    set_memory_limit(&stack.redis, "noeviction", -1_000_000).await?;

    origin.restart().await?;
    let old_generation = get_generation(&origin, "users").await;
    // Readers refill the cache during the eviction.
    tokio::select! {
        _ = origin.public.flood(2, (0..1_000).flat_map(|_| list_batches())) => panic!("the flood ended before the assertions"),
        rebuilt = assert_output(&origin.installation, "rebuild", 0, &["holds 40000 keys"]) => rebuilt?,
    };
    wait_for_replication(&origin, "/users/50000").await?;
    assert_ne!(get_generation(&origin, "users").await, old_generation);
    assert!(origin.process.read_log().contains("cached rows are evicted"));
    assert_eq!(stack.redis.run_command::<String>("GET another_program").await?, "its_value");
    Ok(())
}

#[tokio::test]
async fn a_build_that_runs_out_of_memory_reports_it_and_the_retry_includes_new_keys() -> Result<()> {
    let stack = start_single_redis_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    stack.redis.run_command::<()>("CONFIG SET maxmemory-policy noeviction maxmemory 1").await?;
    stack.mysql.run_sql("TRUNCATE users").await?;
    wait_until(TIMEOUT, async || !origin.get_resource_status("users").await["build"]["failure"].is_null())
        .await?;
    assert_output(&origin.installation, "status", 1, &["bytes in Redis", "raise its `maxmemory`"]).await?;
    stack.mysql.insert_rows("users (name)", "''", 100).await?;
    stack.redis.run_command::<()>("CONFIG SET maxmemory 0").await?;
    wait_for_replication(&origin, ABSENT_USER).await?;
    assert_eq!(origin.public.flood(4, format_user_paths(1..=100)).await?.count_by_status(200), 100);
    Ok(())
}

#[tokio::test]
async fn a_filter_that_does_not_fit_once_or_twice_is_one_fault_and_evicts_nothing() -> Result<()> {
    let stack = start_single_redis_with_users().await?;
    stack.mysql.run_sql("CREATE TABLE large (id INT PRIMARY KEY)").await?;
    stack.mysql.insert_rows("large", "n", 30_000).await?;
    let (mut origin, proxy) = start_origin_behind_proxy(&stack, &build_users_config()).await?;
    origin.public.flood(4, list_existing_user_paths()).await?;
    let assert_isolated = async |origin: &Origin, cause: &str| {
        wait_until(TIMEOUT, async || origin.get_status().await.to_string().contains("bytes in Redis"))
            .await?;
        let scans = proxy.block(Traffic::Requests, "`large` AS t");
        let output =
            assert_output(&origin.installation, "status", 1, &[cause, "raise its `maxmemory`"]).await?;
        assert_eq!(origin.get_status().await["faults"].as_array().map(Vec::len), Some(1), "{output}");
        assert_eq!(origin.sum_metric(&["nullgate_healthy"]).await?, 0.0);
        assert_eq!(stack.redis.list_keys(&format!("{ROW_KEYS}:users:*")).await?.len() as u64, ROWS - 1);
        assert_eq!(stack.redis.nodes[0].get_info_field("evicted_keys").await.as_deref(), Some("0"));
        stack.redis.run_command::<()>("CONFIG SET maxmemory 0").await?;
        origin.wait_until_protected().await?;
        drop(scans);
        anyhow::Ok(())
    };

    // The filter takes 1.5 MB. While `scans` blocks the table's reads, only a retry of the upload can succeed.
    set_memory_limit(&stack.redis, "volatile-lru", 1_200_000).await?;
    origin
        .reload(|config| config + &format_resource("large", "large", "id", &["id"], "error_rate = 1e-9"))
        .await?;
    assert_isolated(&origin, "`large` has no filter").await?;

    set_memory_limit(&stack.redis, "noeviction", 1_000_000).await?;
    stack.redis.run_command::<()>(&format!("SADD {LEADER_KEYS}:requests rebuild:large")).await?;
    assert_isolated(&origin, "`large` can't be rebuilt").await?;
    assert_eq!(get_build_count(&origin, "large").await, 2);
    Ok(())
}

#[tokio::test]
async fn a_failed_snapshot_upload_is_not_recorded_and_fails_the_command() -> Result<()> {
    let stack = start_single_redis_with_users().await?;
    let origin = stack.start_origin(&build_users_config_with_filter("exact")).await?;
    let get_age = async || origin.sum_metric(&["snapshot_age_seconds"]).await.unwrap();
    wait_until(TIMEOUT, async || get_age().await >= 2.0).await?;
    stack.redis.run_command::<()>("CONFIG SET maxmemory-policy noeviction maxmemory 1").await?;
    stack.mysql.run_sql("INSERT INTO users (name) VALUES ('new')").await?;
    let age = get_age().await;
    assert_output(&origin.installation, "publish", 2, &["can't publish `users`", "raise its `maxmemory`"])
        .await?;
    wait_until_degraded(&origin).await?;
    assert!(get_age().await >= age);
    wait_for_replication(&origin, ABSENT_USER).await?;

    stack.redis.run_command::<()>("CONFIG SET maxmemory 0").await?;
    assert_output(&origin.installation, "publish", 0, &[]).await?;
    origin.wait_until_protected().await.map(drop)
}

#[tokio::test]
async fn a_snapshot_above_the_string_size_limit_is_stored_in_parts() -> Result<()> {
    // With RedisBloom, the module would store the filter instead of a snapshot.
    let (mysql, redis) =
        tokio::try_join!(Mysql::start(&[]), Redis::start(Topology::Single, None, false, ""))?;
    let stack = Stack::new(get_binary_path(), mysql, redis);
    stack.mysql.create_users(200_000).await?;
    // The default is 512 MB.
    stack.redis.run_command::<()>("CONFIG SET proto-max-bulk-len 1mb").await?;
    let origin =
        stack.start_origin(&format!("{HIGH_RATE_LIMIT_CONFIG}{USERS_CONFIG}error_rate = 1e-9")).await?;
    let count_parts =
        async || stack.redis.list_keys(&format!("{LEADER_KEYS}:users:snapshot*")).await.unwrap().len();
    assert_eq!(count_parts().await, 4);
    assert_output(&origin.installation, "publish", 0, &[]).await?;
    let edge = start_warm_edge(&origin, "/users/200001").await?;
    assert_eq!(
        edge.api.flood(4, format_user_paths((1..=200_000).step_by(1_999))).await?.count_by_status(200),
        101
    );

    stack.mysql.run_sql("TRUNCATE users").await?;
    wait_for_replication(&origin, "/users/1").await?;
    assert_eq!(count_parts().await, 1);
    Ok(())
}
