//! Limits on the resources that one table, row or client can consume.

use super::*;

#[tokio::test]
async fn a_locked_table_does_not_starve_other_resources_and_costs_no_schema_read() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql("CREATE TABLE others LIKE users; INSERT INTO others SELECT * FROM users").await?;
    let aliases: String =
        ["same", "again"].map(|name| format_resource(name, "users", "id", &["name"], "")).concat();
    let config = format!(
        "max_table_reads = 4\n{}{aliases}{}",
        build_users_config(),
        format_resource("others", "others", "id", &["name"], "")
    );
    let format_locked_paths = |id| ["users", "same", "again"].map(|name| format!("/{name}/{}", id % 149 + 1));
    let (origin, proxy) = start_origin_behind_proxy(&stack, &config).await?;
    // The audit reads each schema once, when it first needs it.
    assert_output(&origin.installation, "verify", 0, &[]).await?;
    let mut locking_session = stack.mysql.open_session().await?;
    execute(&mut locking_session, "LOCK TABLES users WRITE").await?;
    let schema_reads = proxy.block(Traffic::Requests, "TABLE_TYPE");

    let unrelated_reads = async {
        wait_until(TIMEOUT, async || origin.sum_metric(&["answers_total", "shed"]).await.unwrap() > 0.0)
            .await?;
        origin.public.flood(1, (1..150).map(|id| format!("/others/{id}"))).await
    };
    let flood = tokio::select! {
        _ = origin.public.flood(64, (0..100_000).flat_map(format_locked_paths)) => panic!("the flood ended before the assertions"),
        flood = unrelated_reads => flood?,
    };
    assert_eq!(flood.count_by_status(200), 149, "{:?}", flood.replies);
    assert_eq!(schema_reads.get_match_count(), 0);
    Ok(())
}

#[tokio::test]
async fn a_row_that_does_not_decode_fails_alone_and_costs_no_connection() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql("CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(9) CHARSET ucs2)").await?;
    // An unpaired surrogate, which UTF-8 can't encode.
    stack.mysql.insert_rows("t", "n, IF(n % 20 = 0, _ucs2 X'D800', _ucs2 X'0061')", 200).await?;
    let origin = stack
        .start_origin(&(format_resource("t", "t", "id", &["name"], "") + HIGH_RATE_LIMIT_CONFIG))
        .await?;
    let flood = origin.public.flood(50, (1..=200).map(|id| format!("/t/{id}"))).await?;
    assert_eq!((flood.count_by_status(200), flood.count_by_status(503)), (190, 10));
    assert!(origin.sum_metric(&["table_reads_total"]).await? < 200.0, "no keys shared a SELECT");

    let before = stack.mysql.get_status("Connections").await?;
    assert_eq!(origin.public.flood(1, (0..30).map(|_| "/t/20".to_owned())).await?.count_by_status(503), 30);
    assert!(stack.mysql.get_status("Connections").await? - before < 10);
    Ok(())
}

/// Serves the users and 400 documents of 200 kB. A batch of 40 uses 8 MB of `budget`.
async fn start_origin_with_large_rows(budget: &str) -> Result<(Stack, Origin)> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql("CREATE TABLE documents (id INT PRIMARY KEY, body LONGTEXT)").await?;
    stack.mysql.insert_rows("documents", "n, REPEAT('x', 200000)", 400).await?;
    let documents = format_resource("documents", "documents", "id", &["body"], "");
    let origin = stack
        .start_origin(&format!("max_bytes_in_flight = '{budget}'\n{}{documents}", build_users_config()))
        .await?;
    Ok((stack, origin))
}

fn format_document_batch(first_id: u64) -> String {
    format!("/documents{}", format_batch_query(first_id..first_id + 40))
}

async fn assert_recovers(origin: &Origin) -> Result<()> {
    let is_complete = |reply: Reply| reply.json()["items"].as_array().is_some_and(|rows| rows.len() == 40);
    wait_until(TIMEOUT, async || origin.public.get(format_document_batch(1)).await.is_ok_and(is_complete))
        .await
        .map(drop)
}

#[tokio::test]
async fn clients_that_do_not_read_use_no_more_than_the_budget() -> Result<()> {
    let (_stack, origin) = start_origin_with_large_rows("50 MB").await?;
    assert_recovers(&origin).await?;
    let count_responses = async || origin.sum_metric(&["read_duration_seconds_count"]).await.unwrap();
    let mut clients = Vec::new();
    for _ in 0..50 {
        let before = count_responses().await;
        clients.push(origin.public.get_without_reading(&format_document_batch(1)).await?);
        wait_until(TIMEOUT, async || count_responses().await > before).await?;
    }
    let rejected = origin.public.get(format_document_batch(1)).await?;
    assert!(rejected.status == 503 && rejected.body.contains("max_bytes_in_flight"), "{}", rejected.status);
    assert!(origin.sum_metric(&["answers_total", "shed"]).await? >= 45.0);
    assert_eq!(origin.public.get(format_user_batch(1..=100)).await?.status, 200);
    drop(clients);
    assert_recovers(&origin).await
}

#[tokio::test]
async fn cold_batches_of_large_rows_are_rejected_past_the_budget() -> Result<()> {
    let (stack, origin) = start_origin_with_large_rows("20 MB").await?;
    let flood = origin.public.flood(10, (0..10).map(|number| format_document_batch(1 + 40 * number))).await?;
    flood.assert_served_or_shed();
    assert_recovers(&origin).await?;

    // These rows are too large to cache, and their total size exceeds the budget.
    stack
        .mysql
        .run_sql("UPDATE documents SET body = REPEAT('x', 1200000) WHERE id BETWEEN 384 AND 400")
        .await?;
    wait_for_replication(&origin, ABSENT_USER).await?;
    // On a busy machine, MySQL's own time limit may end the read first.
    let is_rejected_for_size = async || {
        let rejected = origin.public.get(format_document_batch(361)).await.unwrap();
        assert_eq!(rejected.status, 503);
        rejected.body.contains("max_bytes_in_flight")
    };
    wait_until(TIMEOUT, is_rejected_for_size).await?;
    assert_eq!(post_exists(&origin.internal, "documents", json!(Vec::from_iter(1..=400))).await?.status, 200);
    let (get_reply, head) =
        (origin.public.get("/documents/400").await?, origin.public.send("HEAD", "/documents/400", "").await?);
    assert_eq!(get_reply.json()["body"].as_str().map(str::len), Some(1_200_000));
    assert_eq!(head.get_header("content-length"), get_reply.body.len().to_string());
    Ok(())
}
