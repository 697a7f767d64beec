//! `where`, the TTLs, `cache_control`, fresh reads, and the optional secrets.

use xtask::origin::{EDGE_SECRET, INTERNAL_TOKEN};

use crate::app::*;

#[tokio::test]
async fn rows_that_where_does_not_match_are_missing_everywhere_until_they_do() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let posts = "CREATE TABLE posts (id INT PRIMARY KEY, state VARCHAR(20), kind ENUM('post', 'page', 'menu'), shown BOOL, gone BOOL); \
        INSERT INTO posts VALUES (1, 'Publish', 'post', 1, 0), (2, 'draft', 'post', 1, 0), (3, 'publish', 'menu', 1, 0), \
        (4, NULL, 'page', 1, 0), (5, 'publish', 'page', 0, 0), (6, 'publish', 'page', 1, 1), (7, 'it''s \\\\ é', 'page', 1, 0)";
    stack.mysql.run_sql(posts).await?;
    let settings = r#"where = { state = ["publish", "it's \\ é"], kind = ["post", "page"], shown = true }
        soft_delete = "gone"
        guards = ["/p/{id}"]"#;
    let posts = format_resource("posts", "posts", "id", &["id"], settings)
        .replace(r#"writable = ["id"]"#, "writable = ['id', 'state']");
    let mut app =
        App::start_on_stack(stack, &[TRUST_LOOPBACK_CONFIG, &build_users_config(), &posts].concat()).await?;
    let assert_found = async |app: &App, found: &[u64]| {
        app.wait_for_replication().await?;
        let expected = Vec::from_iter((1..=7).map(|id| found.contains(&id)));
        assert_eq!(
            post_exists(&app.origin.internal, "posts", json!([1, 2, 3, 4, 5, 6, 7])).await?.json()["exists"],
            json!(expected)
        );
        let items = app.get(&format!("/posts{}", format_batch_query(1..=7))).await?.json()["items"].take();
        for (id, is_found) in (1..).zip(expected) {
            let status = if is_found { 200 } else { 404 };
            assert_eq!(app.warm_cache(&format!("/posts/{id}")).await?.status, status, "{id}");
            assert_eq!(send_check(&app.origin.public, &format!("/p/{id}")).await?.status, status, "{id}");
            assert_eq!(items[id - 1].is_object(), is_found, "{id}");
        }
        anyhow::Ok(())
    };
    assert_found(&app, &[1, 7]).await?;
    // No column that is served changes.
    app.run_sql("UPDATE posts SET state = IF(id = 1, 'draft', 'publish') WHERE id <= 2").await?;
    assert_found(&app, &[2, 7]).await?;

    let publish = json!({"state": "publish"});
    for (method, id, body, status) in [
        ("PATCH", 1, json!({"id": 9}), 404),
        ("DELETE", 1, json!({}), 404),
        ("PATCH", 6, publish.clone(), 404),
        ("PATCH", 1, publish, 200),
        ("PATCH", 2, json!({"state": "draft"}), 204),
    ] {
        assert_eq!(
            app.origin.internal.send(method, &format!("/posts/{id}"), body).await?.status,
            status,
            "{method} {id}"
        );
    }
    assert_found(&app, &[1, 7]).await?;

    app.origin.reload(|config| config.replace(", shown = true", "")).await?;
    assert_found(&app, &[1, 5, 7]).await?;
    for (condition, expected_message) in [
        ("state = 0", "needs a text in quotes for `state`"),
        ("shown = 'yes'", "needs an integer for `shown`"),
        ("kind = 'Post'", "`Post` in `kind`"),
        ("status = 'x'", "`status`"),
    ] {
        let config = format_resource("posts", "posts", "id", &["id"], &format!("where = {{ {condition} }}"));
        assert_output(&app.stack.install(&config)?, "doctor", 1, &[expected_message]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn ttls_follow_the_settings_and_only_rows_may_be_cached_by_intermediaries() -> Result<()> {
    let stack = add_users(Stack::start(get_binary_path(), Topology::Single, &[]).await?).await?;
    let settings = "row_ttl = '100s'\nabsent_ttl = '1000s'\ncache_control = 'public, max-age=60'\n";
    let app = App::start_on_stack(stack, &[USERS_CONFIG, settings, HIGH_RATE_LIMIT_CONFIG].concat()).await?;
    app.run_sql("DELETE FROM users WHERE id = 2").await?;
    for (id, expected_range) in [(1, 80..=110), (2, 880..=1_100)] {
        app.warm_cache(&format!("/users/{id}")).await?;
        let ttl: u64 = app.stack.redis.run_command(&format!("TTL {ROW_KEYS}:users:{id}")).await?;
        assert!(expected_range.contains(&ttl), "{ttl}");
    }

    for api in [&app.edge.api, &app.origin.internal] {
        let row = api.get("/users/1").await?;
        let unchanged = api.with_header("if-none-match", row.get_header("etag")).get("/users/1").await?;
        assert_eq!(unchanged.status, 304);
        for reply in [row, unchanged, api.get(format_user_batch([1, 3])).await?] {
            assert_eq!(
                [reply.get_header("cache-control"), reply.get_header("vary")],
                ["public, max-age=60", "origin"]
            );
        }
        for path in [
            ABSENT_USER,
            "/users/2",
            "/users/x",
            &format_user_batch([1, 150]),
            &format_user_batch([150, 999]),
        ] {
            assert_eq!(api.get(path).await?.get_header("cache-control"), "no-store", "{path}");
        }
    }
    assert_eq!(
        app.origin.internal.send("PATCH", "/users/1", "{}").await?.get_header("cache-control"),
        "no-store"
    );
    Ok(())
}

#[tokio::test]
async fn a_fresh_read_shows_the_callers_own_write_even_while_the_leader_is_stalled() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let app =
        App::start_on_stack(stack, &[USERS_CONFIG, "max_staleness = '10s'", HIGH_RATE_LIMIT_CONFIG].concat())
            .await?;
    let other = app
        .stack
        .start_origin(&[USERS_CONFIG, "max_staleness = '10s'", HIGH_RATE_LIMIT_CONFIG].concat())
        .await?;
    let fresh = other.internal.with_header("cache-control", "max-age=0, No-Cache");
    for round in 0..200 {
        other.internal.get("/users/1").await?;
        app.run_sql(&format!("UPDATE users SET name = '{round}' WHERE id = 1")).await?;
        assert_eq!(fresh.get("/users/1").await?.json()["name"], round.to_string());
    }
    app.warm_cache("/users/1").await?;
    assert_eq!(fresh.get("/users/1").await?.get_responder(), "origin cache");

    let mut binlog = app.proxy.block(Traffic::Binlog, "blocked");
    app.run_sql("REPLACE INTO users (id, name) VALUES (1, 'blocked'), (150, 'new')").await?;
    binlog.wait_for_match().await?;
    assert_eq!(
        other.public.with_header("cache-control", "no-cache").get("/users/1").await?.json()["name"],
        "199"
    );
    assert_eq!(fresh.get("/users/1").await?.json()["name"], "blocked");
    assert_eq!(post_exists(&fresh, "users", json!([150])).await?.json()["exists"], json!([true]));
    Ok(())
}

#[tokio::test]
async fn the_read_token_authorizes_only_reads_and_an_unset_edge_secret_disables_edge_routes() -> Result<()> {
    const READ_TOKEN: &str = "local-read-token-0123456789";
    let stack = start_servers_with_users().await?;
    let install =
        || anyhow::Ok(stack.install(&build_users_config())?.with_variable("NULLGATE_READ_TOKEN", READ_TOKEN));
    let mut without_edge = install()?;
    without_edge.environment.retain(|(name, _)| name != "NULLGATE_EDGE_SECRET");
    let mut origin = Origin::start(without_edge).await?;
    origin.wait_until_protected().await?;

    let reader = origin.internal.with_bearer_token(READ_TOKEN);
    for path in ["/users/1", "/status", "/status/traffic", "/metrics", "/openapi.json"] {
        assert_eq!(reader.get(path).await?.status, 200, "{path}");
        assert_eq!(origin.internal.with_bearer_token("").get(path).await?.status, 401, "{path}");
    }
    assert_eq!(post_exists(&reader, "users", json!([1])).await?.status, 200);
    for (method, path) in [("POST", "/users"), ("PATCH", "/users/1"), ("DELETE", "/users/1")] {
        assert_eq!(reader.send(method, path, json!({"name": "new"})).await?.status, 403, "{method}");
    }
    assert_eq!(
        reader.with_header("cache-control", "no-cache").get("/users/1").await?.json()["name"],
        "user 1"
    );
    origin.installation.environment.retain(|(name, _)| name != "NULLGATE_INTERNAL_TOKEN");
    assert_output(&origin.installation, "status", 0, &["healthy"]).await?;

    for secret in ["", EDGE_SECRET, INTERNAL_TOKEN, READ_TOKEN] {
        let edge = origin.public.with_bearer_token(secret).with_header("nullgate-edge", secret);
        assert_eq!(edge.get("/_nullgate/v2/snapshots/users/0/0").await?.status, 404);
        assert_eq!(edge.send("POST", "/_nullgate/v2/catch-up", "").await?.status, 405);
    }
    assert_eq!(origin.sum_metric(&["nullgate_edge_calls_total"]).await?, 0.0);
    let duplicate_token = install()?.with_variable("NULLGATE_READ_TOKEN", INTERNAL_TOKEN);
    assert_output(&duplicate_token, "serve", 2, &["must differ"]).await.map(drop)
}
