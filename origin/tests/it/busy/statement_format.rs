//! Statement-format writes, for which the binlog omits the effects of triggers, views and functions.

use super::*;

const SCHEMA: &str = "SET GLOBAL log_bin_trust_function_creators = ON; CREATE DATABASE other; \
    CREATE TABLE other.users (id INT); CREATE TABLE other.log (id INT); \
    CREATE TRIGGER other.copy AFTER INSERT ON other.log FOR EACH ROW INSERT INTO users VALUES (NEW.id); \
    CREATE USER gate; GRANT SELECT ON app.* TO gate; GRANT REPLICATION SLAVE, REPLICATION CLIENT /*M! , SLAVE MONITOR */ ON *.* TO gate";
/// Writes to unserved tables. The second statement is the one that `pt-table-checksum` sends.
const UNRELATED_WRITES: &str = "INSERT INTO other.log VALUES (1); \
    REPLACE INTO `other`.`users` (id) SELECT COALESCE(BIT_XOR(CRC32(CONCAT_WS('#', `id`, `name`))) % 9, 0) \
    FROM `app`.`users` FORCE INDEX(`PRIMARY`); UPDATE other.users SET id = 2; DELETE FROM other.users WHERE id = 2";

fn format_grant(stack: &Stack) -> String {
    format!(
        "GRANT TRIGGER, SHOW VIEW, {} ON *.* TO 'gate'@'%';",
        stack.mysql.server.select_variant("SHOW_ROUTINE", "SELECT")
    )
}

async fn run_in_statement_format(stack: &Stack, statements: &str) -> Result<()> {
    stack.mysql.run_sql(&format!("SET binlog_format = STATEMENT; {statements}")).await.map(drop)
}

/// Starts an origin whose account can only read `app` and the binlog.
async fn start_origin(stack: &Stack, port: u16) -> Result<Origin> {
    let url = xtask::mysql::format_url(port).replace("root", "gate");
    let origin = Origin::start(
        stack
            .install(&(build_users_config() + &build_tokens_config().replace("writable", "#")))?
            .with_variable("NULLGATE_MYSQL_URL", &url),
    )
    .await?;
    origin.wait_until_protected().await?;
    Ok(origin)
}

#[tokio::test]
async fn doctor_prints_the_grant_with_which_unrelated_statements_cost_no_rebuild() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack
        .mysql
        .run_sql(&format!("{SCHEMA}; {TOKENS_TABLE}; GRANT INSERT, UPDATE, DELETE ON app.users TO gate"))
        .await?;
    let mut origin = start_origin(&stack, stack.mysql.port).await?;
    assert_output(
        &origin.installation,
        "doctor",
        0,
        &["note  writes in statement format", &format_grant(&stack)],
    )
    .await?;
    run_in_statement_format(&stack, UNRELATED_WRITES).await?;
    wait_for_replication(&origin, ABSENT_USER).await?;
    assert_ne!(
        get_build_count(&origin, "users").await,
        1,
        "without the grant, the triggers of `other.log` are unknown"
    );

    // The running replicator detects the new grant.
    stack.mysql.run_sql(&format_grant(&stack)).await?;
    assert_output(&origin.installation, "doctor", 0, &["ok    writes in statement format"]).await?;
    let is_generation_preserved = async || {
        let before = get_generation(&origin, "users").await;
        run_in_statement_format(&stack, UNRELATED_WRITES).await.unwrap();
        wait_for_replication(&origin, ABSENT_USER).await.unwrap();
        get_generation(&origin, "users").await == before
    };
    wait_until(TIMEOUT, is_generation_preserved).await?;

    let before = get_generation(&origin, "users").await;
    origin.process.stop().await?;
    run_in_statement_format(&stack, UNRELATED_WRITES).await?;
    origin.restart().await?;
    wait_for_replication(&origin, ABSENT_USER).await?;
    assert_eq!(
        get_generation(&origin, "users").await,
        before,
        "statements logged before the restart must cause no rebuild"
    );
    Ok(())
}

