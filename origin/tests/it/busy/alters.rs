//! `ALTER`s that preserve the keys, and those that can change them.

use fastrand::Rng;

use super::*;

#[tokio::test]
async fn an_index_or_a_comment_keeps_the_filter_and_the_cache() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    warm_cache(&origin, "/users/1").await?;
    for change in [
        "ALTER TABLE users COMMENT 'people', ADD INDEX (name), ALGORITHM = COPY",
        // Each statement adds a hidden column to the rows.
        stack.mysql.server.select_variant(
            "CREATE INDEX lowered ON users ((LOWER(email)))",
            "CREATE UNIQUE INDEX hashed USING HASH ON users (email)",
        ),
        "DROP INDEX name ON users",
        "ALTER TABLE users ENGINE = InnoDB",
    ] {
        stack.mysql.run_sql(change).await?;
        let id = stack.mysql.run_sql("INSERT INTO users (name) VALUES ('new')").await?.last_insert_id();
        assert_eq!(origin.public.get(format!("/users/{id}")).await?.status, 200, "{change}");
        wait_for_replication(&origin, ABSENT_USER).await?;
        assert_eq!(origin.public.get("/users/1").await?.get_responder(), "origin cache", "{change}");
        assert_eq!(get_build_count(&origin, "users").await, 1, "{change}");
    }
    Ok(())
}

/// Generates 1 to 3 clauses that add, drop, rename or move a column, and updates `extra_columns`.
fn generate_clauses(extra_columns: &mut Vec<String>, random: &mut Rng) -> String {
    let (mut clauses, mut untouched) = (Vec::new(), extra_columns.clone());
    random.shuffle(&mut untouched);
    // `AFTER` can only reference a column that no clause drops or renames.
    let mut anchors = ["id", "slug", "name"].map(String::from).to_vec();
    for _ in 0..random.usize(1..=3) {
        let new = format!("c{}", random.u32(..));
        let position = match random.u8(..3) {
            0 => String::new(),
            1 => "FIRST".to_owned(),
            _ => format!("AFTER {}", random.choice(&anchors).unwrap()),
        };
        let old = if random.bool() { untouched.pop() } else { None };
        extra_columns.retain(|column| Some(column) != old.as_ref());
        clauses.push(match (old, random.u8(..3)) {
            (Some(old), 0) => {
                clauses.push(format!("DROP {old}"));
                continue;
            }
            (Some(old), 1) => format!("RENAME COLUMN {old} TO {new}"),
            (Some(old), _) => format!("CHANGE {old} {new} BIGINT NOT NULL DEFAULT 0 {position}"),
            (None, _) => format!("ADD {new} INT NOT NULL DEFAULT 0 {position}"),
        });
        anchors.push(new.clone());
        extra_columns.push(new);
    }
    clauses.join(", ")
}

