//! Non-unique keys, composite keys, and keys with only a prefix index.

use crate::app::*;

/// As in WordPress: neither `name` nor `login` is unique, and `name` has only a prefix index.
/// Its statistics stay those of an empty table, as they do for a while after an import.
const POSTS: &str = "CREATE TABLE posts (id INT PRIMARY KEY, name VARCHAR(200) NOT NULL, login VARCHAR(60), \
    KEY (name(10)), KEY (login)) STATS_AUTO_RECALC=0 COLLATE utf8mb4_unicode_520_ci";
const REPOS: &str = "CREATE TABLE repos (id INT AUTO_INCREMENT PRIMARY KEY, owner VARCHAR(40) NOT NULL, \
    number INT NOT NULL, note TEXT, UNIQUE (number DESC, owner))";

fn format_guarded_resource(name: &str, table: &str, key: &[&str]) -> String {
    let template: String = key.iter().map(|column| format!("/{{{column}}}")).collect();
    format!("[resources.{name}]\ntable = {table:?}\nkey = {key:?}\nguards = ['/{name}{template}']\n")
}

async fn get_check_status(origin: &Origin, target: &str) -> u16 {
    send_check(&origin.public, target).await.unwrap().status
}

#[tokio::test]
async fn a_key_exists_until_its_last_row_is_deleted() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql(&format!("{POSTS}; INSERT INTO posts VALUES (9, '', NULL)")).await?;
    // A filter that supports deletion would lose a key that a second row still has.
    let cuckoo_setting = "filter = 'cuckoo'\n";
    let config = [
        TRUST_LOOPBACK_CONFIG,
        &format_guarded_resource("n", "posts", &["name"]),
        cuckoo_setting,
        &format_guarded_resource("l", "posts", &["login"]),
        &format_guarded_resource("both", "posts", &["login", "name"]),
    ];
    let origin = stack.start_origin(&config.concat()).await?;
    for image in ["FULL", "MINIMAL"] {
        let run_sql = async |statement: &str| {
            stack.mysql.run_sql(&format!("SET binlog_row_image = {image}; {statement}")).await
        };
        let all_have_status = async |expected: u16| {
            let mut statuses = Vec::new();
            for target in [
                "/n/a-long-shared-name",
                "/n/A-Long-Shar%C3%A9d-Name",
                "/l/ada",
                "/both/ADA/a-long-shared-name",
            ] {
                statuses.push(get_check_status(&origin, target).await);
            }
            statuses == [expected; 4]
        };
        assert!(all_have_status(404).await);
        run_sql(
            "INSERT INTO posts VALUES (1, 'a-long-shared-name', 'ada'), (2, 'a-long-shared-name', 'ada')",
        )
        .await?;
        assert!(all_have_status(200).await);
        assert_eq!(get_check_status(&origin, "/n/a-long-shared-other").await, 404);
        run_sql("DELETE FROM posts WHERE id = 1").await?;
        assert!(all_have_status(200).await);
        run_sql("UPDATE posts SET login = 'bob' WHERE id = 2").await?;
        assert_eq!(get_check_status(&origin, "/both/bob/a-long-shared-name").await, 200);
        run_sql("DELETE FROM posts WHERE id = 2").await?;
        wait_until(TIMEOUT, async || all_have_status(404).await).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_unique_key_of_two_columns_is_served_and_written() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql(REPOS).await?;
    stack.mysql.insert_rows("repos (owner, number)", "CONCAT('owner', n % 7), n DIV 7", 25_000).await?;
    let config = format_resource("repos", "repos", "KEY", &["owner", "number", "note"], "")
        .replace("\"KEY\"", "['owner', 'number']");
    let origin = stack.start_origin(&(config + HIGH_RATE_LIMIT_CONFIG)).await?;
    let edge = start_warm_edge(&origin, "/repos/nobody/1").await?;
    let all_keys: Vec<_> = (1..=25_000).map(|n| json!([format!("owner{}", n % 7), n / 7])).collect();
    for keys in all_keys.chunks(10_000) {
        assert_eq!(
            post_exists(&origin.internal, "repos", json!(keys)).await?.json()["exists"],
            json!(vec![true; keys.len()])
        );
    }
    let reply = post_exists(&origin.internal, "repos", json!(["owner1/0", [0, "owner1"]])).await?;
    assert_eq!(reply.json()["exists"], json!([true, false]));

    let created = origin.internal.send("POST", "/repos", json!({"owner": "Zoë/x", "number": 7})).await?;
    assert_eq!((created.status, created.get_header("location")), (201, "/repos/zo%C3%AB%2Fx/7"));
    assert_eq!(origin.internal.send("PATCH", "/repos/zoe%2Fx/7", json!({"note": "hi"})).await?.status, 200);
    for api in [&origin.public, &edge.api] {
        assert_eq!(
            api.get("/repos/ZOE%2FX/7").await?.json(),
            json!({"owner": "Zoë/x", "number": 7, "note": "hi"})
        );
        let items = api.get("/repos?keys=owner1/2,owner1/9999").await?.json()["items"].take();
        assert_eq!(items, json!([{"owner": "owner1", "number": 2, "note": null}, null]));
        for (path, status) in [("/repos/zoe/7", 404), ("/repos/owner1", 400), ("/repos/owner1/x", 400)] {
            assert_eq!(api.get(path).await?.status, status, "{path}");
        }
    }
    assert_eq!(origin.internal.send("PATCH", "/repos/zoe%2Fx/7", json!({"number": 8})).await?.status, 200);
    assert_eq!(
        [edge.api.get("/repos/zoe%2Fx/7").await?.status, edge.api.get("/repos/zoe%2Fx/8").await?.status],
        [404, 200]
    );
    assert_eq!(origin.internal.send("DELETE", "/repos/zoe%2Fx/8", "").await?.status, 204);
    assert_eq!(edge.api.get("/repos/zoe%2Fx/8").await?.status, 404);
    Ok(())
}

