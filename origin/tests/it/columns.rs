//! Round trips of each column type between MySQL and JSON.

use crate::app::*;

/// A type, a value in SQL, and its JSON.
const TYPES: &[(&str, &str, &str)] = &[
    ("TINYINT(1)", "-128", "-128"),
    ("INT UNSIGNED ZEROFILL", "4294967295", "4294967295"),
    ("BIGINT", "-9007199254740991", "-9007199254740991"),
    ("BIGINT", "-9007199254740992", r#""-9007199254740992""#),
    ("BIGINT UNSIGNED", "18446744073709551615", r#""18446744073709551615""#),
    (
        "DECIMAL(40,10)",
        "123456789012345678901234567890.0000000010",
        r#""123456789012345678901234567890.0000000010""#,
    ),
    ("DECIMAL(8,2) ZEROFILL", "12.5", r#""12.50""#),
    ("DECIMAL(4,2) ZEROFILL", "0.5", r#""0.50""#),
    ("DECIMAL(4,0) ZEROFILL", "0", r#""0""#),
    ("FLOAT", "1.2345678", "1.2345678"),
    ("DOUBLE", "0.30000000000000004", "0.30000000000000004"),
    ("BIT(1)", "b'1'", "1"),
    ("BIT(64)", "0xFFFFFFFFFFFFFFFF", r#""18446744073709551615""#),
    ("YEAR", "2155", "2155"),
    ("DATE", "'2027-01-02'", r#""2027-01-02""#),
    ("DATE", "'0000-00-00'", r#""0000-00-00""#),
    ("TIME(3)", "'-838:59:58.125'", r#""-838:59:58.125""#),
    ("DATETIME(6)", "'9999-12-31 23:59:59.000001'", r#""9999-12-31T23:59:59.000001""#),
    ("DATETIME", "'0000-00-00 00:00:00'", r#""0000-00-00T00:00:00""#),
    ("TIMESTAMP(3)", "'2027-01-02 09:00:00.5'", r#""2027-01-02T00:00:00.500Z""#),
    ("ENUM('1', 'it''s')", "'it''s'", r#""it's""#),
    ("SET('a', 'b', 'c')", "'c,a'", r#"["a","c"]"#),
    ("SET('a')", "''", "[]"),
    (
        "JSON",
        r#"'{"n": 18446744073709551615, "s": ["é", null]}'"#,
        r#"{"n": 18446744073709551615, "s": ["é", null]}"#,
    ),
    ("BINARY(3)", "0xFF", r#""/wAA""#),
    ("BLOB", "0x00FF10", r#""AP8Q""#),
    ("POINT", "POINT(1, 2)", r#""AAAAAAEBAAAAAAAAAAAA8D8AAAAAAAAAQA==""#),
    ("VARCHAR(20) COLLATE utf8mb4_bin", r#"'😀 "q" \\ \n'"#, r#""😀 \"q\" \\ \n""#),
    ("TEXT CHARACTER SET latin1", "'café €'", r#""café €""#),
    ("CHAR(4) CHARACTER SET gbk", "'用户'", r#""用户""#),
    ("VARCHAR(9) CHARACTER SET utf16", "'@@EMPTY@@'", r#""@@EMPTY@@""#),
    ("VARCHAR(9)", "NULL", "null"),
];

#[tokio::test]
async fn every_type_round_trips_without_loss() -> Result<()> {
    // Neither the server's time zone nor the writer's is UTC.
    let stack =
        Stack::start(get_binary_path(), Topology::from_env()?, &["--default-time-zone=-05:00"]).await?;
    let names = Vec::from_fn(TYPES.len(), |index| format!("c{index}"));
    let join_columns = |part: fn(&str, &(&str, &str, &str)) -> String| {
        names.iter().zip(TYPES).map(|(name, case)| part(name, case)).collect::<Vec<_>>().join(",")
    };
    let (definitions, values) =
        (join_columns(|name, case| format!("{name} {}", case.0)), join_columns(|_, case| case.1.to_owned()));
    let expected = format!("{{{}}}", join_columns(|name, case| format!("\"{name}\":{}", case.2)));
    // The key is the last column, so the binlog decoder must skip a value of every type.
    stack.mysql.run_sql(&format!("CREATE TABLE wide ({definitions}, id SERIAL)")).await?;
    let origin = stack
        .start_origin(&format_resource(
            "wide",
            "wide",
            "id",
            &names.iter().map(String::as_str).collect::<Vec<_>>(),
            "",
        ))
        .await?;

    stack
        .mysql
        .run_sql(&format!("SET sql_mode = '', time_zone = '+09:00'; INSERT INTO wide VALUES ({values}, 1)"))
        .await?;
    assert_eq!(origin.public.get("/wide/1").await?.body, expected);
    assert_eq!(origin.public.get("/wide/1").await?.body, expected, "from the cache");
    assert_eq!(origin.internal.send("POST", "/wide", &expected).await?.body, expected);
    assert_eq!(origin.get_resource_status("wide").await["builds_finished"], 1, "every row event decoded");
    Ok(())
}

#[tokio::test]
async fn reserved_words_and_special_characters_work_as_identifiers() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql("CREATE TABLE `order items` (`select` INT, `a``b \"?` TEXT /*!80013 , INDEX ((`select` + 1)) */); ALTER TABLE `order items` ADD `key` SERIAL").await?;
    let origin = stack
        .start_origin(&format_resource("items", "order items", "key", &["key", "select", "a`b \"?"], ""))
        .await?;
    let row = json!({"key": 1, "select": 2, "a`b \"?": "'; DROP TABLE x; --"});
    assert_eq!(origin.internal.send("POST", "/items", &row).await?.status, 201);
    assert_eq!(origin.public.get("/items/1").await?.json(), row);
    assert_eq!(origin.internal.send("PATCH", "/items/1", json!({"select": 3})).await?.json()["select"], 3);
    assert_eq!(origin.internal.send("DELETE", "/items/1", "").await?.status, 204);
    Ok(())
}

#[tokio::test]
async fn a_row_cached_under_another_list_of_columns_is_never_served() -> Result<()> {
    let app = App::start().await?;
    let narrow =
        app.stack.start_origin(&format_resource("users", "users", "id", &["id", "name"], "")).await?;
    for name in ["first", "second"] {
        app.origin.internal.send("PATCH", "/users/1", json!({"name": name})).await?;
        assert_eq!(app.warm_cache("/users/1").await?.json()["email"], "user1@example.com");
        assert_eq!(narrow.public.get("/users/1").await?.json(), json!({"id": 1, "name": name}));
    }
    Ok(())
}

#[tokio::test]
async fn a_row_too_large_to_cache_is_still_served() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.run_sql("CREATE TABLE files (id SERIAL, body LONGTEXT)").await?;
    let origin = stack.start_origin(&format_resource("files", "files", "id", &["body"], "")).await?;
    stack.mysql.run_sql("INSERT INTO files VALUES (1, REPEAT('x', 20000000))").await?;
    for _ in 0..2 {
        let reply = origin.public.get("/files/1").await?;
        assert_eq!((reply.body.len(), reply.get_responder().as_str()), (20_000_011, "origin mysql"));
    }
    Ok(())
}

#[tokio::test]
async fn a_vector_is_returned_as_its_bytes() -> Result<()> {
    let stack = start_servers().await?;
    // Before MySQL 9 and MariaDB 11.7 there is no `VECTOR`, so a binary column stores the same bytes.
    let has_vectors = stack.mysql.run_sql("CREATE TABLE probe (v VECTOR(2))").await.is_ok();
    let column = if has_vectors { "VECTOR(2)" } else { "VARBINARY(8)" };
    stack.mysql.run_sql(&format!("CREATE TABLE points (v {column}, id SERIAL)")).await?;
    let origin = stack.start_origin(&format_resource("points", "points", "id", &["v"], "")).await?;
    let one_and_two = json!({"v": "AACAPwAAAEA="});
    assert_eq!(origin.internal.send("POST", "/points", &one_and_two).await?.status, 201);
    assert_eq!(origin.public.get("/points/1").await?.json(), one_and_two);
    Ok(())
}