#[tokio::test]
async fn columns_are_added_dropped_and_reordered_without_a_rebuild_at_any_replication_lag() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql("CREATE TABLE t (name TEXT, id INT PRIMARY KEY, slug INT NOT NULL UNIQUE)").await?;
    let config =
        ["id", "slug"].map(|key| format_resource(key, "t", key, &["name"], "filter = 'exact'")).concat();
    let (origin, proxy) = start_origin_behind_proxy(&stack, &(config + HIGH_RATE_LIMIT_CONFIG)).await?;
    let (mut random, mut extra_columns, mut id) = (Rng::with_seed(1), Vec::new(), 0);
    for _ in 0..12 {
        let (binlog_block, mut statements) = (proxy.block(Traffic::Binlog, ""), String::new());
        for _ in 0..random.usize(1..=4) {
            id += 1;
            statements += &format!(
                "ALTER TABLE t {}; INSERT INTO t (id, slug) VALUES ({id}, {id} + 100), (-{id}, -{id}); \
                 DELETE FROM t WHERE id < 0; UPDATE t SET name = 'round {id}';",
                generate_clauses(&mut extra_columns, &mut random)
            );
        }
        stack.mysql.run_sql(&statements).await?;
        drop(binlog_block);
        for (name, first_key) in [("id", 1), ("slug", 101)] {
            wait_for_replication(&origin, &format!("/{name}/-{id}")).await?;
            let rows =
                warm_cache(&origin, &format!("/{name}{}", format_batch_query(first_key..first_key + id)))
                    .await?;
            assert_eq!(rows.body.matches(&format!("round {id}")).count() as u64, id, "{statements}");
            assert_eq!(
                get_build_count(&origin, name).await,
                1,
                "{statements}\n{}",
                origin.process.read_log()
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_column_of_a_cascading_parent_can_move_with_no_rebuild_of_the_child() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let child = "CREATE TABLE profiles (user BIGINT UNSIGNED PRIMARY KEY, \
        FOREIGN KEY (user) REFERENCES users (id) ON UPDATE CASCADE); INSERT INTO profiles VALUES (1)";
    stack.mysql.run_sql(child).await?;
    let origin = stack.start_origin(&format_resource("profiles", "profiles", "user", &["user"], "")).await?;
    stack.mysql.run_sql("ALTER TABLE users ADD rank_ INT FIRST; UPDATE users SET rank_ = 1").await?;
    wait_for_replication(&origin, "/profiles/150").await?;
    assert_eq!(get_build_count(&origin, "profiles").await, 1);
    stack.mysql.run_sql("UPDATE users SET id = 150 WHERE id = 1").await?;
    assert_eq!(origin.public.get("/profiles/150").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn an_alter_that_can_change_keys_invalidates_the_filter_and_the_origin_stays_ready() -> Result<()> {
    let stack = start_servers().await?;
    let table = "CREATE TABLE t (id INT PRIMARY KEY, made TIMESTAMP, k INT AS (DAY(made)) STORED, u INT, \
        UNIQUE (k), UNIQUE one (u), KEY other (u)); SET time_zone = '+00:00'; \
        INSERT INTO t (id, made, u) VALUES (1, '2027-01-01 23:00', 7)";
    stack.mysql.run_sql(table).await?;
    let config =
        "[resources.k]\ntable = 't'\nkey = 'k'\n[resources.u]\ntable = 't'\nkey = 'u'\nfilter = 'exact'\n";
    let (origin, proxy) = start_origin_behind_proxy(&stack, config).await?;
    let _scan_block = proxy.block(Traffic::Requests, FIRST_PAGE);
    let duplicate_keys = "ALTER TABLE t DROP KEY one; INSERT INTO t (id, u) VALUES (2, 7); \
        ALTER TABLE t COMMENT ''; DELETE FROM t WHERE id = 2; ALTER TABLE t ADD UNIQUE one (u)";
    let time_zone_rebuild = "SET time_zone = '+05:00'; ALTER TABLE t FORCE, ALGORITHM = COPY";
    // A connection that has prepared the scan's statement doesn't send its text again.
    proxy.close_connections();
    for (change, name, key) in [(time_zone_rebuild, "k", 2), (duplicate_keys, "u", 7)] {
        stack.mysql.run_sql(change).await?;
        wait_until(TIMEOUT, async || {
            origin.get_resource_status(name).await["why_no_filter"] == "its filter is being built"
        })
        .await?;
        assert_eq!(post_exists(&origin.internal, name, json!([key])).await?.json()["exists"], json!([true]));
        assert!(origin.is_ready().await);
    }
    Ok(())
}

#[tokio::test]
async fn an_alter_that_drops_rows_or_recomputes_values_invalidates_the_cache() -> Result<()> {
    let stack = start_servers().await?;
    let tables = "CREATE TABLE parts (id INT PRIMARY KEY) PARTITION BY LIST (id) (PARTITION p VALUES IN (1, 2)); \
        INSERT INTO parts VALUES (1), (2); SET time_zone = '+00:00'; \
        CREATE TABLE days (id INT PRIMARY KEY, made TIMESTAMP, day INT AS (DAY(made)) STORED); \
        INSERT INTO days (id, made) VALUES (2, '2027-01-01 23:00')";
    stack.mysql.run_sql(tables).await?;
    let days = "[resources.days]\ntable = 'days'\nkey = 'id'\ncolumns = ['day']\n";
    let origin = stack.start_origin(&(format_resource("parts", "parts", "id", &["id"], "") + days)).await?;
    warm_cache(&origin, "/parts/2").await?;
    warm_cache(&origin, "/days/2").await?;
    let changes = "ALTER TABLE parts REORGANIZE PARTITION p INTO (PARTITION p VALUES IN (1)); \
        SET time_zone = '+05:00'; ALTER TABLE days FORCE, ALGORITHM = COPY";
    stack.mysql.run_sql(changes).await?;
    wait_for_replication(&origin, "/days/9").await?;
    assert_eq!(origin.internal.get("/parts/2").await?.status, 404);
    assert_eq!(origin.internal.get("/days/2").await?.json()["day"], 2);
    Ok(())
}
