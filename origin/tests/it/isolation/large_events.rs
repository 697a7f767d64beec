//! Transactions and rows that are larger than an origin's memory.

use super::*;

const MEGABYTE: u64 = 1_000_000;

/// Runs `work`, waits until `origin` has read what it committed, and returns the growth of its peak memory in MB.
async fn measure_memory_growth(origin: &Origin, work: impl Future<Output = Result<()>>) -> Result<u64> {
    origin.process.reset_peak_memory()?;
    let initial_bytes = origin.process.get_peak_memory()?;
    work.await?;
    wait_for_replication(origin, ABSENT_USER).await?;
    Ok((origin.process.get_peak_memory()? - initial_bytes) / MEGABYTE)
}

#[tokio::test]
async fn a_compressed_transaction_is_read_in_constant_memory() -> Result<()> {
    let stack = start_servers_on(Server::from_env()?.or_mysql(), &[]).await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let generation = get_generation(&origin, "users").await;
    let growth =
        measure_memory_growth(&origin, stack.mysql.commit_compressed_transaction("bulk", 600)).await?;
    assert!(growth < 30, "{growth} MB");
    assert_users_protected(&stack, &origin).await?;
    assert_eq!(get_generation(&origin, "users").await, generation);
    Ok(())
}

#[tokio::test]
async fn a_large_row_is_in_memory_once_and_past_the_limit_costs_only_its_own_filter() -> Result<()> {
    let stack = start_servers_on(Server::from_env()?.or_mysql(), &["--max-allowed-packet=1G"]).await?;
    let tables = "CREATE TABLE files (body LONGBLOB, id INT PRIMARY KEY); CREATE TABLE unserved (body LONGBLOB) ENGINE = BLACKHOLE";
    stack.mysql.run_sql(tables).await?;
    let origin = stack
        .start_origin(&(build_users_config() + &format_resource("files", "files", "id", &["id"], "")))
        .await?;
    for (statement, max_growth, expected_build_count) in [
        ("INSERT INTO files VALUES (REPEAT('x', 60000000), 1)", 90, 1),
        ("INSERT INTO unserved VALUES (REPEAT('x', 140000000))", 30, 1),
        (
            "SET binlog_transaction_compression = ON; INSERT INTO files VALUES (REPEAT('x', 140000000), 2)",
            30,
            2,
        ),
    ] {
        let growth =
            measure_memory_growth(&origin, async { stack.mysql.run_sql(statement).await.map(drop) }).await?;
        assert!(growth < max_growth, "{growth} MB for {statement}");
        wait_for_replication(&origin, "/files/3").await?;
        assert_eq!(get_build_count(&origin, "files").await, expected_build_count, "{statement}");
    }
    assert_eq!(
        origin.public.flood(1, (1..=2).map(|id| format!("/files/{id}"))).await?.count_by_status(200),
        2
    );
    assert_eq!(get_build_count(&origin, "users").await, 1);
    Ok(())
}

#[tokio::test]
async fn a_key_is_found_after_partial_json_updates_and_hidden_columns() -> Result<()> {
    let stack = start_servers_on(Server::from_env()?.or_mysql(), &[]).await?;
    let table = "CREATE TABLE docs (body JSON, wide CHAR(200), id MEDIUMINT PRIMARY KEY, \
        INDEX ((CAST(body->'$.tags' AS UNSIGNED ARRAY)))); \
        INSERT INTO docs VALUES (JSON_OBJECT('n', 1, 'tags', JSON_ARRAY(1, 2), 'text', REPEAT('x', 500)), 'wide', -1)";
    stack.mysql.run_sql(table).await?;
    let origin = stack.start_origin(&format_resource("docs", "docs", "id", &["body"], "")).await?;
    warm_cache(&origin, "/docs/-1").await?;
    let update =
        "SET binlog_row_value_options = PARTIAL_JSON; UPDATE docs SET body = JSON_SET(body, '$.n', 2)";
    stack.mysql.run_sql(update).await?;
    wait_for_replication(&origin, "/docs/5").await?;
    assert_eq!(origin.public.get("/docs/-1").await?.json()["body"]["n"], 2);
    stack.mysql.run_sql(&format!("{}, id = -8000000", update.replace('2', "3"))).await?;
    assert_eq!(origin.public.get("/docs/-8000000").await?.json()["body"]["n"], 3);
    wait_for_replication(&origin, "/docs/5").await?;
    assert_eq!(get_build_count(&origin, "docs").await, 1);
    Ok(())
}
