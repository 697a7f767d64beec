//! MariaDB-specific behaviour. `cargo xtask test --server mariadb` runs the other tests on it too.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::app::*;
use crate::mysql_faults::{CHANGE, assert_rebuilds};
use crate::probes::{get_generation, wait_for_replication};

#[tokio::test]
async fn doctor_prints_the_lines_that_a_stock_server_lacks() -> Result<()> {
    let stack = start_servers_on(Server::Mariadb, &["--skip-log-bin", "--binlog-format=MIXED"]).await?;
    let output =
        assert_output(&stack.install(USERS_CONFIG)?, "doctor", 1, &["binlog is off", "[mysqld]"]).await?;
    let lines = output
        .lines()
        .skip_while(|line| !line.contains("[mysqld]"))
        .skip(1)
        .map_while(|line| line.split_once(" = "));
    let flags: Vec<_> = lines.map(|(name, value)| format!("--{}={value}", name.trim())).collect();
    let flags: Vec<_> = ["--skip-log-bin", "--binlog-format=MIXED"]
        .into_iter()
        .chain(flags.iter().map(String::as_str))
        .collect();
    let stack = start_servers_on(Server::Mariadb, &flags).await?;
    assert_output(&stack.install(USERS_CONFIG)?, "doctor", 0, &[]).await?;

    stack.mysql.run_sql("SET GLOBAL log_bin_compress = ON").await?;
    assert_output(&stack.install(USERS_CONFIG)?, "doctor", 1, &["SET GLOBAL log_bin_compress = OFF;"])
        .await
        .map(drop)
}

