//! `nullgate explain`.

use crate::app::*;

#[tokio::test]
async fn explain_shows_each_layer_and_changes_none() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let posts = "CREATE TABLE posts (owner INT, slug VARCHAR(20) COLLATE utf8mb4_general_ci, state VARCHAR(9), PRIMARY KEY (owner, slug)); \
        INSERT INTO posts VALUES (1, 'cafe', 'public'), (1, 'plan', 'draft')";
    stack.mysql.run_sql(posts).await?;
    let posts = "[resources.posts]\ntable = 'posts'\nkey = ['owner', 'slug']\nwhere.state = 'public'\nguards = ['/p/{owner}/{slug}']\n";
    let app = App::start_on_stack(stack, &(build_users_config() + posts)).await?;
    let assert_explains = async |arguments: &str, code, phrases: &[&str]| {
        assert_output(&app.origin.installation, &format!("explain {arguments}"), code, phrases).await
    };

    for _attempt in 0..2 {
        assert_explains(
            "users 1",
            0,
            &["filter    may have a row", "cache     nothing", r#"mysql     a row: {"id":1,"#, "found (200)"],
        )
        .await?;
    }
    app.warm_cache("/users/1").await?;
    assert_explains("users 1", 0, &["cache     a row, for another ", r#": {"id":1,"name":"user 1""#]).await?;
    assert_explains("users 150", 0, &["filter    absent", "mysql     no row", "missing (404)"]).await?;
    assert_explains("users -1", 0, &["must lie between 1 and"]).await?;
    assert_explains("users 007", 0, &["validation answers 400", "leading zero"]).await?;
    app.run_sql("DELETE FROM users WHERE id = 2").await?;
    app.warm_cache("/users/2").await?;
    assert_explains("users 2", 0, &["may have a row", "a sentinel, for another "]).await?;

    for key in ["1 CAFÉ", "1/CAFÉ"] {
        assert_explains(&format!("posts {key}"), 0, &["key       1/cafe", "found (200)"]).await?;
    }
    assert_explains(
        "https://blog.example/p/1/cafe?page=2#top",
        0,
        &["guard     /p/{owner}/{slug}", "goes on to the application"],
    )
    .await?;
    assert_explains("/p/1/plan", 0, &["`where` counts as missing", "the guard refuses it with 404"]).await?;
    assert_explains("/p/01/plan", 0, &["in more than one way"]).await?;
    assert_explains("/about", 0, &["no guard matches"]).await?;
    assert_explains("nothing 1", 2, &["no resource `nothing`"]).await?;
    assert_explains("users", 2, &["name a resource and a key"]).await?;

    let mut binlog = app.proxy.block(Traffic::Binlog, "blocked");
    app.run_sql("INSERT INTO users (id, name) VALUES (2, 'blocked')").await?;
    binlog.wait_for_match().await?;
    assert!(!assert_explains("users 2", 1, &["has not caught up"]).await?.contains("rebuild"));
    drop(binlog);
    app.wait_for_replication().await?;

    // The audit would repair these before the commands run.
    let mut audit = app.proxy.block(Traffic::Requests, "UPDATE_TIME");
    app.proxy.close_connections();
    audit.wait_for_match().await?;
    app.run_sql("SET sql_log_bin = 0; REPLACE INTO users (id, name) VALUES (1, 'new'), (150, 'unlogged')")
        .await?;
    for key in ["users 1", "users 150"] {
        assert_explains(key, 1, &["disagrees with MySQL", "nullgate verify"]).await?;
    }
    Ok(())
}
