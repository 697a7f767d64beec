//! Updates of columns that a resource doesn't serve.

use super::*;

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, name TEXT, clicks INT DEFAULT 0, gone INT DEFAULT 0, \
    level DOUBLE DEFAULT 0, doubled INT AS (clicks * 2)); INSERT INTO t (id, name) VALUES (1, 'old')";

#[tokio::test]
async fn a_cached_row_stays_unless_a_column_that_it_depends_on_changes() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql(TABLE).await?;
    let computed = "[resources.computed]\ntable = 't'\nkey = 'id'\ncolumns = ['doubled']\n";
    let config = format_resource("t", "t", "id", &["name", "level"], "soft_delete = 'gone'") + computed;
    let origin = stack.start_origin(&config).await?;
    for (clicks, image) in (1..).zip(["FULL", "MINIMAL", "NOBLOB"]) {
        let update_and_read = async |change: &str| {
            warm_cache(&origin, "/computed/1").await?;
            stack.mysql.run_sql(&format!("SET binlog_row_image = {image}; UPDATE t SET {change}")).await?;
            wait_for_replication(&origin, "/t/9").await?;
            origin.internal.get("/t/1").await
        };
        warm_cache(&origin, "/t/1").await?;
        assert_eq!(update_and_read("clicks = clicks + 1").await?.get_responder(), "origin cache", "{image}");
        assert_eq!(origin.internal.get("/computed/1").await?.json()["doubled"], 2 * clicks, "{image}");
        assert_eq!(update_and_read(&format!("name = '{image}'")).await?.json()["name"], image);
        // MariaDB stores a zero without its sign.
        assert!(
            update_and_read("level = -0e0")
                .await?
                .body
                .contains(stack.mysql.server.select_variant(":-0.0", ":0.0")),
            "{image}"
        );
        assert_eq!(update_and_read("gone = 1").await?.status, 404);
        assert_eq!(update_and_read("gone = 0, level = 0").await?.status, 200);
    }
    Ok(())
}

#[tokio::test]
async fn a_row_in_a_shape_that_no_origin_has_announced_is_invalidated_by_any_update() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql(TABLE).await?;
    let origin = stack.start_origin(&format_resource("t", "t", "id", &["name"], "")).await?;
    // Simulates an entry cached by a stopped origin with different `columns`.
    stack.redis.run_command::<()>(&format!(r#"SET {ROW_KEYS}:t:1 0123456789abcdef{{"clicks":0}}"#)).await?;
    stack.mysql.run_sql("UPDATE t SET clicks = 1").await?;
    wait_for_replication(&origin, "/t/9").await?;
    assert!(stack.redis.list_keys(&format!("{ROW_KEYS}:*")).await?.is_empty());
    Ok(())
}