#[tokio::test]
async fn a_statement_that_reaches_a_served_table_by_any_path_hides_no_row() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack
        .mysql
        .run_sql(&format!(
            "{SCHEMA}; {TOKENS_TABLE}; {} GRANT SELECT ON other.* TO gate",
            format_grant(&stack)
        ))
        .await?;
    let proxy = Proxy::start(stack.mysql.port).await?;
    let origin = start_origin(&stack, proxy.port).await?;
    let insert = "INSERT INTO app.users VALUES (NEW.id, '', NULL)";
    let write_paths = [
        (String::new(), "INSERT INTO app.users VALUES (ID, '', NULL)"),
        (
            "CREATE VIEW other.people AS SELECT id, name FROM app.users".to_owned(),
            "INSERT INTO other.people VALUES (ID, '')",
        ),
        (
            format!(
                "CREATE FUNCTION other.more(n INT) RETURNS INT BEGIN {}; RETURN n; END",
                insert.replace("NEW.id", "n")
            ),
            "DO other.more(ID)",
        ),
        (String::new(), "USE other; UPDATE users SET id = more(ID) LIMIT 1"),
        (
            format!("CREATE TRIGGER other.onward AFTER INSERT ON other.users FOR EACH ROW {insert}"),
            "INSERT INTO other.log VALUES (ID)",
        ),
        ("RENAME TABLE other.log TO other.journal".to_owned(), "INSERT INTO other.journal VALUES (ID)"),
    ];
    run_in_statement_format(&stack, UNRELATED_WRITES).await?;
    run_in_statement_format(&stack, "INSERT INTO other.log VALUES (1)").await?;
    for (id, (definition, statement)) in (1_000..).zip(write_paths) {
        stack.mysql.run_sql(&format!("DO 0; {definition}")).await?;
        wait_for_replication(&origin, ABSENT_USER).await?;
        run_in_statement_format(&stack, &statement.replace("ID", &id.to_string())).await?;
        assert_eq!(origin.public.get(format!("/users/{id}")).await?.status, 200, "{statement}");
        wait_for_replication(&origin, ABSENT_USER).await?;
    }
    assert_eq!(get_build_count(&origin, "tokens").await, 1, "{}", origin.process.read_log());

    // The replicator reads this statement only after the trigger is dropped.
    let binlog_block = proxy.block(Traffic::Binlog, "");
    let transient_trigger = format!(
        "CREATE TABLE other.brief (id INT); CREATE TRIGGER other.once AFTER INSERT ON other.brief FOR EACH ROW {insert}"
    );
    run_in_statement_format(
        &stack,
        &format!("{transient_trigger}; INSERT INTO other.brief VALUES (2000); DROP TRIGGER other.once"),
    )
    .await?;
    drop(binlog_block);
    assert_eq!(origin.public.get("/users/2000").await?.status, 200);
    wait_for_replication(&origin, ABSENT_USER).await?;
    assert_eq!(origin.public.get("/users/2000").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn a_trigger_that_is_loaded_with_the_binlog_off_is_found_once_a_write_may_have_run_it() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql(SCHEMA).await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let insert = "INSERT INTO app.users VALUES (NEW.id, '', NULL)";
    let unlogged = format!(
        "SET sql_log_bin = 0; CREATE TRIGGER other.onward AFTER INSERT ON other.users FOR EACH ROW {insert}"
    );
    stack.mysql.run_sql(&unlogged).await?;
    run_in_statement_format(&stack, "INSERT INTO other.users VALUES (1000)").await?;
    wait_until(TIMEOUT, async || origin.process.read_log().contains("changed without a binlog event"))
        .await?;
    wait_for_replication(&origin, ABSENT_USER).await?;
    assert_eq!(origin.public.get("/users/1000").await?.status, 200);
    run_in_statement_format(&stack, "INSERT INTO other.users VALUES (1001)").await?;
    assert_eq!(origin.public.get("/users/1001").await?.status, 200);
    Ok(())
}
