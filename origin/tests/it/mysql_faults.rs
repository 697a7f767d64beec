//! Faults of MySQL, its binlog and the table.

use crate::app::*;

/// Asserts a rebuild after `change`, which has no usable row events. It must rename user 1 and add 777.
pub async fn assert_rebuilds(
    app: &App,
    description: &str,
    change: impl Future<Output = Result<()>>,
) -> Result<()> {
    app.run_sql("DELETE FROM users WHERE id = 777; REPLACE INTO users (id, name) VALUES (1, 'old')").await?;
    app.wait_for_replication().await?;
    app.warm_cache("/users/1").await?;
    let old_generation = app.get_generation().await;
    // These readers keep refilling the cache during the change.
    let readers = app.edge.api.flood(4, format_user_paths([1, 777, 150].into_iter().cycle().take(1_000_000)));
    tokio::select! {
        _ = readers => panic!("the change never ended"),
        changed = change => changed?,
    }
    let start = std::time::Instant::now();
    wait_until_served(&app.edge.api, "/users/777").await?;
    app.wait_for_rebuild(&old_generation).await?;
    app.edge.warm_up(ABSENT_USER).await?;
    println!("recovered from {description} in {:.1?}", start.elapsed());
    assert_eq!(app.warm_cache("/users/1").await?.json()["name"], "new", "{description}");
    assert_eq!(app.get("/users/777").await?.status, 200, "{description}");
    Ok(())
}

pub const CHANGE: &str = "REPLACE INTO users (id, name) VALUES (1, 'new'), (199, 'kept'), (777, 'added')";

