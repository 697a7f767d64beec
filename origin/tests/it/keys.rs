//! Each key type, as decoded from a scan and from the binlog.

use crate::app::*;

struct Case {
    column: &'static str,
    settings: &'static str,
    /// SQL values and their URL path segments. The first half is inserted before the origin starts.
    rows: &'static [(&'static str, &'static str)],
    missing: &'static [&'static str],
    invalid: &'static [&'static str],
}

const fn build_case(
    column: &'static str,
    rows: &'static [(&str, &str)],
    missing: &'static [&str],
    invalid: &'static [&str],
) -> Case {
    Case { column, settings: "", rows, missing, invalid }
}

const CASES: &[Case] = &[
    build_case(
        "TINYINT",
        &[("-128", "-128"), ("0", "0"), ("127", "127"), ("-1", "-1")],
        &["5"],
        &["128", "-129"],
    ),
    build_case("SMALLINT UNSIGNED ZEROFILL", &[("7", "7"), ("65535", "65535")], &["8"], &["00007", "-1"]),
    build_case("MEDIUMINT", &[("8388607", "8388607"), ("-8388608", "-8388608")], &["1"], &["8388608"]),
    build_case("INT UNSIGNED", &[("1", "1"), ("4294967295", "4294967295")], &["2"], &["4294967296"]),
    Case { settings: "min_key = -5", ..build_case("INT", &[("-5", "-5"), ("0", "0")], &["1"], &["-6"]) },
    build_case(
        "BIGINT UNSIGNED",
        &[("18446744073709551614", "18446744073709551614"), ("18446744073709551615", "18446744073709551615")],
        &["18446744073709551613"],
        &["18446744073709551616"],
    ),
    Case {
        settings: "filter = \"exact\"",
        ..build_case(
            "BIGINT",
            &[("9007199254740993", "9007199254740993"), ("-9223372036854775808", "-9223372036854775808")],
            &["9007199254740992"],
            &[],
        )
    },
    build_case(
        "CHAR(36)",
        &[
            ("'system'", "system"),
            ("'AAAAAAAA-0000-4000-8000-000000000001'", "aaaaaaaa-0000-4000-8000-000000000001"),
            ("'bbbbbbbb-0000-4000-8000-000000000001'", "BBBBBBBB-0000-4000-8000-000000000001"),
            ("'no UUID'", "no%20uuid"),
        ],
        &["cccccccc-0000-4000-8000-000000000001", "aaaaaaaa000040008000000000000001"],
        &["aaaaaaaa-0000-4000-8000-0000000000010"],
    ),
    build_case(
        "BINARY(16)",
        &[
            ("x'aaaaaaaa000040008000000000000001'", "AAAAAAAA-0000-4000-8000-000000000001"),
            ("x'bbbbbbbb000040008000000000000000'", "bbbbbbbb-0000-4000-8000-000000000000"),
        ],
        &["cccccccc-0000-4000-8000-000000000001"],
        &["1"],
    ),
    Case {
        settings: "key_format = \"swapped_uuid\"",
        ..build_case(
            "BINARY(16)",
            &[
                ("x'1def89ab012345678000000000000001'", "01234567-89ab-1def-8000-000000000001"),
                ("x'1def89ab012345678000000000000002'", "01234567-89ab-1def-8000-000000000002"),
            ],
            &["1def89ab-0123-4567-8000-000000000001"],
            &[],
        )
    },
    Case {
        settings: "key_format = \"hex\"",
        ..build_case(
            "BINARY(4)",
            &[
                ("x'ab00cd01'", "AB00cd01"),
                ("x'ff000000'", "ff000000"),
                ("x'ee000000'", "ee000000"),
                ("x'00000000'", "00000000"),
            ],
            &["ee000001"],
            &["ee", "ee0000000", "ee00000g"],
        )
    },
    Case {
        settings: "key_format = \"text\"",
        ..build_case("CHAR(36)", &[("'one'", "one"), ("'two'", "two")], &["two%20"], &[])
    },
    build_case(
        "VARCHAR(20)",
        &[
            ("'Alice'", "aLICE"),
            ("'naïve'", "NA%C3%AFVE"),
            ("'a/b?c#d {e}'", "a%2Fb%3Fc%23d%20%7Be%7D"),
            ("'Bob+x@Example.com'", "bob+x@example.com"),
            ("'用户😀'", "%E7%94%A8%E6%88%B7%F0%9F%98%80"),
            ("'@@EMPTY@@'", "@@EMPTY@@"),
        ],
        &["naiv", "alice%20", "'%20OR%20''='"],
        &["123456789012345678901"],
    ),
    build_case(
        "VARCHAR(20) COLLATE utf8mb4_bin",
        &[("'Alice'", "Alice"), ("'alice'", "alice")],
        &["ALICE"],
        &[],
    ),
    build_case(
        "VARCHAR(20) COLLATE utf8mb4_tr_0900_ai_ci",
        &[("'ILIK'", "ILIK"), ("'ilik'", "ilik")],
        &["Ilik"],
        &[],
    ),
    build_case(
        "VARCHAR(20) CHARACTER SET latin1",
        &[("'Café'", "caf%C3%A9"), ("'?'", "%3F"), ("'€uro'", "%E2%82%ACURO")],
        &["%F0%9F%98%80"],
        &[],
    ),
    build_case(
        "VARBINARY(20)",
        &[("'Raw'", "Raw"), ("0xFE00", "%FE%00"), ("'né'", "n%C3%A9"), ("0xFF", "%FF"), ("''", "")],
        &["raw", "%FE"],
        &["123456789012345678901"],
    ),
    build_case(
        "VARCHAR(3) COLLATE utf8mb4_general_ci",
        &[("''", ""), ("'bob'", "bob%20%20")],
        &["bo"],
        &["bobs"],
    ),
    Case {
        settings: "pattern = \"[A-Z]+-[0-9]+\"",
        ..build_case("VARCHAR(20)", &[("'post-1'", "POST-1"), ("'post-2'", "post-2")], &["post-3"], &["post"])
    },
];