#[tokio::test]
async fn a_large_table_is_fully_scanned_while_rows_move_and_no_lookup_scans_it() -> Result<()> {
    const POST_COUNT: u64 = 120_000;
    let stack = start_servers().await?;
    stack.mysql.run_sql(POSTS).await?;
    // Half of the rows share one login, which fills several pages.
    stack
        .mysql
        .insert_rows("posts", "n, CONCAT(n, '-name'), IF(n % 2, 'crowd', CONCAT('user', n))", POST_COUNT)
        .await?;
    let proxy = Proxy::start(stack.mysql.port).await?;
    let mut midpoint_block = proxy.block(Traffic::Requests, "`id` > ?) ORDER BY");
    let config = [
        TRUST_LOOPBACK_CONFIG,
        &format_guarded_resource("n", "posts", &["name"]),
        &format_guarded_resource("l", "posts", &["login"]),
    ]
    .concat();
    let origin = start_origin_through(&proxy, &stack, &config).await?;
    midpoint_block.wait_for_match().await?;
    stack.mysql.run_sql(&format!("UPDATE posts SET id = 0 WHERE id = {POST_COUNT}")).await?;
    drop(midpoint_block);
    origin.wait_until_protected().await?;

    let count_rows_read = async || {
        stack.mysql.get_status(stack.mysql.server.select_variant("Innodb_rows_read", "Rows_read")).await
    };
    let before = count_rows_read().await?;
    let ids: Vec<_> = (40..=POST_COUNT).step_by(40).collect();
    let names: Vec<_> = ids.iter().map(|id| format!("{id}-name")).collect();
    let logins: Vec<_> = ids.iter().map(|id| format!("user{id}")).chain(["crowd".to_owned()]).collect();
    for (resource, keys) in [("n", names), ("l", logins)] {
        let reply = post_exists(&origin.internal, resource, json!(keys)).await?;
        assert_eq!(reply.status, 200, "{}\n{}", reply.body, origin.process.read_log());
        assert_eq!(reply.json()["exists"], json!(vec![true; keys.len()]));
    }
    let row_count = count_rows_read().await? - before;
    assert!(row_count < 10 * ids.len() as u64, "the lookups read {row_count} rows");
    assert_eq!(send_check(&origin.public, "/n/0-name").await?.get_responder(), "origin filter");
    Ok(())
}

#[tokio::test]
async fn a_key_that_can_not_be_served_or_found_is_rejected_with_its_fix() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql(&format!("{POSTS}; {REPOS}")).await?;
    for (config, fix) in [
        (format_resource("posts", "posts", "login", &["id"], ""), "leave out `columns`"),
        (format_guarded_resource("owners", "repos", &["owner"]), "ADD INDEX (`owner`)"),
    ] {
        assert_output(&stack.install(&config)?, "doctor", 1, &[fix]).await?;
    }
    Ok(())
}
