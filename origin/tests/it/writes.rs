//! Writes through the internal listener.

use crate::app::*;

#[tokio::test]
async fn every_origin_and_edge_serves_a_write_once_it_is_answered() -> Result<()> {
    let app = App::start().await?;
    let writer = app.stack.start_origin(&build_users_config()).await?;
    for round in 0..20 {
        let created = writer.internal.send("POST", "/users", json!({"name": "new"})).await?;
        let path = created.get_header("location");
        assert_eq!((created.status, path), (201, format!("/users/{}", ROWS + 1 + round).as_str()));
        assert_eq!(app.warm_cache(path).await?.body, created.body);
        let updated = writer.internal.send("PATCH", path, json!({"email": "a@example.com"})).await?;
        assert_eq!((updated.status, &updated.body), (200, &app.get(path).await?.body));
        assert_eq!(writer.internal.send("DELETE", path, "").await?.status, 204);
        assert_eq!(app.get(path).await?.status, 404);
        assert_eq!(writer.internal.send("DELETE", path, "").await?.status, 404);
    }
    Ok(())
}

#[tokio::test]
async fn a_write_that_the_leader_has_not_confirmed_gets_202_and_is_never_missing() -> Result<()> {
    let app = App::start().await?;
    let _binlog_block = app.proxy.block(Traffic::Binlog, "");
    let created = app.origin.internal.send("POST", "/users", json!({"name": "new"})).await?;
    assert_eq!(created.status, 202);
    assert_eq!(app.get(created.get_header("location")).await?.body, created.body);
    Ok(())
}

#[tokio::test]
async fn a_uuid_key_is_generated_when_none_is_given() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql("CREATE TABLE tokens (id BINARY(16) PRIMARY KEY, name TEXT)").await?;
    let origin = stack.start_origin(&build_tokens_config()).await?;
    let created =
        origin.internal.send("POST", "/tokens", "\u{feff}{\"name\": \"saved on Windows\"}\r\n").await?;
    assert_eq!(created.get_header("location"), format!("/tokens/{}", created.json()["id"].as_str().unwrap()));
    assert_eq!(origin.public.get(created.get_header("location")).await?.body, created.body);
    Ok(())
}

#[tokio::test]
async fn a_rejected_write_names_its_cause_and_changes_nothing() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let schema = "CREATE TABLE posts (slug VARCHAR(9) PRIMARY KEY, title VARCHAR(5) NOT NULL, views TINYINT UNSIGNED, price DECIMAL(4,2), \
        day DATE, state ENUM('a'), legacy TEXT CHARACTER SET latin1, extra JSON, author BIGINT UNSIGNED, hidden INT, \
        FOREIGN KEY (author) REFERENCES users (id), CHECK (views <> 13)); INSERT INTO posts (slug, title, author) VALUES ('taken', 'old', 1)";
    stack.mysql.run_sql(schema).await?;
    let columns = ["slug", "title", "views", "price", "day", "state", "legacy", "extra", "author"];
    let read_only = "[resources.archive]\ntable = \"posts\"\nkey = \"slug\"\ncolumns = [\"title\"]\n";
    let origin = stack
        .start_origin(
            &(build_users_config()
                + &format_resource("posts", "posts", "slug", &columns, "pattern = \"[a-z]+\"")
                + read_only),
        )
        .await?;
    let before = origin.public.get("/posts/taken").await?.body;

    let build_nested_json = |depth| format!("{{\"extra\": {}{}}}", "[".repeat(depth), "]".repeat(depth));
    let patches = [
        (r#"{"title": "too long"}"#, 422, "`title`"),
        (r#"{"title": null}"#, 422, "`title`"),
        (r#"{"title": 5}"#, 422, "`title` takes a string"),
        (r#"{"views": 256}"#, 422, "`views`"),
        (r#"{"views": 1.5}"#, 422, "`views`"),
        (r#"{"views": 13}"#, 422, "`views`: the value fails a CHECK"),
        (r#"{"price": "100"}"#, 422, "`price`"),
        (r#"{"price": 1.005}"#, 422, "`price`"),
        (r#"{"day": "2027-02-30"}"#, 422, "`day`"),
        (r#"{"day": "01/02/03"}"#, 422, "`day`"),
        (r#"{"state": "1"}"#, 422, "`state`"),
        (r#"{"legacy": "😀"}"#, 422, "`legacy`"),
        (r#"{"author": 150}"#, 422, "`author`"),
        (r#"{"slug": "no-dash"}"#, 422, "`slug`"),
        (r#"{"hidden": 1}"#, 422, "`hidden` is not writable"),
        (r#"{"title = 'x' -- ": 1}"#, 422, "not writable"),
        (
            &build_nested_json(110),
            422,
            stack.mysql.server.select_variant("`extra`: the JSON is nested", "`extra`: the value fails"),
        ),
        (&build_nested_json(100_000), 400, "recursion limit"),
        ("[1]", 400, "JSON object"),
        ("{\"title\": ", 400, "line 1"),
    ];
    let patches = patches
        .map(|(body, status, expected_message)| ("PATCH", "/posts/taken", body, status, expected_message));
    for (method, path, body, status, expected_message) in patches.into_iter().chain([
        ("POST", "/posts", r#"{"slug": "TAKEN", "title": "x"}"#, 409, "already"),
        ("POST", "/posts", r#"{"slug": "new"}"#, 422, "`title`"),
        ("POST", "/posts", r#"{"title": "x"}"#, 422, "`slug`"),
        ("PATCH", "/posts/absent", "{}", 404, "no row"),
        ("DELETE", "/users/1", "", 409, "refer"),
        ("DELETE", "/archive/taken", "", 405, "GET, HEAD"),
        ("PUT", "/posts/taken", "{}", 405, "PATCH, DELETE"),
    ]) {
        let reply = origin.internal.send(method, path, body).await?;
        let detail = reply.json()["detail"].as_str().unwrap_or_default().to_owned();
        assert!(
            reply.status == status && detail.contains(expected_message),
            "{body:.60}: {} {}",
            reply.status,
            reply.body
        );
        assert!(!["INSERT", "UPDATE", "`app`", "SQL"].iter().any(|sql| detail.contains(sql)), "{detail}");
    }
    assert_eq!(stack.mysql.query_text("SELECT COUNT(*) FROM posts").await?, "1");
    assert_eq!(origin.internal.send("PATCH", "/posts/taken", "{}").await?.body, before);
    Ok(())
}
