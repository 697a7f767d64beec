//! Keys that are unique or indexed only together with columns that `where` fixes.

use crate::app::*;

const PAGES_TABLE: &str = "CREATE TABLE page (id SERIAL PRIMARY KEY, namespace INT NOT NULL DEFAULT 0, \
    title VARBINARY(255) NOT NULL, body TEXT, UNIQUE (namespace, title))";

fn format_pages_resource(name: &str, settings: &str) -> String {
    format_resource(name, "page", "title", &["title", "body"], settings)
}

#[tokio::test]
async fn a_fixed_namespace_scopes_reads_and_writes_and_uses_the_index() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql(PAGES_TABLE).await?;
    stack.mysql.insert_rows("page (namespace, title, body)", "n % 2, n DIV 2, n % 2", 2_000).await?;
    let config = format_pages_resource("articles", "where = { namespace = 0 }\nfilter = 'cuckoo'")
        + &format_pages_resource("talks", "where = { namespace = 1 }");
    let origin = stack.start_origin(&config).await?;
    let get_bodies = async |title: &str| {
        let [article, talk] =
            ["articles", "talks"].map(|name| origin.internal.get(format!("/{name}/{title}")));
        anyhow::Ok(json!([article.await?.json()["body"], talk.await?.json()["body"]]))
    };
    assert_eq!(get_bodies("7").await?, json!(["0", "1"]));
    assert_eq!(get_bodies("0").await?, json!([null, "1"]));
    assert_eq!(origin.internal.get("/articles/none").await?.get_responder(), "origin filter");

    // With the other namespace locked, a write that scanned or touched it would time out.
    let mut session = stack.mysql.open_session().await?;
    execute(&mut session, "BEGIN; SELECT * FROM page WHERE id IN (15, 17) FOR UPDATE").await?;
    assert_eq!(origin.internal.send("PATCH", "/articles/7", json!({"body": "edited"})).await?.status, 200);
    assert_eq!(origin.internal.send("DELETE", "/articles/8", "").await?.status, 204);
    execute(&mut session, "ROLLBACK").await?;
    assert_eq!(get_bodies("7").await?, json!(["edited", "1"]));
    assert_eq!(get_bodies("8").await?, json!([null, "1"]));
    assert_eq!(origin.internal.send("DELETE", "/articles/8", "").await?.status, 404);

    // Both rows share one filter key, which must outlive the other's delete.
    assert_eq!(origin.internal.send("DELETE", "/talks/9", "").await?.status, 204);
    assert_eq!(get_bodies("9").await?, json!(["0", null]));
    let created = origin.internal.send("POST", "/talks", json!({"title": "OQ==", "body": "new"})).await?;
    assert_eq!((created.status, get_bodies("9").await?), (201, json!(["0", "new"])));
    Ok(())
}

#[tokio::test]
async fn a_url_is_unique_among_its_live_rows() -> Result<()> {
    let stack = start_servers().await?;
    let schema = "CREATE TABLE links (id SERIAL PRIMARY KEY, url VARCHAR(50) NOT NULL, \
        deleted_at BIGINT NOT NULL DEFAULT 0, target TEXT, UNIQUE (url, deleted_at)); \
        INSERT INTO links (url, deleted_at, target) VALUES ('a', 5, 'deleted'), ('a', 0, 'live'), ('a', 6, 'deleted')";
    stack.mysql.run_sql(schema).await?;
    let settings = "where = { deleted_at = 0 }\nsoft_delete = 'deleted_at'";
    let origin =
        stack.start_origin(&format_resource("links", "links", "url", &["url", "target"], settings)).await?;
    assert_eq!(origin.public.get("/links/A").await?.json()["target"], "live");
    assert_eq!(origin.internal.send("DELETE", "/links/a", "").await?.status, 204);
    assert_eq!(origin.public.get("/links/a").await?.status, 404);
    assert_eq!(stack.mysql.query_text("SELECT SUM(deleted_at < 7) FROM links").await?, "2");
    assert_eq!(
        origin.internal.send("POST", "/links", json!({"url": "a", "target": "new"})).await?.status,
        201
    );
    assert_eq!(origin.public.get("/links/a").await?.json()["target"], "new");
    Ok(())
}

#[tokio::test]
async fn only_a_single_value_that_no_write_changes_completes_a_key() -> Result<()> {
    let stack = start_servers().await?;
    let links_table = "CREATE TABLE links (url INT PRIMARY KEY, name INT, is_live INT AS (url > 0) STORED, UNIQUE (name, is_live))";
    stack.mysql.run_sql(&format!("{PAGES_TABLE}; {links_table}")).await?;
    for (config, cause) in [
        (format_pages_resource("pages", "where = { namespace = [0, 1] }"), "no unique index"),
        ("[resources.pages]\ntable = 'page'\nkey = 'title'".to_owned(), "no index starts with the key"),
        (
            format_resource("pages", "page", "title", &["namespace"], "where = { namespace = 0 }"),
            "`writable` lists `namespace`",
        ),
        (
            format_resource("links", "links", "name", &["url"], "where = { is_live = 1 }"),
            "can't be `writable`",
        ),
    ] {
        assert_output(&stack.install(&config)?, "doctor", 1, &[cause]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_write_changes_one_row_when_the_unique_index_is_widened() -> Result<()> {
    let stack = start_servers().await?;
    let schema = "CREATE TABLE t (id SERIAL PRIMARY KEY, k INT, a INT, b INT, UNIQUE narrow (k, a)); \
        INSERT INTO t VALUES (1, 7, 0, 0)";
    stack.mysql.run_sql(schema).await?;
    let origin =
        stack.start_origin(&format_resource("t", "t", "k", &["k"], "where = { a = 0, b = 0 }")).await?;
    let widen = "ALTER TABLE t ADD UNIQUE (k, a, b), DROP INDEX narrow; INSERT INTO t VALUES (2, 7, 0, 1)";
    stack.mysql.run_sql(widen).await?;
    // It gets 503 until the origin has read the new schema.
    wait_until(TIMEOUT, async || origin.internal.send("DELETE", "/t/7", "").await.unwrap().status != 503)
        .await?;
    assert_eq!(stack.mysql.query_text("SELECT GROUP_CONCAT(id) FROM t").await?, "2");
    Ok(())
}
