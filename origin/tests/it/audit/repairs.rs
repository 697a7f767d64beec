//! Each kind of unlogged change is found and repaired.

use serde_json::Value;

use super::*;

async fn wait_for_name(origin: &Origin, path: &str, expected: &Value) -> Result<Duration> {
    let is_repaired = async || {
        origin
            .public
            .get(path)
            .await
            .is_ok_and(|reply| reply.status != 503 && reply.json()["name"] == *expected)
    };
    wait_until(REPAIR_TIMEOUT, is_repaired)
        .await
        .map_err(|error| error.context(format!("{path}\n{}", origin.process.read_log())))
}

/// Runs `test` while another program updates and inserts users through the binlog.
async fn with_logged_writes<T>(mysql: &Mysql, test: impl Future<Output = Result<T>>) -> Result<T> {
    let write_loop = async {
        for number in 0..5_000 {
            let insert = format!("INSERT INTO users (name, email) VALUES ('logged', 'logged{number}')");
            mysql.run_sql(&format!("UPDATE users SET name = '{number}' WHERE id = 1; {insert}")).await?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        anyhow::bail!("the test never ended")
    };
    tokio::select! {
        outcome = test => outcome,
        failure = write_loop => failure,
    }
}

#[tokio::test]
async fn a_mysqldump_that_is_restored_hides_no_row() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(500).await?;
    // A dump has its tables in alphabetical order.
    stack.mysql.create_tokens(LARGE_ROW_COUNT).await?;
    let dump = stack.mysql.dump().await?;
    stack
        .mysql
        .run_sql("DELETE FROM users WHERE id > 100; UPDATE users SET name = 'later' WHERE id = 1")
        .await?;
    let config = [
        TRUST_LOOPBACK_CONFIG,
        USERS_CONFIG,
        "guards = ['/u/{id}']\n",
        &build_tokens_config(),
        HIGH_RATE_LIMIT_CONFIG,
    ]
    .concat();
    let origin = stack.start_origin(&config).await?;
    let edge = start_warm_edge(&origin, "/users/501").await?;
    wait_until_audited(&stack, &origin).await?;
    assert_eq!(origin.public.get("/users/1").await?.json()["name"], "later");

    stack.mysql.restore(&dump).await?;
    println!("repaired in {:.1?}", wait_for_name(&origin, "/users/500", &json!("user 500")).await?);
    origin.wait_until_protected().await?;
    for api in [&origin.public, &edge.api] {
        assert_eq!(api.flood(8, format_user_paths(1..=500)).await?.count_by_status(200), 500);
    }
    assert_eq!(origin.public.get("/users/1").await?.json()["name"], "user 1");
    assert_eq!(
        (
            send_check(&origin.public, "/u/499").await?.status,
            send_check(&origin.public, "/u/501").await?.status
        ),
        (200, 404)
    );
    assert!(count_mismatches(&origin, "users").await? > 0.0);
    Ok(())
}

