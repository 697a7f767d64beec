//! Logged changes and no-op statements cause neither a rebuild nor an alert.

use super::*;

async fn assert_no_mismatch(origin: &Origin, generation: &serde_json::Value, context: &str) -> Result<()> {
    let status = origin.get_resource_status("users").await;
    assert_eq!(
        (count_mismatches(origin, "").await?, &status["filter"]["generation"]),
        (0.0, generation),
        "{context}\n{}",
        origin.process.read_log()
    );
    Ok(())
}

#[tokio::test]
async fn cascades_rollbacks_long_transactions_and_logged_ddl_report_no_mismatch() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let schema = "CREATE TABLE teams (id INT PRIMARY KEY); INSERT INTO teams VALUES (1), (2); \
        ALTER TABLE users ADD UNIQUE (email), ADD team INT, ADD FOREIGN KEY (team) REFERENCES teams (id) ON DELETE CASCADE; \
        UPDATE users SET team = 1 WHERE id <= 5";
    stack.mysql.run_sql(schema).await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let generation = origin.get_resource_status("users").await["filter"]["generation"].clone();
    let format_insert = |id: u64| format!("INSERT INTO users (id, name) VALUES ({id}, '')");
    for statements in [
        "DELETE FROM teams WHERE id = 1".to_owned(),
        format!("BEGIN; {}; DO SLEEP(1.2); ROLLBACK", format_insert(301)),
        format!("BEGIN; DELETE FROM teams; SAVEPOINT s; {}; ROLLBACK TO s; COMMIT", format_insert(302)),
        "INSERT IGNORE INTO users (name, email) VALUES ('', 'user7@example.com')".to_owned(),
        format!(
            "BEGIN; {}; UPDATE users SET name = 'slow' WHERE id = 9; DO SLEEP(2.5); COMMIT",
            format_insert(400)
        ),
        format!(
            "XA START 'x'; {}; XA END 'x'; XA PREPARE 'x'; DO SLEEP(1.2); XA COMMIT 'x'",
            format_insert(401)
        ),
        "ALTER TABLE users ADD note TEXT FIRST; ALTER TABLE users ADD INDEX (name)".to_owned(),
        "OPTIMIZE TABLE teams, users".to_owned(),
    ] {
        origin.public.flood(2, format_user_paths(1..=20)).await?;
        stack.mysql.run_sql(&statements).await?;
        wait_until_audited(&stack, &origin).await?;
        assert_no_mismatch(&origin, &generation, &statements).await?;
    }
    Ok(())
}

#[tokio::test]
async fn rows_that_change_during_a_comparison_report_no_mismatch() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin =
        stack.start_origin(&format!("{HIGH_RATE_LIMIT_CONFIG}{USERS_CONFIG}filter = 'exact'")).await?;
    let generation = origin.get_resource_status("users").await["filter"]["generation"].clone();
    let mutate_row = async |id: u64| {
        let mut session = stack.mysql.open_session().await?;
        for number in 0..100_000 {
            for statement in [
                format!("REPLACE INTO users VALUES ({id}, '{number}', NULL)"),
                format!("UPDATE users SET name = 'updated' WHERE id = {id}"),
                format!("DELETE FROM users WHERE id = {id}"),
            ] {
                execute(&mut session, &statement).await?;
                origin.public.get(format!("/users/{id}")).await?;
            }
        }
        anyhow::Ok(())
    };
    let verify = async {
        for _ in 0..6 {
            assert_output(&origin.installation, "verify", 0, &["users: ok"]).await?;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        verified = verify => verified?,
        result = futures_util::future::try_join_all((301..=304).map(mutate_row)) => panic!("{result:?}"),
    }
    assert_no_mismatch(&origin, &generation, "churn").await
}

#[tokio::test]
async fn a_table_that_has_not_changed_is_not_read() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(LARGE_ROW_COUNT).await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    // Counts fetched rows instead of locks, since reading a table's definition also takes a read lock.
    let fetch_count = "SELECT COUNT_FETCH FROM performance_schema.table_io_waits_summary_by_table \
        WHERE OBJECT_SCHEMA = 'app' AND OBJECT_NAME = 'users'";
    let after_build = stack.mysql.query_text(fetch_count).await?;
    assert_ne!(after_build, "0");
    wait_until_audited(&stack, &origin).await?;
    origin.process.stop().await?;
    origin.restart().await?;
    wait_until_audited(&stack, &origin).await?;
    assert_eq!(stack.mysql.query_text(fetch_count).await?, after_build);
    Ok(())
}
