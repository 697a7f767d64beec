//! Races between reads, writes and the replicator, each with its order forced.

use std::time::{Duration, Instant};

use crate::app::*;

/// Asserts that an origin that starts from a newly published snapshot finds all `ids`.
async fn assert_published_filter_has(app: &App, ids: impl IntoIterator<Item = u64>) -> Result<()> {
    app.wait_for_replication().await?;
    assert_eq!(app.origin.installation.run_command("publish").await?.0, 0);
    let new_origin = app.stack.start_origin(&build_users_config()).await?;
    let flood = new_origin.public.flood(8, format_user_paths(ids)).await?;
    assert_eq!(flood.count_by_status(200), flood.latencies.len() as u64, "{:?}", flood.replies);
    Ok(())
}

async fn insert_user(app: &App) -> Result<u64> {
    app.run_sql("INSERT INTO users (name) VALUES ('new')").await
}

#[tokio::test]
async fn a_restore_that_reinstates_the_leaders_own_lock_is_detected() -> Result<()> {
    let app = App::start_on_single_redis().await?;
    app.run_sql("DELETE FROM users WHERE id = 1").await?;
    app.warm_cache("/users/1").await?;
    app.stack.redis.run_command::<()>("SAVE").await?;
    let lost = insert_user(&app).await?;
    app.run_sql("INSERT INTO users VALUES (1, 'back', NULL)").await?;
    app.wait_for_replication().await?;
    // Reloads without a restart: no connection breaks, and the server keeps its run_id.
    app.stack.redis.run_command::<()>("DEBUG RELOAD NOSAVE").await?;
    assert_eq!(app.get("/users/1").await?.status, 200, "the restored sentinel must not be served");
    let later = insert_user(&app).await?;
    assert_published_filter_has(&app, [lost, later]).await
}

#[tokio::test]
async fn rows_and_sentinels_that_a_restore_reinstates_are_not_served() -> Result<()> {
    let mut app = App::start_on_single_redis().await?;
    app.run_sql("DELETE FROM users WHERE id = 2").await?;
    app.warm_cache("/users?keys=1,2").await?;
    app.stack.redis.run_command::<()>("SAVE").await?;
    app.run_sql("UPDATE users SET name = 'new' WHERE id = 1; INSERT INTO users VALUES (2, 'back', NULL)")
        .await?;
    app.wait_for_replication().await?;

    let binlog_block = app.proxy.block(Traffic::Binlog, "");
    app.stack.redis.restart().await?;
    assert!(
        app.stack.redis.run_command::<String>(&format!("GET {ROW_KEYS}:users:1")).await?.contains("user 1")
    );
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(2) {
        assert_eq!(
            (app.get("/users/1").await?.json()["name"].as_str(), app.get("/users/2").await?.status),
            (Some("new"), 200)
        );
    }
    drop(binlog_block);
    app.wait_for_recovery("a restore from an older RDB").await?;
    assert_eq!(app.warm_cache("/users/1").await?.json()["name"], "new");
    Ok(())
}

