//! Starting and reloading during an outage.

use super::*;

#[tokio::test]
async fn an_origin_starts_and_reloads_without_a_table_and_recovers() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let config = add_other_resource(&stack).await?;
    stack.mysql.run_sql("RENAME TABLE others TO elsewhere").await?;
    let mut origin = Origin::start(stack.install(&config)?).await?;
    assert_users_protected(&stack, &origin).await?;
    assert!(origin.is_ready().await);
    assert_eq!(origin.public.get("/others/1").await?.status, 503);
    let cause = "`app`.`others` does not exist";
    assert!(origin.process.read_log().contains(cause));
    assert_output(&origin.installation, "status", 1, &["`others` has no filter", cause]).await?;
    assert_output(&origin.installation, "doctor", 1, &["FAIL  resource `others`", cause]).await?;
    assert_output(&origin.installation, "publish users", 0, &[]).await?;
    assert!(origin.reload(|config| config).await?.contains("reloaded"));
    let log = origin.reload(|config| config.replace(r#"table = "users""#, r#"table = "usres""#)).await?;
    assert!(log.contains("keeping the old configuration") && log.contains("Did you mean `users`?"), "{log}");

    stack.mysql.run_sql("RENAME TABLE elsewhere TO others").await?;
    origin.wait_until_protected().await?;
    assert_eq!(origin.public.get("/others/1").await?.status, 200);
    wait_for_replication(&origin, ABSENT_OTHER).await
}

#[tokio::test]
async fn an_origin_starts_without_a_cascading_parent_and_recovers() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let child = "SET foreign_key_checks = 0; \
        CREATE TABLE orders (id SERIAL, shop INT, FOREIGN KEY (shop) REFERENCES shops (id) ON DELETE CASCADE)";
    stack.mysql.run_sql(child).await?;
    let config = build_users_config() + &format_resource("orders", "orders", "id", &["id"], "");
    let origin = Origin::start(stack.install(&config)?).await?;
    assert_users_protected(&stack, &origin).await?;
    assert_output(&origin.installation, "status", 1, &["`app`.`shops` does not exist"]).await?;
    stack.mysql.run_sql("CREATE TABLE shops (id INT PRIMARY KEY)").await?;
    wait_for_replication(&origin, "/orders/1").await
}

#[tokio::test]
async fn an_origin_starts_and_reloads_without_redis_and_recovers() -> Result<()> {
    let mut stack = start_single_redis_with_users().await?;
    stack.redis.nodes[0].process.kill();
    let mut origin = Origin::start(stack.install(&build_users_config())?).await?;
    for (path, status) in [("/users/1", 200), (ABSENT_USER, 404)] {
        let reply = origin.public.get(path).await?;
        assert_eq!((reply.status, reply.get_responder().as_str()), (status, "origin mysql"));
    }
    assert!(origin.is_ready().await);
    assert_output(&origin.installation, "status", 1, &["Redis is down"]).await?;
    assert_output(&origin.installation, "doctor", 1, &["FAIL  Redis connection"]).await?;
    assert_output(&origin.installation, "publish", 2, &["Redis is unreachable"]).await?;
    assert!(origin.reload(|config| config).await?.contains("reloaded"));
    // Each background task has its own throttle.
    let has_each_warning = async || {
        let log = origin.process.read_log();
        log.contains("can't announce this origin's") && log.contains("can't share rate-limit counts")
    };
    wait_until(std::time::Duration::from_secs(4), has_each_warning).await?;

    stack.redis.restart().await?;
    origin.wait_until_protected().await?;
    assert_users_protected(&stack, &origin).await?;
    warm_cache(&origin, "/users/1").await.map(drop)
}

#[tokio::test]
async fn the_binlog_connection_authenticates_with_an_empty_password_cache() -> Result<()> {
    // At this verbosity, MySQL logs each failed login.
    let stack = start_servers_on(Server::Gtids, &["--log-error-verbosity=3"]).await?;
    // The greeting names another plugin than the account's, so the client must switch.
    let proxy = Proxy::start(stack.mysql.port).await?;
    let _greeting = proxy.rewrite(Traffic::Replies, "\0caching_sha2_password", "\0mysql_native_password");
    let account =
        "CREATE USER gate IDENTIFIED WITH caching_sha2_password BY 'secret'; GRANT ALL ON *.* TO gate";
    stack.mysql.run_sql(account).await?;
    for ssl_mode in ["disabled", "required"] {
        let url = format!("mysql://gate:secret@127.0.0.1:{}/app?ssl-mode={ssl_mode}", proxy.port);
        let installation = stack.install(&build_users_config())?.with_variable("NULLGATE_MYSQL_URL", &url);
        let mut origin = Origin::start(installation).await?;
        wait_for_replication(&origin, ABSENT_USER).await?;
        stack.mysql.run_sql("SET sql_log_bin = 0; FLUSH PRIVILEGES").await?;
        assert!(stack.mysql.kill_statements("Binlog Dump").await? > 0);
        assert_users_protected(&stack, &origin).await?;
        let log = stack.mysql.process.read_log();
        assert!(!log.contains("Access denied"), "{log}");
        origin.process.stop().await?;
    }
    Ok(())
}
