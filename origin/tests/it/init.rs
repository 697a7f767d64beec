//! `nullgate init`.

use crate::app::*;

fn install_without_config(stack: &Stack, account: &str) -> Result<Installation> {
    Ok(Installation::empty(get_binary_path())?
        .with_variable("NULLGATE_MYSQL_URL", &format!("mysql://{account}@127.0.0.1:{}/app", stack.mysql.port))
        .with_variable("NULLGATE_REDIS_URL", &xtask::redis::format_url(stack.redis.nodes[0].port)))
}

#[tokio::test]
async fn init_writes_a_config_that_serves_and_exposes_nothing() -> Result<()> {
    let stack = Stack::start(get_binary_path(), Topology::Single, &[]).await?;
    stack.mysql.create_users(ROWS).await?;
    let schema = "ALTER TABLE users ADD password_hash TEXT, ADD resetToken TEXT, ADD api_key TEXT, ADD deleted_at DATETIME; \
        CREATE TABLE `order \n\"items\"` (id BIGINT PRIMARY KEY); INSERT INTO `order \n\"items\"` VALUES (1), (1 << 60); \
        CREATE TABLE status (id CHAR(36) PRIMARY KEY); CREATE TABLE sessions (token CHAR(32) PRIMARY KEY); CREATE TABLE log (line TEXT); \
        CREATE USER gate IDENTIFIED BY 'hunter2'; GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT /*M! , SLAVE MONITOR */ ON *.* TO gate";
    stack.mysql.run_sql(schema).await?;
    let installation = install_without_config(&stack, "gate:hunter2")?;
    assert_output(&installation, "init usres", 2, &["`usres` does not exist"]).await?;
    assert_output(
        &installation,
        "init",
        0,
        &["skipped: table `log`", "skipped: table `sessions`", "3 private"],
    )
    .await?;
    let config = std::fs::read_to_string(installation.get_config_path())?;
    assert!(!config.contains("hunter2") && config.matches("filter = \"exact\"").count() == 1, "{config}");
    assert_output(&installation, "init", 2, &["already exists"]).await?;
    assert_output(&installation, "doctor", 0, &[]).await?;

    let origin = Origin::start(installation).await?;
    let row = json!({"id": 1, "name": "user 1"});
    assert_eq!(origin.internal.get("/users/1").await?.json(), row);
    assert_eq!(origin.public.get("/users/1").await?.status, 404);
    assert_eq!(origin.internal.send("DELETE", "/users/1", "").await?.status, 405);
    Ok(())
}

#[tokio::test]
async fn each_table_is_skipped_for_its_own_reason_and_few_columns_are_served() -> Result<()> {
    let stack = start_servers().await?;
    let schema = "CREATE TABLE wp_options (option_id SERIAL, option_name VARCHAR(191), option_value TEXT); \
        CREATE TABLE members (id SERIAL, name TEXT, user_email TEXT, phone TEXT, address TEXT, note TEXT, delete_status TINYINT); \
        CREATE TABLE links (a INT, b INT, PRIMARY KEY (a, b)); CREATE TABLE log (line TEXT); CREATE TABLE days (day DATE PRIMARY KEY); \
        CREATE TABLE sessions (token CHAR(32) PRIMARY KEY); CREATE TABLE old (line TEXT) ENGINE = MyISAM; CREATE VIEW one AS SELECT 1";
    stack.mysql.run_sql(schema).await?;
    let installation = install_without_config(&stack, "root")?;
    let reasons = [
        "`links` can't be served: its key spans columns",
        "`log` can't be served: it has no primary key",
        "`days` can't be served: the key `day` is date",
        "`sessions` can't be served: its unique column `token` may be a secret",
        "`old` can't be served: its engine, MyISAM",
        "`one` can't be served: it is a view",
    ];
    assert_output(&installation, "init", 0, &reasons).await?;
    let config = std::fs::read_to_string(installation.get_config_path())?;
    for line in [
        r#"    # "option_value",  # may hold anything, secrets too"#,
        r#"    # "user_email",  # may be personal data"#,
        r#"    # "phone",  # may be personal data"#,
        r#"    # "address",  # may be personal data"#,
        r#"    # "note","#,
        r#"    "name","#,
        r#"# soft_delete = "delete_status"  # rows marked in this column count as missing"#,
    ] {
        assert!(config.lines().any(|written| written == line), "{line}:\n{config}");
    }
    Ok(())
}

#[tokio::test]
async fn a_table_is_added_to_a_file_preserving_its_bom_and_line_endings() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql("CREATE TABLE orders (id SERIAL)").await?;
    let installation = stack.install(&USERS_CONFIG.replace("resources.users", "resources.orders"))?;
    let plain = std::fs::read_to_string(installation.get_config_path())?;
    let saved = format!("\u{feff}{}# with no line end", plain.replace('\n', "\r\n"));
    std::fs::write(installation.get_config_path(), &saved)?;

    assert_output(&installation, "init orders users", 2, &["already has the table `users`"]).await?;
    assert_output(&installation, "init ordrs", 2, &["Did you mean `orders`?"]).await?;
    assert_output(&installation, "init orders", 0, &["Added 1 private"]).await?;
    let config = std::fs::read_to_string(installation.get_config_path())?;
    assert!(
        config.starts_with(&saved) && config.matches('\n').count() == config.matches("\r\n").count(),
        "{config}"
    );
    assert_output(&installation, "doctor", 0, &["ok    resource `orders`", "ok    resource `table1_orders`"])
        .await
        .map(drop)
}
