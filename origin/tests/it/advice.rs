//! The diagnostics of `doctor`, and whether the fixes that it prints work verbatim.

use crate::app::*;

/// Runs the statements that a command printed as its fix.
async fn apply_fixes(mysql: &Mysql, output: &str) -> Result<()> {
    let statements: Vec<_> = output.lines().map(str::trim).filter(|line| line.ends_with(';')).collect();
    assert!(!statements.is_empty(), "no fix in:\n{output}");
    mysql.run_sql(&statements.concat()).await.map(drop)
}

#[tokio::test]
async fn a_server_without_a_row_binlog_is_fixed_by_the_statements_that_serve_prints() -> Result<()> {
    let server = Server::from_env()?;
    let stack = start_servers_on(server, &["--binlog-format=MIXED"]).await?;
    let output =
        assert_output(&stack.install(USERS_CONFIG)?, "serve", 2, &["binlog_format is MIXED"]).await?;
    assert!(!output.contains("gtid"), "{output}");
    apply_fixes(&stack.mysql, &output).await?;
    assert_eq!(stack.start_origin(USERS_CONFIG).await?.public.get("/users/1").await?.status, 200);

    for (flag, expected_message) in
        [("--skip-log-bin", "binlog is off"), ("--binlog-ignore-db=app", "filters its binlog")]
    {
        assert_output(
            &start_servers_on(server, &[flag]).await?.install(USERS_CONFIG)?,
            "serve",
            2,
            &[expected_message],
        )
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_table_that_can_not_be_served_safely_is_rejected_by_name() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let cases = [
        ("TABLE t0 (k INT, INDEX (k))", "", "no unique index"),
        ("TABLE t1 (k INT, j INT, PRIMARY KEY (k, j))", "", "no unique index"),
        ("TABLE t2 (k VARCHAR(99), UNIQUE (k(9)))", "", "covers the whole value"),
        ("TABLE t3 (k INT PRIMARY KEY) ENGINE = MyISAM", "", "MyISAM"),
        ("VIEW t4 AS SELECT id AS k FROM users", "", "is a view"),
        ("TABLE t5 (k DATE PRIMARY KEY)", "", "is date"),
        ("TABLE t6 (k VARCHAR(9) CHARACTER SET gbk PRIMARY KEY)", "", "in gbk"),
        ("TABLE t7 (j INT, k INT AS (j + 1) UNIQUE)", "", "virtual"),
        ("TABLE t8 (k CHAR(9) PRIMARY KEY)", "filter = \"exact\"", "needs an integer key"),
        ("TABLE t9 (k INT PRIMARY KEY, j TEXT)", "soft_delete = \"j\"", "`soft_delete`"),
        ("TABLE t10 (j INT PRIMARY KEY)", "", "no column `k`, only j"),
        ("TABLE other (k INT)", "", "does not exist"),
    ];
    let mut config = String::new();
    for (index, (definition, settings, _)) in cases.iter().enumerate() {
        stack.mysql.run_sql(&format!("CREATE {definition}")).await?;
        config += &format_resource(&format!("t{index}"), &format!("t{index}"), "k", &["k"], settings);
    }
    let output = assert_output(&stack.install(&config)?, "serve", 2, &[]).await?;
    for (index, (.., reason)) in cases.iter().enumerate() {
        assert!(
            output.lines().any(|line| line.contains(&format!("table `t{index}`")) && line.contains(reason)),
            "{reason}:\n{output}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn doctor_leads_to_a_least_privilege_account_that_works() -> Result<()> {
    let stack = start_servers().await?;
    let schema = "CREATE TABLE teams (id INT PRIMARY KEY); INSERT INTO teams VALUES (1); \
        CREATE TABLE users (id SERIAL, name TEXT, email TEXT, team INT DEFAULT 1, FOREIGN KEY (team) REFERENCES teams (id) ON DELETE CASCADE); \
        CREATE USER gate IDENTIFIED BY 'p@ss/word'; GRANT SELECT (id, name, email) ON users TO gate";
    stack.mysql.run_sql(schema).await?;
    stack.redis.run_on_primaries("CONFIG SET maxmemory-policy allkeys-lru").await?;
    let url = format!("mysql://gate:p%40ss%2Fword@127.0.0.1:{}/app?ssl-mode=disabled", stack.mysql.port);
    let installation = stack.install(USERS_CONFIG)?.with_variable("NULLGATE_MYSQL_URL", &url);

    // The column without a grant has a cascade, which references the table without a grant.
    for fixes in [
        &["GRANT REPLICATION SLAVE", "GRANT SELECT ON `app`.`users`", "volatile-lru"][..],
        &["GRANT SELECT ON `app`.`teams`"],
    ] {
        apply_fixes(&stack.mysql, &assert_output(&installation, "doctor", 1, fixes).await?).await?;
    }
    stack.redis.run_on_primaries("CONFIG SET maxmemory-policy volatile-lru").await?;
    apply_fixes(
        &stack.mysql,
        &assert_output(&installation, "doctor", 1, &["GRANT INSERT, UPDATE, DELETE"]).await?,
    )
    .await?;
    assert_output(&installation, "doctor", 0, &["ok    resource `users`"]).await?;

    let origin = Origin::start(installation).await?;
    origin.wait_until_protected().await?;
    assert_eq!(origin.internal.send("POST", "/users", json!({"name": "new"})).await?.status, 201);
    assert_eq!(origin.public.get("/users/1").await?.status, 200);
    stack.mysql.run_sql("DELETE FROM teams").await?;
    wait_until(std::time::Duration::from_secs(5), async || {
        origin.public.get("/users/1").await.is_ok_and(|reply| reply.status == 404)
    })
    .await
    .map(drop)
}

#[tokio::test]
async fn table_advice_adds_no_unique_index_and_no_grant_for_a_typo() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let schema = "CREATE TABLE wp_posts (ID SERIAL, post_name VARCHAR(200) NOT NULL DEFAULT '', post_title TEXT, KEY (post_name(191))); \
        CREATE USER wide, narrow; GRANT SELECT ON app.* TO wide; GRANT SELECT ON users TO narrow; \
        GRANT REPLICATION SLAVE, REPLICATION CLIENT /*M! , SLAVE MONITOR */ ON *.* TO wide, narrow";
    stack.mysql.run_sql(schema).await?;
    let run_doctor = async |account: &str, config: &str, phrase: &str| {
        let url = xtask::mysql::format_url(stack.mysql.port).replace("root", account);
        assert_output(
            &stack.install(config)?.with_variable("NULLGATE_MYSQL_URL", &url),
            "doctor",
            1,
            &[phrase],
        )
        .await
    };
    let format_config = |table, key| format_resource("posts", table, key, &["ID"], "");

    let output = run_doctor("wide", &format_config("wp_posts", "post_name"), "add `guards`").await?;
    assert!(!output.contains("ADD UNIQUE"), "{output}");
    for (account, table, phrase) in [
        ("wide", "wp_psots", "`wp_psots` does not exist. Did you mean `wp_posts`?"),
        ("wide", "posts", "Did you mean `wp_posts`?"),
        ("wide", "invoices", "`invoices` does not exist\n"),
        ("narrow", "Usres", "Did you mean `users`?"),
    ] {
        let output = run_doctor(account, &format_config(table, "ID"), phrase).await?;
        assert!(!output.contains("GRANT SELECT"), "{output}");
    }
    run_doctor(
        "narrow",
        &format_config("wp_posts", "ID"),
        "GRANT SELECT ON `app`.`wp_posts` TO 'narrow'@'%';",
    )
    .await?;

    let guard = "[resources.titles]\ntable = 'wp_posts'\nkey = 'post_title'\nguards = ['/{post_title}']";
    let output = run_doctor("root", guard, "LOCK = NONE").await?;
    apply_fixes(&stack.mysql, &output).await?;
    assert_output(&stack.install(guard)?, "doctor", 0, &[]).await.map(drop)
}

#[tokio::test]
async fn rds_is_detected_and_doctor_advises_binlog_retention() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let proxy = Proxy::start(stack.mysql.port).await?;
    let data_directory = stack.mysql.query_text("@@datadir").await?;
    let _rds_rewrite = proxy.rewrite(
        Traffic::Replies,
        &data_directory,
        format!("{:/<1$}", "/rdsdbdata", data_directory.len()),
    );
    let installation = stack
        .install(USERS_CONFIG)?
        .with_variable("NULLGATE_MYSQL_URL", &xtask::mysql::format_url(proxy.port));
    let settings = "CREATE TABLE mysql.rds_configuration (name TEXT, value TEXT); \
        INSERT INTO mysql.rds_configuration VALUES ('binlog retention hours', NULL)";
    stack.mysql.run_sql(settings).await?;
    assert_output(
        &installation,
        "doctor",
        1,
        &["warn  MySQL binlog retention", "CALL mysql.rds_set_configuration"],
    )
    .await?;
    stack.mysql.run_sql("UPDATE mysql.rds_configuration SET value = '24'").await?;
    assert_output(&installation, "doctor", 0, &["ok    MySQL binlog retention"]).await?;
    stack.mysql.run_sql("SET GLOBAL binlog_format = 'MIXED'").await?;
    assert_output(
        &installation,
        "doctor",
        1,
        &["`binlog_format` to ROW in the instance's DB parameter group"],
    )
    .await
    .map(drop)
}

#[tokio::test]
async fn a_redis_that_hides_its_shards_is_rejected() -> Result<()> {
    let stack = add_users(Stack::start(get_binary_path(), Topology::Cluster, &[]).await?).await?;
    let proxy = Proxy::start(stack.redis.nodes[0].port).await?;
    let _standalone_rewrite = proxy.rewrite(Traffic::Replies, "cluster_enabled:1", "cluster_enabled:0");
    let installation = stack
        .install(USERS_CONFIG)?
        .with_variable("NULLGATE_REDIS_URL", &xtask::redis::format_url(proxy.port));
    assert_output(&installation, "doctor", 1, &["FAIL  Redis connection", "sharded behind one address"])
        .await?;
    assert_output(&installation, "serve", 2, &["OSS Cluster API"]).await.map(drop)
}
