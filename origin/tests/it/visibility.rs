//! Commits that are in the binlog before they are visible. `mysql/binlog/visibility/` has the proofs.

use std::time::Duration;

use tokio::task::JoinHandle;

use crate::app::*;

async fn spawn_statements(mysql: &Mysql, statements: &str) -> Result<JoinHandle<Result<()>>> {
    let (mut session, statements) = (mysql.open_session().await?, statements.to_owned());
    Ok(tokio::spawn(async move { execute(&mut session, &statements).await.map(drop) }))
}

/// Prevents the server from appearing idle.
async fn spawn_busy_session(mysql: &Mysql) -> Result<JoinHandle<Result<()>>> {
    spawn_statements(mysql, "DO SLEEP(300)").await
}

/// Updates user 5 in a blocked commit, and caches the old row before the commit becomes visible.
async fn assert_invalidated_once_visible(app: &App, name: &str, extra_write_count: usize) -> Result<()> {
    let mysql = &app.stack.mysql;
    let before = mysql.query_text("SELECT name FROM users WHERE id = 5").await?;
    let mut event = app.proxy.block(Traffic::Binlog, name);
    mysql.block_commits().await?;
    // The comment makes the transaction long enough to fill a small binlog file.
    let update = format!("UPDATE users SET name = '{name}' /* {} */ WHERE id = 5", "x".repeat(5_000));
    let mut writes = vec![spawn_statements(mysql, &update).await?];
    mysql.wait_for_blocked_commit().await.and(event.wait_for_match().await)?;
    for _ in 0..extra_write_count {
        writes.push(spawn_statements(mysql, "INSERT INTO users (name) VALUES ('later')").await?);
    }
    drop(event);
    assert!(is_still_pending(&mut writes[0]).await);
    assert_eq!(app.warm_cache("/users/5").await?.json()["name"], before);

    mysql.unblock_commits().await?;
    for write in writes {
        write.await??;
    }
    app.wait_for_replication().await?;
    assert_eq!(app.get("/users/5").await?.json()["name"], name);
    Ok(())
}

#[tokio::test]
async fn a_row_is_invalidated_only_once_its_commit_is_visible() -> Result<()> {
    let app = App::start().await?;
    let generation = app.get_generation().await;
    assert_invalidated_once_visible(&app, "alone", 0).await?;
    // MariaDB lets only one group of commits wait.
    assert_invalidated_once_visible(&app, "queued", app.stack.mysql.server.select_variant(6, 0)).await?;
    // MariaDB's snapshot position moves to the next file before the commit that filled the last one.
    app.run_sql("SET GLOBAL max_binlog_size = 4096").await?;
    assert_invalidated_once_visible(&app, "rotating", 0).await?;
    assert_eq!(app.get_generation().await, generation);
    Ok(())
}

#[tokio::test]
async fn a_first_scan_misses_no_commit_that_was_logged_before_the_leader_started() -> Result<()> {
    let stack = start_servers_with_users().await?;
    for (id, file_bytes) in [(777, 1 << 30), (778, 4096)] {
        stack.redis.run_on_primaries("FLUSHALL").await?;
        stack.mysql.run_sql(&format!("SET GLOBAL max_binlog_size = {file_bytes}")).await?;
        stack.mysql.block_commits().await?;
        let insert =
            spawn_statements(&stack.mysql, &format!("INSERT INTO users VALUES ({id}, '', NULL)")).await?;
        stack.mysql.wait_for_blocked_commit().await?;
        let origin = Origin::start(stack.install(&build_users_config())?).await?;
        // A replicator that didn't wait would finish its scan within this timeout.
        tokio::time::timeout(Duration::from_secs(2), origin.wait_until_protected()).await.ok();

        stack.mysql.unblock_commits().await?;
        insert.await??;
        origin.wait_until_protected().await?;
        assert_eq!(origin.public.get(format!("/users/{id}")).await?.status, 200);
    }
    Ok(())
}

#[tokio::test]
async fn a_leader_that_lags_reaches_the_position_of_a_server_that_is_never_idle() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let _busy = spawn_busy_session(&stack.mysql).await?;
    let app = App::start_on_stack(stack, &build_users_config()).await?;
    for (id, next_statement) in [(777, "DO 0"), (778, "FLUSH BINARY LOGS")] {
        let binlog_block = app.proxy.block(Traffic::Binlog, "");
        // The replicator applies the import in chunks, and stops at the `ALTER`.
        let import = xtask::mysql::build_import_statement(id * 100_000, 12);
        let insert = format!("INSERT INTO users VALUES ({id}, '', NULL)");
        app.run_sql(&format!("{import}; ALTER TABLE users COMMENT '{id}'; {insert}; {next_statement}"))
            .await?;
        drop(binlog_block);
        wait_until(TIMEOUT, async || {
            app.origin
                .public
                .get(ABSENT_USER)
                .await
                .is_ok_and(|reply| reply.get_responder() == "origin filter")
        })
        .await?;
        assert_eq!(app.origin.public.get(format!("/users/{id}")).await?.status, 200);
    }
    assert!(
        !app.origin.process.read_log().contains("can't be followed"),
        "{}",
        app.origin.process.read_log()
    );
    Ok(())
}