#[tokio::test]
async fn a_filter_replica_does_not_follow_a_journal_whose_positions_were_reused_or_trimmed() -> Result<()> {
    let app = App::start_on_single_redis().await?;
    app.stack.redis.run_command::<()>("SAVE").await?;
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.push(insert_user(&app).await?);
        app.edge.warm_up(ABSENT_USER).await?;
    }
    // The three inserts are replayed as one entry, so later entries reuse positions that the edge has seen.
    app.stack.redis.run_command::<()>("DEBUG RELOAD NOSAVE").await?;
    for round in 0..2 {
        for _ in 0..4 {
            app.wait_for_replication().await?;
            ids.push(insert_user(&app).await?);
        }
        app.wait_for_replication().await?;
        if round == 1 {
            app.stack.redis.run_command::<()>(&format!("XTRIM {LEADER_KEYS}:users:journal MAXLEN 1")).await?;
        }
        for _cold_then_warm in 0..2 {
            assert_eq!(
                app.edge.api.flood(1, format_user_paths(ids.clone())).await?.count_by_status(200),
                ids.len() as u64
            );
            app.edge.warm_up(ABSENT_USER).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_filter_that_is_lost_or_replaced_under_the_leader_is_never_published() -> Result<()> {
    let app = App::start().await?;
    // Another program's first write recreates the lost key as a small, empty filter.
    let (filter, recreate) = match xtask::redis::get_module_path() {
        Some(_) => ("filter", "'BF.ADD',KEYS[1],1"),
        None => ("snapshot", "'SET',KEYS[1],1"),
    };
    // The last case makes the replicator's script fail partway.
    for (part, next_command) in [(filter, "'PING'"), (filter, recreate), ("journal", "'LPUSH',KEYS[1],1")] {
        let key = format!("{LEADER_KEYS}:users:{part}");
        let old_generation = app.get_generation().await;
        app.stack
            .redis
            .run_command::<()>(&format!("EVAL redis.call('DEL',KEYS[1]);redis.call({next_command}) 1 {key}"))
            .await?;
        let new = insert_user(&app).await?;
        assert_published_filter_has(&app, (1..150).chain([new])).await?;
        app.wait_for_rebuild(&old_generation).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_batch_beyond_what_lua_can_unpack_goes_through_the_journal() -> Result<()> {
    let app = App::start_on_stack(start_servers_with_many_users().await?, &build_users_config()).await?;
    let generation = app.get_generation().await;
    app.stack.mysql.insert_rows("users (name)", "'bulk'", 20_000).await?;
    assert_published_filter_has(&app, (MANY_ROWS + 1..=MANY_ROWS + 20_000).step_by(41)).await?;
    assert_eq!(app.get_generation().await, generation);
    Ok(())
}

#[tokio::test]
async fn a_load_that_began_before_a_write_is_neither_joined_nor_cached() -> Result<()> {
    let app = App::start().await?;
    let mut slow = app.proxy.block(Traffic::Replies, "user5@");
    let early = tokio::spawn(Reply::fetch(app.origin.public.build_request("GET", "/users/5")));
    slow.wait_for_match().await?;
    assert_eq!(app.origin.internal.send("PATCH", "/users/5", json!({"email": "new"})).await?.status, 200);
    let mut late = tokio::spawn(Reply::fetch(app.origin.public.build_request("GET", "/users/5")));
    assert!(is_still_pending(&mut late).await);
    drop(slow);
    assert_eq!(early.await??.json()["email"], "user5@example.com");
    assert_eq!(late.await??.json()["email"], "new");
    assert_eq!(app.warm_cache("/users/5").await?.json()["email"], "new");
    Ok(())
}

#[tokio::test]
async fn an_xa_transaction_takes_effect_at_commit() -> Result<()> {
    let mut app = App::start().await?;
    for (row, intervening_event) in [(1, "nothing"), (2, "a build"), (3, "a new leader")] {
        let (path, generation) = (format!("/users/{row}"), app.get_generation().await);
        let rows = format!(
            "UPDATE users SET name = 'xa' WHERE id = {row}; INSERT INTO users VALUES ({}, 'xa', NULL)",
            ROWS + row
        );
        app.run_sql(&format!("XA START 'x'; {rows}; XA END 'x'; XA PREPARE 'x'")).await?;
        match intervening_event {
            "a build" => assert_eq!(app.origin.installation.run_command("rebuild").await?.0, 0),
            "a new leader" => app.wait_for_replication().await.and(app.origin.restart().await)?,
            _ => {}
        }
        app.wait_for_replication().await?;
        assert_eq!(app.warm_cache(&path).await?.json()["name"], format!("user {row}"));
        app.run_sql("XA COMMIT 'x'").await?;
        assert_eq!(app.get(&format!("/users/{}", ROWS + row)).await?.status, 200, "{intervening_event}");
        app.wait_for_replication().await?;
        assert_eq!(app.get(&path).await?.json()["name"], "xa", "{intervening_event}");
        assert_eq!(app.get_generation().await == generation, intervening_event == "nothing");
    }
    app.origin.wait_until_protected().await?;
    let generation = app.get_generation().await;
    app.run_sql("XA START 'y'; INSERT INTO users VALUES (150, 'one phase', NULL); XA END 'y'; XA COMMIT 'y' ONE PHASE").await?;
    app.run_sql(
        "XA START 'z'; DELETE FROM users WHERE id = 150; XA END 'z'; XA PREPARE 'z'; XA ROLLBACK 'z'",
    )
    .await?;
    app.wait_for_replication().await?;
    assert_eq!((app.get(ABSENT_USER).await?.status, app.get_generation().await), (200, generation));
    Ok(())
}

#[tokio::test]
async fn a_cascade_reaches_the_cache_and_the_filter_with_no_event_of_its_own() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let schema = "CREATE TABLE profiles (user BIGINT UNSIGNED PRIMARY KEY, FOREIGN KEY (user) REFERENCES users (id) ON DELETE CASCADE ON UPDATE CASCADE); \
        CREATE TABLE photos (id INT PRIMARY KEY, owner BIGINT UNSIGNED, FOREIGN KEY (owner) REFERENCES profiles (user) ON DELETE SET NULL ON UPDATE CASCADE); \
        INSERT INTO profiles VALUES (1), (2); INSERT INTO photos VALUES (10, 1), (20, 2)";
    stack.mysql.run_sql(schema).await?;
    let children = format_resource("profiles", "profiles", "user", &["user"], "")
        + &format_resource("photos", "photos", "id", &["owner"], "");
    let app = App::start_on_stack(stack, &(build_users_config() + &children)).await?;
    app.warm_cache("/profiles/1").await?;
    app.warm_cache("/photos?keys=10,20").await?;

    app.origin.internal.send("PATCH", "/users/1", json!({"name": "cascades nowhere"})).await?;
    assert_eq!(app.get("/profiles/1").await?.get_responder(), "origin cache");
    assert_eq!(app.origin.internal.send("DELETE", "/users/1", "").await?.status, 204);
    assert_eq!(app.get("/profiles/1").await?.status, 404);
    assert_eq!(
        app.get("/photos/10").await?.json(),
        json!({"owner": null}),
        "the cascade must follow two foreign keys"
    );

    app.warm_cache("/photos/20").await?;
    app.edge.warm_up("/profiles/150").await?;
    app.run_sql("UPDATE users SET id = 150 WHERE id = 2").await?;
    assert_eq!(app.get("/profiles/150").await?.status, 200);
    app.wait_for_replication().await?;
    assert_eq!(app.get("/photos/20").await?.json(), json!({"owner": 150}));
    Ok(())
}

#[tokio::test]
async fn reads_of_unknown_keys_get_half_of_the_cap_while_read_barriers_stall() -> Result<()> {
    let app = App::start_on_stack(
        start_servers_with_users().await?,
        &format!("max_table_reads = 4\n{}", build_users_config()),
    )
    .await?;
    // The first read prepares the statement that the known key will need.
    app.get("/users/1").await?;
    let _binlog_block = app.proxy.block(Traffic::Binlog, "");
    insert_user(&app).await?;
    wait_until_degraded(&app.origin).await?;

    // These bytes encode every id from 4,352 to 4,607, so only those SELECTs are blocked.
    let mut select_block = app.proxy.block(Traffic::Requests, [0x11, 0, 0, 0, 0, 0, 0]);
    let known = async {
        select_block.wait_for_match().await?;
        wait_until(TIMEOUT, async || select_block.get_match_count() == 2).await?;
        app.origin.public.get("/users/2").await
    };
    let staggered = (4_352..4_372).map(async |id| {
        tokio::time::sleep(Duration::from_millis(10 * (id - 4_352))).await;
        app.origin.public.get(format!("/users/{id}")).await
    });
    let (known, unknown) = tokio::try_join!(known, futures_util::future::try_join_all(staggered))?;
    assert_eq!(
        (known.status, known.get_responder().as_str(), select_block.get_match_count()),
        (200, "origin mysql", 2)
    );
    assert!(unknown.iter().all(|reply| reply.status == 503 && reply.get_header("retry-after") == "1"));
    Ok(())
}

#[tokio::test]
async fn a_miss_from_before_a_restore_takes_nothing_from_the_restored_cache() -> Result<()> {
    let mut app = App::start_on_single_redis().await?;
    app.warm_cache("/users/5").await?;
    app.stack.redis.run_command::<()>("SAVE").await?;
    app.origin.internal.send("PATCH", "/users/5", json!({"email": "second"})).await?;
    // The second read has missed the cache, and waits for the first one's load while Redis restarts.
    let mut slow = app.proxy.block(Traffic::Replies, "second");
    let first = tokio::spawn(Reply::fetch(app.origin.public.build_request("GET", "/users/5")));
    slow.wait_for_match().await?;
    let mut second = tokio::spawn(Reply::fetch(app.origin.public.build_request("GET", "/users/5")));
    assert!(is_still_pending(&mut second).await);
    let _binlog_block = app.proxy.block(Traffic::Binlog, "");
    app.stack.redis.restart().await?;
    // Only sending a command detects the closed connection immediately.
    app.origin.public.get("/users/6").await?;
    assert!(is_still_pending(&mut second).await);
    drop(slow);
    for reply in [first.await??, second.await??] {
        assert_eq!((reply.status, &reply.json()["email"]), (200, &json!("second")));
    }
    Ok(())
}