#[tokio::test]
async fn every_kind_of_key_has_one_canonical_form_at_both_hops() -> Result<()> {
    let stack = start_servers().await?;
    let insert = async |table: usize, rows: &[(&str, &str)]| {
        let values: Vec<_> = rows.iter().map(|(value, _)| format!("({value})")).collect();
        stack.mysql.run_sql(&format!("INSERT INTO t{table} (k) VALUES {}", values.join(", "))).await
    };
    let mut config = HIGH_RATE_LIMIT_CONFIG.to_owned();
    for (table, case) in CASES.iter().enumerate() {
        stack
            .mysql
            .run_sql(&format!(
                "CREATE TABLE t{table} (id SERIAL PRIMARY KEY, k {} UNIQUE)",
                stack.mysql.server.translate_collations(case.column)
            ))
            .await?;
        stack.mysql.run_sql(&format!("INSERT INTO t{table} (k) VALUES (NULL)")).await?;
        insert(table, &case.rows[..case.rows.len() / 2]).await?;
        config +=
            &format_resource(&format!("t{table}"), &format!("t{table}"), "k", &["id", "k"], case.settings);
    }
    let origin = stack.start_origin(&config).await?;
    let edge = Worker::start_edge(origin.public.port).await?;

    for (table, case) in CASES.iter().enumerate() {
        edge.warm_up(&format!("/t{table}/{}", case.missing[0])).await?;
        insert(table, &case.rows[case.rows.len() / 2..]).await?;
        for api in [&edge.api, &origin.public] {
            let get = async |key: &str| api.get(format!("/t{table}/{key}")).await;
            for (value, path_segment) in case.rows {
                let id =
                    stack.mysql.query_text(&format!("SELECT id FROM t{table} WHERE k = {value}")).await?;
                assert_eq!(
                    get(path_segment).await?.json()["id"].to_string(),
                    id,
                    "{}: {path_segment}",
                    case.column
                );
            }
            for (keys, layer) in [(case.missing, "filter"), (case.invalid, "validation")] {
                for key in keys {
                    assert!(get(key).await?.get_responder().ends_with(layer), "{}: {key}", case.column);
                }
            }
        }
        assert_eq!(
            origin.get_resource_status(&format!("t{table}")).await["builds_finished"],
            1,
            "{} must be applied through the journal",
            case.column
        );
    }
    Ok(())
}