#[tokio::test]
async fn any_unlogged_change_to_an_idle_table_is_repaired_immediately() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(LARGE_ROW_COUNT).await?;
    stack.mysql.run_sql("DELETE FROM users WHERE id IN (90000, 90001, 90002)").await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let swap = "CREATE TABLE staged LIKE users; INSERT INTO staged (id, name, email) VALUES (90002, 'swapped', ''); \
        RENAME TABLE users TO old, staged TO users";
    for (statements, id, expected) in [
        ("INSERT INTO users VALUES (90000, 'inserted', NULL)", 90_000, json!("inserted")),
        ("UPDATE users SET name = 'updated' WHERE id = 90005", 90_005, json!("updated")),
        ("UPDATE users SET id = 90001 WHERE id = 90006", 90_001, json!("user 90006")),
        ("DELETE FROM users WHERE id = 90007", 90_007, json!(null)),
        (
            "ALTER TABLE users CHANGE name email VARCHAR(100), CHANGE email name VARCHAR(200)",
            7,
            json!("user7@example.com"),
        ),
        (swap, 90_002, json!("swapped")),
        ("TRUNCATE users", 90_002, json!(null)),
    ] {
        wait_until_audited(&stack, &origin).await?;
        let (path, mismatch_count) = (format!("/users/{id}"), count_mismatches(&origin, "").await?);
        let is_cached = async || {
            origin.public.get(&path).await.is_ok_and(|reply| reply.get_responder() != "origin mysql")
        };
        wait_until(TIMEOUT, is_cached).await?;
        run_unlogged(&stack.mysql, statements).await?;
        println!("{statements}: repaired in {:.1?}", wait_for_name(&origin, &path, &expected).await?);
        wait_until(TIMEOUT, async || {
            count_mismatches(&origin, "").await.is_ok_and(|count| count > mismatch_count)
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_change_while_no_origin_ran_is_repaired_at_the_next_start() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(LARGE_ROW_COUNT).await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    wait_until_audited(&stack, &origin).await?;
    origin.process.stop().await?;
    run_unlogged(
        &stack.mysql,
        "DELETE FROM users WHERE id = 90000; UPDATE users SET id = id + 1000000 WHERE id > 90000",
    )
    .await?;
    origin.restart().await?;
    wait_until(TIMEOUT, async || origin.is_ready().await).await?;
    wait_for_name(&origin, "/users/1090001", &json!("user 90001")).await.map(drop)
}

#[tokio::test]
async fn a_change_that_a_restart_of_mysql_hides_from_the_stats_is_repaired() -> Result<()> {
    let mut stack = start_servers_with_users().await?;
    stack.mysql.restart_cleanly().await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    for (statement, id) in [
        ("UPDATE users SET name = 'unlogged' WHERE id = 7", 7),
        ("INSERT INTO users VALUES (150, 'unlogged', NULL)", 150),
    ] {
        let path = format!("/users/{id}");
        wait_until_audited(&stack, &origin).await?;
        origin.public.get(&path).await?;
        origin.process.send_signal(Signal::SIGSTOP);
        run_unlogged(&stack.mysql, statement).await?;
        stack.mysql.restart_cleanly().await?;
        origin.process.send_signal(Signal::SIGCONT);
        origin.wait_until_protected().await?;
        wait_for_name(&origin, &path, &json!("unlogged")).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_sentinel_does_not_hide_a_newest_row_that_is_restored_to_a_busy_table() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(LARGE_ROW_COUNT).await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let path = format!("/users/{LARGE_ROW_COUNT}");
    with_logged_writes(&stack.mysql, async {
        stack.mysql.run_sql(&format!("DELETE FROM users WHERE id = {LARGE_ROW_COUNT}")).await?;
        let has_sentinel = async || {
            origin.public.get(&path).await.is_ok_and(|reply| reply.get_responder() == "origin sentinel")
        };
        wait_until(TIMEOUT, has_sentinel).await?;
        run_unlogged(
            &stack.mysql,
            &format!("INSERT INTO users VALUES ({LARGE_ROW_COUNT}, 'unlogged', NULL)"),
        )
        .await?;
        wait_for_name(&origin, &path, &json!("unlogged")).await.map(drop)
    })
    .await
}

#[tokio::test]
async fn rows_that_are_appended_to_a_busy_table_are_found_by_any_key() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(LARGE_ROW_COUNT).await?;
    stack.mysql.run_sql("ALTER TABLE users ADD UNIQUE (email)").await?;
    let origin = stack
        .start_origin(&(build_users_config() + &format_resource("emails", "users", "email", &["name"], "")))
        .await?;
    with_logged_writes(&stack.mysql, async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let id = run_unlogged(&stack.mysql, "INSERT INTO users (name, email) VALUES ('unlogged', 'user9z')")
            .await?;
        for path in [format!("/users/{id}"), "/emails/user9z".to_owned()] {
            println!("{path}: repaired in {:.1?}", wait_for_name(&origin, &path, &json!("unlogged")).await?);
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_paced_pass_finds_changes_masked_by_logged_writes() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(3_000).await?;
    stack.mysql.run_sql("DELETE FROM users WHERE id = 1500").await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    with_logged_writes(&stack.mysql, async {
        for (statement, id, kind) in [
            ("UPDATE users SET name = 'unlogged' WHERE id = 7", 7, "cache"),
            ("INSERT INTO users VALUES (1500, 'unlogged', NULL)", 1_500, "filter"),
        ] {
            let path = format!("/users/{id}");
            let get_reply = async || origin.public.get(&path).await.unwrap();
            wait_until(TIMEOUT, async || get_reply().await.get_responder() != "origin mysql").await?;
            run_unlogged(&stack.mysql, statement).await?;
            wait_until(TIMEOUT, async || get_reply().await.json()["name"] == "unlogged").await?;
            wait_until(TIMEOUT, async || {
                count_mismatches(&origin, kind).await.is_ok_and(|count| count == 1.0)
            })
            .await?;
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn verify_exits_with_1_on_a_mismatch_and_repairs_it() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    origin.public.flood(1, format_user_paths(1..=10)).await?;
    assert_output(
        &origin.installation,
        "verify",
        0,
        &["users: ok: 199 keys and 10 cache entries checked, 0 wrong"],
    )
    .await?;
    wait_until(TIMEOUT, async || origin.get_resource_status("users").await["audit"]["last_pass"].is_object())
        .await?;
    assert_output(&origin.installation, "status", 0, &["last audit pass", "ago: 199 keys"]).await?;
    assert!(origin.sum_metric(&["nullgate_audit_checked_total", "filter"]).await? >= 199.0);

    // With no origin running, only the command can find these.
    origin.process.stop().await?;
    for statement in [
        "UPDATE users SET name = 'unlogged' WHERE id = 1",
        "INSERT INTO users VALUES (150, 'unlogged', NULL)",
    ] {
        run_unlogged(&stack.mysql, statement).await?;
        assert_output(&origin.installation, "verify users", 1, &["users: MISMATCH"]).await?;
        assert_output(&origin.installation, "verify users", 0, &["users: ok"]).await?;
    }
    origin.restart().await?;
    origin.wait_until_protected().await?;
    for path in ["/users/1", ABSENT_USER] {
        assert_eq!(origin.public.get(path).await?.json()["name"], "unlogged");
    }
    assert_output(&origin.installation, "verify nothing", 2, &["no resource `nothing`"]).await.map(drop)
}
