//! A build that is interrupted continues where it was.

use super::*;

#[tokio::test]
async fn a_scan_survives_a_killed_connection_and_reloads() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(25_000).await?;
    stack.mysql.run_sql("CREATE TABLE others LIKE users; ANALYZE TABLE users").await?;
    let proxy = Proxy::start(stack.mysql.port).await?;
    let mut later_page = proxy.block(Traffic::Requests, LATER_PAGE);
    let mut origin = start_origin_through(&proxy, &stack, &build_users_config()).await?;
    later_page.wait_for_match().await?;

    // One reload adds a resource, and the other changes the columns of the one that is being built.
    origin.reload(|config| config + &format_resource("others", "others", "id", &["name"], "")).await?;
    wait_for_replication(&origin, ABSENT_OTHER).await?;
    origin.reload(|config| config.replace(r#"columns = ["id", "#, "columns = [")).await?;
    wait_until(TIMEOUT, async || origin.process.read_log().matches("resources have changed").count() == 2)
        .await?;

    // With the first page read, an insert there can reach the filter only through the backlog.
    stack.mysql.run_sql("UPDATE users SET id = 30000 WHERE id = 5; DELETE FROM users WHERE id = 6").await?;
    let first_page = proxy.block(Traffic::Requests, FIRST_PAGE);
    let mut session = stack.mysql.open_session().await?;
    execute(&mut session, "INSERT INTO users VALUES (6, 'back', NULL); LOCK TABLES users WRITE").await?;
    drop(later_page);
    wait_until(TIMEOUT, async || {
        stack.mysql.kill_statements("IS NOT NULL AND").await.is_ok_and(|count| count > 0)
    })
    .await?;
    wait_until(TIMEOUT, async || origin.get_status().await.to_string().contains("the scan failed")).await?;
    execute(&mut session, "UNLOCK TABLES").await?;

    // A scan that started again would be blocked at its first page.
    wait_for_replication(&origin, "/users/25001").await?;
    drop(first_page);
    let ids = (1..=25_000).step_by(97).chain([6, 25_000, 30_000]);
    let flood = origin.public.flood(4, format_user_paths(ids)).await?;
    assert_eq!(flood.count_by_status(200), flood.latencies.len() as u64, "{:?}", flood.replies);
    assert_eq!(origin.process.read_log().matches(r#"building a new generation resource="users""#).count(), 1);
    Ok(())
}

#[tokio::test]
async fn a_new_scan_order_restarts_a_running_scan_and_keeps_a_finished_filter() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql("CREATE TABLE posts (id INT PRIMARY KEY, slug VARCHAR(99), KEY (slug(9)))").await?;
    stack.mysql.insert_rows("posts", "n, CONCAT('s', n)", 12_000).await?;
    let proxy = Proxy::start(stack.mysql.port).await?;
    let mut later_page = proxy.block(Traffic::Requests, LATER_PAGE);
    let config = "[resources.posts]\ntable = 'posts'\nkey = 'slug'\nguards = ['/{slug}']\n";
    let origin = start_origin_through(&proxy, &stack, config).await?;
    later_page.wait_for_match().await?;

    // The blocked scan pages by id, and would miss a row whose id changes once the order is by slug.
    stack
        .mysql
        .run_sql("ALTER TABLE posts ADD INDEX whole (slug); UPDATE posts SET id = 0 WHERE id = 11000")
        .await?;
    origin.wait_until_protected().await?;
    let assert_exact = async || {
        let reply = post_exists(&origin.internal, "posts", json!(["s11000", "s0"])).await?;
        assert_eq!(reply.json()["exists"], json!([true, false]), "{}", reply.body);
        anyhow::Ok(())
    };
    assert_exact().await?;

    stack.mysql.run_sql("ALTER TABLE posts DROP INDEX whole").await?;
    assert_exact().await?;
    origin.wait_until_protected().await?;
    assert_eq!(get_build_count(&origin, "posts").await, 1);
    Ok(())
}