#[tokio::test]
async fn an_auto_increment_column_can_store_zero_and_negative_ids() -> Result<()> {
    let stack = start_servers().await?;
    let schema = "CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY); \
        SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO'; INSERT INTO t VALUES (0), (-1)";
    stack.mysql.run_sql(schema).await?;
    let origin =
        stack.start_origin(&(format_resource("t", "t", "id", &["id"], "") + HIGH_RATE_LIMIT_CONFIG)).await?;
    let edge = start_warm_edge(&origin, "/t/-2").await?;
    assert_eq!(origin.internal.send("POST", "/t", json!({"id": -2})).await?.get_header("location"), "/t/-2");
    for id in [0, -1, -2] {
        assert_eq!(edge.api.get(format!("/t/{id}")).await?.json(), json!({"id": id}));
    }
    Ok(())
}

#[tokio::test]
async fn without_a_filter_a_key_that_the_column_can_not_store_finds_no_row() -> Result<()> {
    let mut stack = start_servers().await?;
    let schema = "CREATE TABLE t (s BIGINT PRIMARY KEY, u BIGINT UNSIGNED UNIQUE, k VARCHAR(4) CHARACTER SET latin1 UNIQUE); \
        INSERT INTO t VALUES (-1, 18446744073709551615, '?'), (9223372036854775807, 0, 'Café')";
    stack.mysql.run_sql(schema).await?;
    let origin = stack
        .start_origin(&["s", "u", "k"].map(|key| format_resource(key, "t", key, &["k"], "")).concat())
        .await?;
    stack.redis.nodes.iter_mut().for_each(|node| node.process.kill());
    stack.mysql.run_sql("INSERT INTO t (s) VALUES (1)").await?;
    for (path, status) in
        [("/s/18446744073709551615", 400), ("/u/-1", 400), ("/k/cafes", 400), ("/k/😀", 404)]
    {
        assert_eq!(origin.public.get(path).await?.status, status, "{path}");
        assert_eq!(origin.internal.send("DELETE", path, "").await?.status, status, "{path}");
    }
    let found = origin.public.get("/k/cafe").await?;
    assert_eq!((found.json(), found.get_responder().as_str()), (json!({"k": "Café"}), "origin mysql"));
    Ok(())
}

#[tokio::test]
async fn two_resources_share_a_table_and_a_change_of_key_moves_the_row() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql("ALTER TABLE users ADD UNIQUE (email)").await?;
    let app = App::start_on_stack(
        stack,
        &(build_users_config() + &format_resource("by-email", "users", "email", &["name", "email"], "")),
    )
    .await?;
    app.warm_cache("/by-email/user1@example.com").await?;
    app.warm_cache("/users/1").await?;

    let moved = app
        .origin
        .internal
        .send("PATCH", "/by-email/user1@example.com", json!({"email": "New@example.com"}))
        .await?;
    assert_eq!(moved.json(), json!({"name": "user 1", "email": "New@example.com"}));
    assert_eq!(app.get("/by-email/user1@example.com").await?.status, 404);
    assert_eq!(app.get("/by-email/new@example.com").await?.status, 200);
    assert_eq!(app.get("/users/1").await?.json()["email"], "New@example.com");

    app.run_sql("UPDATE users SET id = 150 WHERE id = 1").await?;
    assert_eq!((app.get(ABSENT_USER).await?.status, app.get("/users/1").await?.status), (200, 404));
    Ok(())
}