#[tokio::test]
async fn its_own_types_are_served_and_a_uuid_is_a_key() -> Result<()> {
    // One of each version whose bytes MariaDB may store in another order, and one that ends in zeros.
    let ids = [
        "00112233-4455-1677-8899-aabbccddeeff",
        "00112233-4455-4677-8899-aabbccddeeff",
        "00112233-4455-7677-8899-aabbccdd0000",
    ];
    let stack = start_servers_on(Server::Mariadb, &[]).await?;
    let table =
        "CREATE TABLE things (id UUID PRIMARY KEY, other UUID, doc JSON, ip INET6, long_text TEXT UNIQUE)";
    stack
        .mysql
        .run_sql(&format!("{table}; INSERT INTO things (id) SELECT SYS_GUID() FROM seq_1_to_12000"))
        .await?;
    let scanned = stack.mysql.query_text("SELECT MAX(id) FROM things").await?;
    let config =
        format_resource("things", "things", "id", &["id", "other", "doc", "ip"], "") + HIGH_RATE_LIMIT_CONFIG;
    let origin = stack.start_origin(&config).await?;
    let status = origin.get_resource_status("things").await;
    assert_eq!(
        (&status["filter"]["keys"], origin.public.get(format!("/things/{scanned}")).await?.status),
        (&json!(12_000), 200)
    );

    for id in ids {
        let path = format!("/things/{}", id.to_uppercase());
        assert_eq!(origin.public.get(&path).await?.get_responder(), "origin filter");
        stack
            .mysql
            .run_sql(&format!(r#"INSERT INTO things VALUES ('{id}', '{id}', '{{"a": [1]}}', '::1', '{id}')"#))
            .await?;
        assert_eq!(
            origin.public.get(&path).await?.json(),
            json!({"id": id, "other": id, "doc": {"a": [1]}, "ip": "::1"})
        );
    }
    let created = origin
        .internal
        .send("POST", "/things", json!({"other": ids[0], "doc": [true], "ip": "1::2"}))
        .await?
        .json();
    assert_eq!(
        (&created["other"], &created["doc"], &created["ip"]),
        (&json!(ids[0]), &json!([true]), &json!("1::2"))
    );
    assert_eq!(
        origin.public.get(format!("/things/{}", created["id"].as_str().unwrap())).await?.json(),
        created
    );
    assert_eq!(
        origin.get_resource_status("things").await["filter"]["generation"],
        status["filter"]["generation"]
    );
    Ok(())
}

#[tokio::test]
async fn a_collation_with_syllable_contractions_falls_back_to_the_table() -> Result<()> {
    let stack = start_servers_on(Server::Mariadb, &[]).await?;
    let table = "CREATE TABLE words (k VARCHAR(9) COLLATE utf8mb4_myanmar_ci PRIMARY KEY)";
    stack.mysql.run_sql(&format!("{table}; INSERT INTO words VALUES ('\u{103f}')")).await?;
    let origin = stack.start_origin(&format_resource("words", "words", "k", &["k"], "")).await?;
    assert_eq!(origin.public.get("/words/\u{101e}\u{1039}\u{101e}").await?.json(), json!({"k": "\u{103f}"}));
    Ok(())
}

#[tokio::test]
async fn tables_whose_binlog_can_not_be_decoded_reliably_are_rejected() -> Result<()> {
    let stack = start_servers_on(Server::Mariadb, &[]).await?;
    let schema =
        "CREATE TABLE a (id SERIAL) WITH SYSTEM VERSIONING; CREATE TABLE b (id SERIAL, note TEXT COMPRESSED)";
    stack.mysql.run_sql(schema).await?;
    let config = format_resource("a", "a", "id", &["id"], "") + &format_resource("b", "b", "id", &["id"], "");
    assert_output(
        &stack.install(&config)?,
        "serve",
        2,
        &["system-versioned", "`note` is text /*M!100301 COMPRESSED*/"],
    )
    .await
    .map(drop)
}

#[tokio::test]
async fn its_own_statements_that_replace_rows_start_a_new_generation() -> Result<()> {
    let app = App::start_on_server(Server::Mariadb).await?;
    let staged = format!("CREATE OR REPLACE TABLE staged LIKE users; {}", CHANGE.replace("users", "staged"));
    for statements in [
        "CREATE OR REPLACE TABLE users (PRIMARY KEY (id)) SELECT * FROM staged",
        "SET STATEMENT lock_wait_timeout = 9 FOR RENAME TABLE IF EXISTS users WAIT 9 TO old, staged TO users",
        "SET binlog_format = MIXED; ANALYZE REPLACE INTO users (id, name) VALUES (1, 'new'), (777, 'added')",
        "/*M!100000 RENAME TABLE users TO older, staged TO users */",
    ] {
        assert_rebuilds(&app, statements, async {
            app.run_sql(&format!("{staged}; {statements}")).await.map(drop)
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_alter_that_is_logged_in_two_phases_takes_effect_at_the_second() -> Result<()> {
    let app = App::start_on_server(Server::Mariadb).await?;
    let generation = app.get_generation().await;
    let two_phases =
        "SET binlog_alter_two_phase = ON; ALTER TABLE users ADD a BIGINT UNSIGNED NOT NULL DEFAULT 7 FIRST";
    assert!(
        app.run_sql(&format!("{two_phases}, ADD UNIQUE (a)")).await.is_err(),
        "the ALTER must be rolled back"
    );
    let after_rollback = app.run_sql("INSERT INTO users (name) VALUES ('new')").await?;
    app.wait_for_replication().await?;
    let after_commit = app.run_sql(&format!("{two_phases}; INSERT INTO users (name) VALUES ('new')")).await?;
    app.wait_for_recovery("an ALTER in two phases").await?;
    assert_eq!(
        app.edge.api.flood(1, format_user_paths([after_rollback, after_commit])).await?.count_by_status(200),
        2
    );
    assert_eq!(app.get_generation().await, generation);
    Ok(())
}

#[tokio::test]
async fn a_first_scan_waits_for_the_xa_transactions_that_are_prepared() -> Result<()> {
    let stack = start_servers_on(Server::Mariadb, &[]).await?;
    stack.mysql.run_sql("XA START 'x', 'y'; INSERT INTO users VALUES (777, '', NULL); XA END 'x', 'y'; XA PREPARE 'x', 'y'").await?;
    let (proxy, config) = (Proxy::start(stack.mysql.port).await?, build_users_config());
    let recover_queries = proxy.rewrite(Traffic::Requests, "XA RECOVER", "XA RECOVER");
    let origin = start_origin_through(&proxy, &stack, &config).await?;
    wait_until(TIMEOUT, async || recover_queries.get_match_count() > 10).await?;
    assert_eq!(origin.public.get(ABSENT_USER).await?.get_responder(), "origin mysql");
    stack.mysql.run_sql("XA COMMIT 'x', 'y'").await?;
    origin.wait_until_protected().await?;
    assert_eq!(origin.public.get("/users/777").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn a_commit_that_used_an_aria_table_is_proven_by_the_process_list() -> Result<()> {
    let app = App::start_on_server(Server::Mariadb).await?;
    let generation = app.get_generation().await;
    app.run_sql("CREATE TABLE ids ENGINE = Aria SELECT 777 AS id; SET GLOBAL event_scheduler = ON").await?;
    let mut session = app.stack.mysql.open_session().await?;
    let mut busy = Box::pin(execute(&mut session, "DO SLEEP(60)"));
    assert!(is_still_pending(&mut busy).await);

    app.run_sql("INSERT INTO users (id, name) SELECT id, '' FROM ids").await?;
    app.wait_for_recovery("a commit in one phase").await?;
    assert_eq!((app.get("/users/777").await?.status, app.get_generation().await), (200, generation));
    Ok(())
}

#[tokio::test]
async fn a_logged_rollback_to_a_savepoint_keeps_the_filter_in_service() -> Result<()> {
    let stack = start_servers_on(Server::Mariadb, &[]).await?;
    stack.mysql.run_sql("CREATE TABLE log (id INT) ENGINE = MyISAM").await?;
    let origin = stack.start_origin(&build_users_config_with_filter("exact")).await?;
    let generation = get_generation(&origin, "users").await;
    for (id, other_write) in [(1, "INSERT INTO log VALUES (1)"), (2, "CREATE TEMPORARY TABLE t SELECT 1")] {
        let transaction = format!(
            "BEGIN; INSERT INTO users VALUES (30{id}, 'kept', NULL); SAVEPOINT s; DELETE FROM users WHERE id = {id}; \
             INSERT INTO users VALUES (40{id}, 'undone', NULL); {other_write}; ROLLBACK TO s; \
             DELETE FROM users WHERE id = 1{id}; COMMIT"
        );
        stack.mysql.run_sql(&transaction).await?;
        wait_for_replication(&origin, &format!("/users/1{id}")).await?;
        // The filter has the key of the undone insert, which shows that the rollback was logged.
        for (id, status) in [(id, 200), (300 + id, 200), (400 + id, 404)] {
            let reply = origin.public.get(format!("/users/{id}")).await?;
            assert_eq!((reply.status, reply.get_responder().as_str()), (status, "origin mysql"), "{id}");
        }
    }
    assert_eq!(get_generation(&origin, "users").await, generation);
    Ok(())
}

/// Uses the grants that Nullgate needs on an idle server, which don't include `PROCESS`.
async fn install_without_process_grant(stack: &Stack) -> Result<Installation> {
    let grants = "CREATE USER gate; GRANT SELECT ON app.* TO gate; \
        GRANT REPLICATION SLAVE, BINLOG MONITOR, SLAVE MONITOR ON *.* TO gate";
    stack.mysql.run_sql(grants).await?;
    let config = USERS_CONFIG.replace("writable", "# writable") + HIGH_RATE_LIMIT_CONFIG;
    Ok(stack.install(&config)?.with_variable(
        "NULLGATE_MYSQL_URL",
        &xtask::mysql::format_url(stack.mysql.port).replace("root", "gate"),
    ))
}

#[tokio::test]
async fn without_the_process_grant_a_server_that_is_never_idle_falls_back_to_the_table() -> Result<()> {
    let stack = start_servers_on(Server::Mariadb, &[]).await?;
    let installation = install_without_process_grant(&stack).await?;
    let grant = "GRANT PROCESS ON *.* TO 'gate'@'%';";
    stack.mysql.run_sql("SET GLOBAL event_scheduler = ON").await?;
    assert_output(&installation, "doctor", 0, &["note  MariaDB's PROCESS grant", grant]).await?;
    let mut session = stack.mysql.open_session().await?;
    let mut busy = Box::pin(execute(&mut session, "DO SLEEP(600)"));
    assert!(is_still_pending(&mut busy).await);
    assert_output(&installation, "doctor", 1, &["warn  MariaDB's PROCESS grant", grant]).await?;

    let origin = Origin::start(installation).await?;
    wait_until(TIMEOUT, async || origin.get_status().await.to_string().contains("without the PROCESS grant"))
        .await?;
    assert_eq!(origin.public.get(ABSENT_USER).await?.get_responder(), "origin mysql");
    assert!(!origin.is_ready().await);
    stack.mysql.run_sql(grant).await?;
    origin.wait_until_protected().await?;
    assert_eq!(origin.public.get(ABSENT_USER).await?.get_responder(), "origin filter");
    Ok(())
}

/// Logs in and sends `COM_REGISTER_SLAVE`, but never requests the binlog.
async fn register_replica(mysql: &Mysql) -> Result<TcpStream> {
    const PROTOCOL_41_WITH_SECURE_CONNECTION: u32 = 0x8200;
    const COM_REGISTER_SLAVE: u8 = 0x15;
    let login =
        [&PROTOCOL_41_WITH_SECURE_CONNECTION.to_le_bytes()[..], &[0, 0, 0, 1, 8], &[0; 23], b"root\0\0"]
            .concat();
    let register = [&[COM_REGISTER_SLAVE][..], &77_u32.to_le_bytes(), &[0; 13]].concat();
    let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", mysql.port)).await?, [0; 512]);
    assert!(stream.read(&mut reply).await? > 0);
    for (sequence, payload) in [(1, login), (0, register)] {
        stream.write_all(&[&[payload.len() as u8, 0, 0, sequence], &payload[..]].concat()).await?;
        assert!(stream.read(&mut reply).await? > 4 && reply[4] == 0, "{}", String::from_utf8_lossy(&reply));
    }
    Ok(stream)
}

#[tokio::test]
async fn a_replica_that_has_only_registered_hides_no_unfinished_commit() -> Result<()> {
    let stack = start_servers_on(Server::Mariadb, &[]).await?;
    // The scheduler's thread must not hide one either.
    stack.mysql.run_sql("SET GLOBAL event_scheduler = ON").await?;
    let _replica = register_replica(&stack.mysql).await?;
    assert_eq!(stack.mysql.get_status("Slaves_connected").await?, 1);
    for (id, installation) in
        [(1, stack.install(&build_users_config())?), (2, install_without_process_grant(&stack).await?)]
    {
        let mut origin = Origin::start(installation).await?;
        origin.wait_until_protected().await?;
        stack.mysql.block_commits().await?;
        let (path, statement) =
            (format!("/users/{id}"), format!("UPDATE users SET name = 'new' WHERE id = {id}"));
        let mut update = Box::pin(stack.mysql.run_sql(&statement));
        assert!(is_still_pending(&mut update).await);
        stack.mysql.wait_for_blocked_commit().await?;
        // A replicator that assumed an idle server has already invalidated the row, so this caches it stale.
        assert!(is_still_pending(&mut update).await);
        wait_until(TIMEOUT, async || {
            origin.public.get(&path).await.is_ok_and(|reply| reply.get_responder() == "origin cache")
        })
        .await?;

        stack.mysql.unblock_commits().await?;
        update.await?;
        let fresh =
            origin.internal.build_request("GET", &path).header("cache-control", "no-cache").send().await?;
        assert_eq!(fresh.json::<serde_json::Value>().await?["name"], "new");
        origin.process.stop().await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_instant_is_stored_as_it_was_given_in_any_time_zone() -> Result<()> {
    let stack = start_servers_on(Server::Mariadb, &[]).await?;
    // Its clocks go back an hour at 01:00 UTC on 2027-10-31.
    let zone = "INSERT INTO mysql.time_zone VALUES (1, 'N'); INSERT INTO mysql.time_zone_name VALUES ('Test', 1); \
        INSERT INTO mysql.time_zone_transition_type VALUES (1, 0, 3600, 0, 'A'), (1, 1, 7200, 1, 'B'); \
        INSERT INTO mysql.time_zone_transition VALUES (1, 1806195600, 1), (1, 1824944400, 0); SET GLOBAL time_zone = 'Test'";
    stack.mysql.run_sql(&format!("{zone}; CREATE TABLE log (id SERIAL, at TIMESTAMP(2) NULL)")).await?;
    let origin = stack.start_origin(&format_resource("log", "log", "id", &["at"], "")).await?;
    let insert_timestamp = async |at: &str| origin.internal.send("POST", "/log", json!({"at": at})).await;
    assert_eq!(
        insert_timestamp("2027-10-31T05:30:00.25+05:00").await?.json()["at"],
        "2027-10-31T00:30:00.25Z"
    );
    let ambiguous = insert_timestamp("2027-10-31T01:30:00Z").await?;
    assert!(ambiguous.status == 422 && ambiguous.body.contains("occurs twice"), "{ambiguous:?}");
    Ok(())
}
