//! MySQL's default configuration, with GTIDs off, and transitions of `gtid_mode`.

use xtask::process::find_free_port;

use crate::app::*;

#[tokio::test]
async fn gtids_can_be_turned_on_and_off_again_under_a_running_origin() -> Result<()> {
    let app = App::start_on_server(Server::NoGtids).await?;
    let (edge, pool) = (app.edge.api.clone(), app.stack.mysql.pool.clone());
    app.run_sql("SET GLOBAL enforce_gtid_consistency = ON").await?;
    run_under_load(&edge, &pool, async {
        for (mode, expects_rebuild) in [
            ("OFF_PERMISSIVE", false),
            ("ON_PERMISSIVE", false),
            ("ON", true),
            ("ON_PERMISSIVE", true),
            ("OFF_PERMISSIVE", false),
        ] {
            let generation = app.get_generation().await;
            app.run_sql(&format!("SET GLOBAL gtid_mode = {mode}")).await?;
            app.wait_for_recovery(mode).await?;
            assert_eq!(app.get_generation().await != generation, expects_rebuild, "{mode}");
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn rows_from_a_time_without_gtids_that_no_leader_saw_are_found() -> Result<()> {
    let stack = start_servers_on(Server::Gtids, &[]).await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    assert_eq!(origin.internal.send("PATCH", "/users/1", json!({"name": "new"})).await?.status, 200);
    origin.process.stop().await?;
    stack.mysql.run_sql(&build_anonymous_insert(777)).await?;
    // As after a crash, the previous leader's lock blocks the next leader.
    stack.redis.run_command::<()>(&format!("SET {LEADER_KEYS}:lock 3:0 EX 3")).await?;
    origin.restart().await?;
    let is_protected = async || {
        let is_protected = origin.is_protected().await;
        assert_eq!(origin.public.get("/users/777").await.unwrap().status, 200);
        is_protected
    };
    wait_until(TIMEOUT, is_protected).await?;
    assert!(origin.process.read_log().contains("history may differ"));
    Ok(())
}

#[tokio::test]
async fn rows_from_a_time_without_gtids_are_found_while_the_leader_is_stalled() -> Result<()> {
    let app = App::start_on_server(Server::Gtids).await?;
    let generation = app.get_generation().await;
    app.run_sql("FLUSH BINARY LOGS").await?;
    app.wait_for_replication().await?;
    assert_eq!(app.get_generation().await, generation, "a rotation alone costs no rebuild");

    let follower = app.stack.start_origin(&build_users_config()).await?;
    let leader_stall = app.proxy.block(Traffic::Binlog, "");
    app.run_sql(&build_anonymous_insert(777)).await?;
    assert_eq!(follower.public.get("/users/777").await?.status, 200);
    drop(leader_stall);
    app.wait_for_rebuild(&generation).await?;
    assert_eq!(app.get("/users/777").await?.status, 200);
    Ok(())
}

/// Builds SQL that disables GTIDs, inserts user `id`, and enables them again.
fn build_anonymous_insert(id: u64) -> String {
    let format_set_mode = |mode| format!("SET GLOBAL gtid_mode = {mode};");
    let insert = format!("INSERT INTO users VALUES ({id}, '', NULL);");
    [
        format_set_mode("ON_PERMISSIVE"),
        format_set_mode("OFF_PERMISSIVE"),
        insert,
        format_set_mode("ON_PERMISSIVE"),
        format_set_mode("ON"),
    ]
    .concat()
}

#[tokio::test]
async fn the_leader_progresses_while_the_server_always_reports_an_ongoing_transaction() -> Result<()> {
    let app = App::start_on_server(Server::NoGtids).await?;
    let mut open_session = app.stack.mysql.open_session().await?;
    execute(&mut open_session, "SET gtid_next = 'ANONYMOUS'; BEGIN").await?;
    assert_eq!(app.stack.mysql.get_status("Ongoing_anonymous_transaction_count").await?, 1);
    app.warm_cache("/users/1").await?;
    app.run_sql("UPDATE users SET name = 'new' WHERE id = 1").await?;
    // Only the transaction that follows it, in the next file, proves that this one has finished.
    app.run_sql("FLUSH BINARY LOGS; INSERT INTO users (name) VALUES ('later')").await?;
    let is_invalidated = async || {
        app.stack.redis.list_keys(&format!("{ROW_KEYS}:users:1")).await.is_ok_and(|keys| keys.is_empty())
    };
    let check_or_commit =
        async || is_invalidated().await || app.run_sql("INSERT INTO users (name) VALUES ('')").await.is_err();
    wait_until(TIMEOUT, check_or_commit).await?;
    assert!(is_invalidated().await);
    Ok(())
}

#[tokio::test]
async fn unordered_commits_are_rejected_only_without_gtids() -> Result<()> {
    let stack = start_servers_on(Server::NoGtids, &["--binlog-order-commits=OFF"]).await?;
    assert_output(&stack.install(USERS_CONFIG)?, "serve", 2, &["SET PERSIST binlog_order_commits = ON;"])
        .await?;
    let stack = start_servers_on(Server::Gtids, &["--binlog-order-commits=OFF"]).await?;
    assert_output(&stack.install(USERS_CONFIG)?, "doctor", 0, &[]).await.map(drop)
}

/// Runs the page's SQL and shell blocks from the account creation on, with this test's ports.
#[tokio::test]
async fn getting_started_works_verbatim() -> Result<()> {
    let stack = Stack::start_on(Server::NoGtids, get_binary_path(), Topology::Single, &[]).await?;
    stack.mysql.create_users(3).await?;
    let page = std::fs::read_to_string(xtask::tools::get_workspace_root().join("docs/getting-started.md"))?;
    let extract_code_blocks = |language: &str| {
        let opening = format!("```{language}\n");
        page.split(&opening)
            .skip(1)
            .map(|rest| rest.split("```").next().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    stack.mysql.run_sql(&extract_code_blocks("sql")[0]).await?;

    let [_install, init, doctor, serve, request, open] = &extract_code_blocks("sh")[..] else {
        panic!("getting-started.md must have six shell blocks")
    };
    let ports = [
        (3306, stack.mysql.port),
        (6379, stack.redis.nodes[0].port),
        (8080, find_free_port()),
        (8081, find_free_port()),
    ];
    let with_ports = |text: String| {
        ports.iter().fold(text, |text, (default_port, test_port)| {
            text.replace(&format!("1:{default_port}"), &format!("1:{test_port}"))
        })
    };
    let [.., (_, public), (_, internal)] = ports;
    let listen = format!("sed -i 's/:8080/:{public}/; s/:8081/:{internal}/' nullgate.toml\n");
    let publish = "sed -i 's/^public = false/public = true/' nullgate.toml\n";
    let script = with_ports(
        ["set -e; trap 'kill $(jobs -p)' EXIT\n", init, &listen, doctor, serve, request, publish, open]
            .concat(),
    );
    let directory = tempfile::tempdir()?;
    let path = format!("{}:{}", get_binary_path().parent().unwrap().display(), std::env::var("PATH")?);
    let mut shell = tokio::process::Command::new("bash");
    let output = shell.args(["-c", &script]).env("PATH", path).current_dir(&directory).output().await?;
    let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert!(output.status.success() && printed.contains("hit; detail=filter"), "{printed}");
    assert_eq!(printed.matches(r#"{"id":1,"name":"user 1"}"#).count(), 2, "{printed}");
    Ok(())
}