#[tokio::test]
async fn a_soft_deleted_row_is_missing_and_a_restored_one_is_found_immediately() -> Result<()> {
    // The last element compares Nullgate's soft-delete marker with one written directly in SQL.
    for (column, mark, unmark, comparison) in [
        ("DATETIME NULL", "NOW()", "NULL", "TIMESTAMPDIFF(HOUR, a.gone, b.gone) = 0"),
        ("INT NOT NULL DEFAULT 0", "1", "0", "a.gone = b.gone"),
    ] {
        let stack = add_users(
            Stack::start(get_binary_path(), Topology::from_env()?, &["--default-time-zone=-05:00"]).await?,
        )
        .await?;
        stack
            .mysql
            .run_sql(&format!(
                "ALTER TABLE users ADD gone {column}; UPDATE users SET gone = {mark} WHERE id = 1"
            ))
            .await?;
        let app = App::start_on_stack(
            stack,
            &format!("{HIGH_RATE_LIMIT_CONFIG}{USERS_CONFIG}soft_delete = \"gone\""),
        )
        .await?;
        assert_eq!(app.get("/users?keys=1").await?.json(), json!({"items": [null]}));
        assert_eq!(app.origin.internal.send("PATCH", "/users/1", json!({"name": "x"})).await?.status, 404);
        for _ in 0..10 {
            assert_eq!(app.warm_cache("/users/1").await?.status, 404);
            app.run_sql(&format!("UPDATE users SET gone = {unmark} WHERE id = 1")).await?;
            assert_eq!(app.get("/users/1").await?.status, 200);
            assert_eq!(app.origin.internal.send("DELETE", "/users/1", "").await?.status, 204);
        }
        app.warm_cache("/users/2").await?;
        app.run_sql(&format!(
            "SET time_zone = @@global.time_zone; UPDATE users SET gone = {mark} WHERE id = 2"
        ))
        .await?;
        app.wait_for_replication().await?;
        assert_eq!(app.get("/users/2").await?.status, 404, "soft-deleted directly in SQL");
        assert_eq!(
            app.stack
                .mysql
                .query_text(&format!("SELECT {comparison} FROM users a, users b WHERE a.id = 1 AND b.id = 2"))
                .await?,
            "1"
        );
        assert_eq!(app.stack.mysql.query_text("SELECT name FROM users WHERE id = 1").await?, "user 1");
    }
    Ok(())
}

#[tokio::test]
async fn a_sha256_key_is_hex_in_init_rows_writes_and_guards() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql("CREATE TABLE blobs (content_id BINARY(32) PRIMARY KEY, size INT)").await?;
    // More than one page of a scan.
    stack.mysql.insert_rows("blobs", "UNHEX(SHA2(n, 256)), n", MANY_ROWS).await?;
    let columns = ["content_id", "size"];
    let without_format = stack.install(&format_resource("blobs", "blobs", "content_id", &columns, ""))?;
    assert_output(&without_format, "doctor", 1, &["binary(32), which needs `key_format = \"hex\"`"]).await?;
    let generated = Installation::empty(get_binary_path())?
        .with_variable("NULLGATE_MYSQL_URL", &xtask::mysql::format_url(stack.mysql.port));
    assert_output(&generated, "init", 0, &[]).await?;
    assert!(std::fs::read_to_string(generated.get_config_path())?.contains("\nkey_format = \"hex\""));

    let settings = "key_format = 'hex'\nguards = ['/b/{content_id}']";
    let resource = format_resource("blobs", "blobs", "content_id", &columns, settings);
    let origin = stack.start_origin(&[TRUST_LOOPBACK_CONFIG, RESP_CONFIG, &resource].concat()).await?;
    assert_eq!(origin.get_resource_status("blobs").await["filter"]["keys"], MANY_ROWS);
    let (stored, added) = (stack.mysql.query_text("SHA2(7, 256)").await?, format!("{:0<64}", "ab"));
    let row = origin.public.get(format!("/blobs/{}", stored.to_uppercase())).await?.json();
    assert_eq!(row, json!({"content_id": stored, "size": 7}));
    assert_eq!(send_check(&origin.public, &format!("/b/{added}")).await?.status, 404);

    assert_eq!(origin.internal.send("POST", "/blobs", json!({"content_id": "ab"})).await?.status, 422);
    let created = origin.internal.send("POST", "/blobs", json!({"content_id": added})).await?;
    assert_eq!(created.get_header("location"), format!("/blobs/{added}"));
    assert_eq!(send_check(&origin.public, &format!("/b/{added}")).await?.status, 200);
    let base64 = stack.mysql.query_text("TO_BASE64(UNHEX(SHA2(7, 256)))").await?;
    let exists = post_exists(&origin.internal, "blobs", json!([added, base64, "ab"])).await?;
    assert_eq!(exists.json()["exists"], json!([true, true, false]));
    let raw_digest = redis::cmd("BF.EXISTS").arg("blobs").arg(hex::decode(&stored)?).take();
    assert!(origin.resp.query::<bool>(&raw_digest).await?);
    Ok(())
}