#[tokio::test]
async fn a_statement_with_no_row_events_starts_a_new_generation_and_epoch() -> Result<()> {
    let app = App::start().await?;
    let staged = CHANGE.replace("users", "staged");
    for (description, statements) in [
        ("a write in statement format", format!("SET binlog_format = 'STATEMENT'; {CHANGE}")),
        ("TRUNCATE", format!("TRUNCATE users; {CHANGE}")),
        (
            "a swap by RENAME",
            format!("CREATE TABLE staged LIKE users; {staged}; RENAME TABLE users TO old, staged TO users"),
        ),
    ] {
        assert_rebuilds(&app, description, async { app.run_sql(&statements).await.map(drop) }).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_gap_in_the_gtids_starts_a_new_generation_and_epoch() -> Result<()> {
    let app = App::start_on_server(Server::Gtids).await?;
    let gap = format!(
        "SET sql_log_bin = 0; {CHANGE}; SET sql_log_bin = 1; SET GLOBAL gtid_purged = '+11111111-1111-1111-1111-111111111111:1-5'"
    );
    assert_rebuilds(&app, "a GTID gap", async { app.run_sql(&gap).await.map(drop) }).await
}

#[tokio::test]
async fn a_purged_binlog_starts_a_new_generation_and_epoch() -> Result<()> {
    let app = App::start().await?;
    assert_rebuilds(&app, "a purged binlog", async {
        let mut reconnect_block = app.proxy.block(Traffic::Requests, "@source_heartbeat_period");
        app.proxy.close_connections();
        reconnect_block.wait_for_match().await?;
        app.run_sql(&format!("{CHANGE}; FLUSH BINARY LOGS")).await?;
        // A file can't be purged while the old dump thread has it open.
        let is_purged = async || {
            app.run_sql("PURGE BINARY LOGS BEFORE NOW() + INTERVAL 1 DAY").await.unwrap();
            sqlx::raw_sql("SHOW BINARY LOGS").fetch_all(&app.stack.mysql.pool).await.unwrap().len() == 1
        };
        wait_until(TIMEOUT, is_purged).await.map(drop)
    })
    .await
}

#[tokio::test]
async fn compressed_transactions_are_followed_and_one_that_does_not_decode_is_detected() -> Result<()> {
    let app = App::start_on_server(Server::from_env()?.or_mysql()).await?;
    let generation = app.get_generation().await;
    let format_compressed = |statement: &str| format!("SET binlog_transaction_compression = ON; {statement}");
    app.run_sql(&format_compressed("INSERT INTO users VALUES (300, REPEAT('x', 100), NULL)")).await?;
    assert_eq!((app.get("/users/300").await?.status, app.get_generation().await), (200, generation));

    assert_rebuilds(&app, "an event that does not decode", async {
        const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
        let mut corruption = app.proxy.rewrite(Traffic::Binlog, ZSTD_MAGIC, [0; 4]);
        app.run_sql(&format_compressed(CHANGE)).await?;
        corruption.wait_for_match().await
    })
    .await
}

#[tokio::test]
async fn an_unknown_event_is_skipped_only_if_it_is_flagged_as_ignorable() -> Result<()> {
    const ROWS_QUERY: u8 = 29;
    const TABLE_MAP: u8 = 19;
    /// An event type that Aurora uses.
    const UNKNOWN: u8 = 100;
    let app = App::start_on_server(Server::from_env()?.or_mysql()).await?;
    let generation = app.get_generation().await;
    // In an event's header, the server's id follows the type.
    let build_header = |kind: u8| [&[kind][..], &u32::from(app.stack.mysql.port).to_le_bytes()].concat();
    let mut flagged = app.proxy.rewrite(Traffic::Binlog, build_header(ROWS_QUERY), build_header(UNKNOWN));
    app.run_sql("SET binlog_rows_query_log_events = ON; INSERT INTO users VALUES (300, '', NULL)").await?;
    flagged.wait_for_match().await.and(app.wait_for_replication().await)?;
    assert_eq!((app.get("/users/300").await?.status, app.get_generation().await), (200, generation));

    assert_rebuilds(&app, "an unknown event", async {
        let mut unflagged =
            app.proxy.rewrite(Traffic::Binlog, build_header(TABLE_MAP), build_header(UNKNOWN));
        app.run_sql(CHANGE).await?;
        unflagged.wait_for_match().await
    })
    .await
}

#[tokio::test]
async fn a_minimal_row_image_without_the_key_still_invalidates_the_row() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql("ALTER TABLE users ADD UNIQUE (email), ALTER email SET DEFAULT 'default'").await?;
    let app = App::start_on_stack(
        stack,
        &(build_users_config()
            + &format_resource("emails", "users", "email", &["name"], "filter = \"bloom\"")),
    )
    .await?;
    let generation = app.get_generation().await;
    for (statement, path, expected) in [
        ("UPDATE users SET name = 'new' WHERE id = 1", "/emails/user1@example.com", json!("new")),
        ("UPDATE users SET name = 'new' WHERE id = 2", "/users/2", json!("new")),
        ("UPDATE users SET email = 'moved' WHERE id = 3", "/emails/user3@example.com", json!(null)),
        ("DELETE FROM users WHERE id = 4", "/emails/user4@example.com", json!(null)),
    ] {
        app.warm_cache(path).await?;
        app.run_sql(&format!("SET binlog_row_image = 'MINIMAL'; {statement}")).await?;
        app.wait_for_replication().await?;
        let (reply, status) = (app.get(path).await?, if expected.is_null() { 404 } else { 200 });
        assert_eq!((reply.status, &reply.json()["name"]), (status, &expected), "{statement}");
    }
    app.edge.warm_up("/emails/default").await?;
    app.run_sql("SET binlog_row_image = 'MINIMAL'; INSERT INTO users (name) VALUES ('no key in the image')")
        .await?;
    assert_eq!(
        (app.get("/emails/moved").await?.status, app.get("/emails/default").await?.status),
        (200, 200)
    );
    assert_eq!(app.get_generation().await, generation, "the primary key is in every image");
    Ok(())
}

#[tokio::test]
async fn columns_can_be_added_and_dropped_under_a_running_origin() -> Result<()> {
    let app = App::start().await?;
    // The replicator reads rows of three layouts after the last `ALTER` has completed.
    let binlog_block = app.proxy.block(Traffic::Binlog, "");
    let insert = "INSERT INTO users (name) VALUES ('new')";
    app.run_sql(&format!("{insert}; ALTER TABLE users ADD a INT DEFAULT 7 FIRST; {insert}; ALTER TABLE users ADD b INT FIRST, DROP a; {insert}")).await?;
    drop(binlog_block);
    app.wait_for_recovery("added and dropped columns").await?;
    app.run_sql(insert).await?;
    assert_eq!(app.edge.api.flood(1, format_user_paths(ROWS + 1..=ROWS + 4)).await?.count_by_status(200), 4);

    app.run_sql("ALTER TABLE users DROP email").await?;
    wait_until(TIMEOUT, async || {
        app.origin.get_resource_status("users").await["refusal"]
            .as_str()
            .is_some_and(|reason| reason.contains("no column `email`"))
    })
    .await?;
    assert_eq!(app.get("/users/1").await?.status, 503);
    app.run_sql("ALTER TABLE users ADD email INT DEFAULT 5").await?;
    app.wait_for_recovery("a served column that was dropped and added again").await?;
    assert_eq!(app.get("/users/1").await?.json()["email"], 5);

    app.run_sql("RENAME TABLE users TO aside").await?;
    wait_until_degraded(&app.origin).await?;
    app.run_sql("INSERT INTO aside (id, name) VALUES (777, 'added'); ALTER TABLE aside RENAME TO users")
        .await?;
    app.wait_for_recovery("a temporarily renamed table").await?;
    assert_eq!(app.get("/users/777").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn unrelated_statements_cause_no_rebuild_and_keep_the_cache() -> Result<()> {
    let app = App::start().await?;
    let generation = app.get_generation().await;
    app.warm_cache("/users/1").await?;
    let unrelated = "CREATE TABLE orders (id SERIAL, users BIGINT UNSIGNED, FOREIGN KEY (users) REFERENCES users (id)); \
        BEGIN; INSERT INTO orders VALUES (1, 1); SAVEPOINT s; INSERT INTO orders VALUES (2, 1); ROLLBACK TO s; COMMIT; \
        ALTER TABLE orders ADD note TEXT; TRUNCATE orders; CREATE TABLE copy AS SELECT * FROM users; RENAME TABLE copy TO copy2; \
        DROP TABLE copy2; CREATE DATABASE other; CREATE TABLE other.users (id INT) ENGINE = MyISAM; INSERT INTO other.users VALUES (1); \
        TRUNCATE other.users; DROP DATABASE other; CREATE USER someone; GRANT SELECT ON users TO someone; ANALYZE TABLE users; \
        CREATE VIEW names AS SELECT name FROM users; FLUSH PRIVILEGES; FLUSH BINARY LOGS";
    app.run_sql(unrelated).await?;
    app.run_sql(match app.stack.mysql.server {
        // Tagged GTIDs came with MySQL 8.3.
        Server::Gtids => {
            "SET gtid_next = '22222222-2222-2222-2222-222222222222:1'; BEGIN; COMMIT; \
             SET gtid_next = 'AUTOMATIC' /*!80300 , gtid_next = 'AUTOMATIC:job' */; INSERT INTO orders (users) VALUES (1)"
        }
        Server::NoGtids => "SET gtid_next = 'ANONYMOUS'; BEGIN; COMMIT",
        Server::Mariadb => {
            "SET gtid_domain_id = 7; CREATE OR REPLACE SEQUENCE numbers; DO NEXTVAL(numbers); DROP SEQUENCE numbers; \
             CREATE OR REPLACE TABLE copy SELECT * FROM users; ALTER ONLINE TABLE IF EXISTS copy NOWAIT ADD a INT; \
             SET STATEMENT lock_wait_timeout = 1 FOR TRUNCATE copy; CREATE OR REPLACE ROLE readers"
        }
    })
    .await?;
    app.wait_for_replication().await?;
    app.proxy.close_connections();
    app.run_sql("INSERT INTO orders (users) VALUES (1)").await?;
    app.wait_for_replication().await?;
    assert_eq!(
        (app.get_generation().await, app.get("/users/1").await?.get_responder().as_str()),
        (generation, "origin cache")
    );
    Ok(())
}

#[tokio::test]
async fn mysql_can_be_disconnected_paused_and_restarted() -> Result<()> {
    let mut app = App::start().await?;
    let (edge, pool) = (app.edge.api.clone(), app.stack.mysql.pool.clone());
    run_under_load(&edge, &pool, async {
        app.proxy.close_connections();
        app.wait_for_recovery("closed MySQL connections").await?;

        app.stack.mysql.process.send_signal(Signal::SIGSTOP);
        wait_until_degraded(&app.origin).await?;
        let (cached, cold) = (app.get("/users/1").await?, app.get("/users/2").await?);
        assert_eq!((cached.status, cold.status, cold.get_header("retry-after")), (200, 503, "1"));
        app.stack.mysql.process.send_signal(Signal::SIGCONT);
        app.wait_for_recovery("a paused MySQL").await?;
        assert_eq!(app.get("/users/2").await?.status, 200, "the error was not stored as a sentinel");

        app.stack.mysql.restart().await?;
        app.wait_for_recovery("a MySQL restart").await
    })
    .await
}

#[tokio::test]
async fn after_a_failover_the_read_only_server_is_not_trusted() -> Result<()> {
    let app = App::start().await?;
    let promoted = Mysql::start(&[]).await?;
    promoted.replicate_from(&app.stack.mysql).await?;
    assert_rebuilds(&app, "a MySQL failover", async {
        app.run_sql("CREATE TABLE last_write (id INT); SET GLOBAL read_only = ON").await?;
        wait_until(TIMEOUT, async || promoted.run_sql("TRUNCATE last_write").await.is_ok()).await?;
        promoted.run_sql(&format!("STOP REPLICA; RESET REPLICA ALL; {CHANGE}")).await?;
        assert_eq!(app.get("/users/777").await?.status, 503, "the old server lacks the row");
        app.proxy.redirect(promoted.port);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_restored_mysql_that_reuses_its_gtids_is_detected() -> Result<()> {
    let app = App::start_on_server(Server::from_env()?.or_mysql()).await?;
    let uuid = app.stack.mysql.query_text("@@server_uuid").await?;
    // The same UUID and more GTIDs than the checkpoint has, but a different history.
    let mut restored = Mysql::start_on(app.stack.mysql.server, &[]).await?;
    std::fs::write(restored.get_data_directory().join("auto.cnf"), format!("[auto]\nserver-uuid={uuid}\n"))?;
    restored.restart().await?;
    restored.run_sql(&format!("{}; {CHANGE}", xtask::mysql::USERS_TABLE)).await?;
    restored.run_sql(&"INSERT INTO users (name) VALUES ('more');".repeat(20)).await?;
    assert_rebuilds(&app, "a restored MySQL", async {
        app.proxy.redirect(restored.port);
        app.proxy.close_connections();
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_binlog_that_is_reset_under_a_running_server_is_detected() -> Result<()> {
    let mut app = App::start().await?;
    let version = app.stack.mysql.query_text("VERSION()").await?;
    let is_older = version.starts_with("8.0") || version.contains("MariaDB");
    let reset = if is_older { "RESET MASTER" } else { "RESET BINARY LOGS AND GTIDS" };
    // MariaDB rejects a reset while the binlog is being read.
    let reset_and_run = async |app: &App, statements: &str| {
        let _reconnect_block = app.proxy.block(Traffic::Requests, "@source_heartbeat_period");
        app.proxy.close_connections();
        wait_until(TIMEOUT, async || app.run_sql(&format!("{reset}; {statements}")).await.is_ok())
            .await
            .map(drop)
    };
    assert_rebuilds(&app, "a reset binlog", reset_and_run(&app, CHANGE)).await?;

    if app.stack.mysql.server != Server::Gtids {
        // A transaction in the new file will end exactly at the checkpoint's offset.
        let format_insert = |id: u64| format!("INSERT INTO users VALUES ({id}, '', NULL)");
        reset_and_run(&app, &format_insert(801)).await?;
        app.wait_for_recovery("a second reset").await?;
        app.origin.process.stop().await?;
        // A file's creation time has a resolution of one second.
        app.run_sql("DO SLEEP(1)").await?;
        reset_and_run(&app, &[format_insert(802), format_insert(803)].join("; ")).await?;
        app.origin.restart().await?;
        app.wait_for_recovery("a reset while no leader ran").await?;
        assert_eq!(app.origin.public.flood(1, format_user_paths(801..=803)).await?.count_by_status(200), 3);
    }
    Ok(())
}

#[tokio::test]
async fn a_url_that_is_redirected_to_another_server_is_detected_with_no_connection_broken() -> Result<()> {
    let (app, other) = (App::start().await?, Mysql::start(&[]).await?);
    other.run_sql(&format!("{}; {CHANGE}", xtask::mysql::USERS_TABLE)).await?;
    let old_generation = app.get_generation().await;
    app.proxy.redirect(other.port);
    app.wait_for_rebuild(&old_generation).await?;
    assert_eq!(app.origin.public.get("/users/777").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn rows_above_the_auto_increment_counter_are_never_missing() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let partitions = "PARTITION BY RANGE (id) (PARTITION low VALUES LESS THAN (1000), PARTITION high VALUES LESS THAN MAXVALUE)";
    let schema = format!(
        "CREATE TABLE staged LIKE users; INSERT INTO staged VALUES (5000000, 'far', NULL); ALTER TABLE users {partitions}"
    );
    stack.mysql.run_sql(&schema).await?;
    let app = App::start_on_stack(stack, &build_users_config()).await?;
    let _scan_block = app.proxy.block(Traffic::Requests, "LIMIT 10000");
    // A connection that has prepared the scan's statement doesn't send its text again.
    app.proxy.close_connections();
    app.run_sql("ALTER TABLE users EXCHANGE PARTITION high WITH TABLE staged").await?;
    assert_eq!(app.get("/users/5000000").await?.status, 200);
    Ok(())
}
