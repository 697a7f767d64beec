//! The forms in which `exists` and `explain` take a key.

use crate::app::*;

const TABLES: &str = "CREATE TABLE numbers (id BIGINT UNSIGNED PRIMARY KEY); \
    INSERT INTO numbers VALUES (0), (100), (9007199254740993), (18446744073709551615); \
    CREATE TABLE codes (id VARCHAR(9) PRIMARY KEY); INSERT INTO codes VALUES ('100'), ('2.50'), ('abc'); \
    CREATE TABLE blobs (id VARBINARY(9) PRIMARY KEY); INSERT INTO blobs VALUES (x'ff01'), ('abcd'), ('100'), (''); \
    CREATE TABLE uuids (id BINARY(16) PRIMARY KEY); INSERT INTO uuids VALUES (x'00112233445566778899aabbccddeeff'); \
    CREATE TABLE parts (name VARCHAR(9), hash VARBINARY(9), number BIGINT, uuid BINARY(16), \
        PRIMARY KEY (name, hash, number, uuid)); \
    INSERT INTO parts SELECT 'a/b', x'ff01', 9007199254740993, id FROM uuids; \
    CREATE TABLE pairs (a VARBINARY(9), b VARBINARY(9), PRIMARY KEY (a, b)); \
    INSERT INTO pairs VALUES ('abcd', x'ff01'), ('a/b', 'c'), ('x%2Fy', 'z')";

async fn start_origin() -> Result<(Origin, Stack)> {
    let stack = start_servers().await?;
    stack.mysql.run_sql(TABLES).await?;
    let part_columns = ["name", "hash", "number", "uuid"];
    let mut config = ["numbers", "codes", "blobs", "uuids"]
        .map(|name| format_resource(name, name, "id", &["id"], ""))
        .concat();
    config += &format_resource("swapped", "uuids", "id", &["id"], "key_format = 'swapped_uuid'");
    config +=
        &format!("[resources.parts]\ntable = 'parts'\nkey = {part_columns:?}\ncolumns = {part_columns:?}\n");
    config += "[resources.pairs]\ntable = 'pairs'\nkey = ['a', 'b']\n";
    Ok((stack.start_origin(&config).await?, stack))
}

/// `elements` is JSON text, because `json!` would normalize and round its numbers.
async fn post_exists_json(origin: &Origin, name: &str, elements: &str) -> Result<Reply> {
    origin
        .internal
        .send("POST", &format!("/_nullgate/exists/{name}"), format!(r#"{{"keys": [{elements}]}}"#))
        .await
}

#[tokio::test]
async fn exists_takes_each_key_as_its_row_shows_it() -> Result<()> {
    let (origin, _stack) = start_origin().await?;
    let uuid = "00112233-4455-6677-8899-aabbccddeeff";
    for (name, path, columns) in [
        ("numbers", "18446744073709551615", &["id"][..]),
        ("blobs", "%FF%01", &["id"]),
        ("blobs", "abcd", &["id"]),
        ("uuids", uuid, &["id"]),
        ("swapped", "44556677-2233-0011-8899-aabbccddeeff", &["id"]),
        ("parts", &format!("a%2Fb/%FF%01/9007199254740993/{uuid}"), &["name", "hash", "number", "uuid"]),
    ] {
        let row = origin.internal.get(format!("/{name}/{path}")).await?.json();
        let key = match columns {
            [column] => row[column].clone(),
            _ => columns.iter().map(|column| row[column].clone()).collect(),
        };
        let reply = post_exists(&origin.internal, name, json!([key])).await?;
        assert_eq!(reply.json()["exists"], json!([true]), "{name}: {row} {reply:?}");
    }
    Ok(())
}

#[tokio::test]
async fn exists_is_true_if_any_candidate_key_has_a_row() -> Result<()> {
    let (origin, _stack) = start_origin().await?;
    let stored_bytes = r#""ABEiM0RVZneImaq7zN3u/w==", "00112233445566778899AABBCCDDEEFF""#;
    for (name, present, absent) in [
        (
            "numbers",
            r#"100.0, 1e2, 1.00E+2, "100.0", "1e2", "0100", "+100", -0.0"#,
            r#"101.0, 100.5, "abc", """#,
        ),
        (
            "numbers",
            r#"9007199254740993.0, "9007199254740993""#,
            "9007199254740992.0, 100.00000000000000000001",
        ),
        ("numbers", "1.8446744073709551615e19", r#"18446744073709551616, 1e300, "1e999999999999""#),
        ("codes", "100, 100.0, 1e2, 2.50", r#""100.0", 101, "YWJj""#),
        ("blobs", r#""/wE=", "abcd", "YWJjZA==", 100, 100.0, """#, r#""/wI=", "abce", "not base64""#),
        ("uuids", stored_bytes, r#""ABEiM0RVZneImaq7zN3u/g==", "/wE=", 7"#),
        ("swapped", stored_bytes, r#""00112233-4455-6677-8899-aabbccddeeff""#),
        (
            "pairs",
            r#"["abcd", "/wE="], ["YWJjZA==", "/wE="], ["a/b", "c"]"#,
            r#"["abcd", "/wI="], ["a%2Fb", "c"]"#,
        ),
        ("pairs", r#""a%2Fb/c", "x%2Fy/z", "abcd/%FF%01", "abcd/%2FwE=""#, r#""a/b%2Fc""#),
    ] {
        let mut expected = Vec::new();
        for (elements, has_row) in [(absent, false), (present, true), (absent, false)] {
            let elements: Vec<serde_json::Value> = serde_json::from_str(&format!("[{elements}]"))?;
            expected.extend(vec![has_row; elements.len()]);
        }
        let reply = post_exists_json(&origin, name, &[absent, present, absent].join(", ")).await?;
        assert_eq!(reply.json()["exists"], json!(expected), "{name}: {present} {reply:?}");
    }
    Ok(())
}

#[tokio::test]
async fn exists_rejects_an_element_of_the_wrong_shape_and_names_its_index() -> Result<()> {
    let (origin, _stack) = start_origin().await?;
    for (name, elements, expected_detail) in [
        ("numbers", r#"{"id": 100}"#, "`keys[0]` is an object"),
        ("numbers", "100, [100]", "`keys[1]` is an array, but the key has one column"),
        ("numbers", "100, []", "`keys[1]` is an array"),
        ("numbers", r#"100, "abc", null"#, "`keys[2]` is null"),
        ("codes", "true", "`keys[0]` is a boolean"),
        ("pairs", r#"["a", "b"], ["a", ["b"]]"#, "`keys[1][1]` is an array"),
        ("pairs", r#"[null, "b"]"#, "`keys[0][0]` is null"),
        ("pairs", r#"{"a": "a/b", "b": "c"}"#, "`keys[0]` is an object"),
        ("pairs", r#"["a"]"#, "`keys[0]` must have 2 parts"),
        ("pairs", r#"["a", "b", "c"]"#, "part count is 3"),
        ("pairs", r#""a/b/c""#, "part count is 3"),
        ("pairs", r#""abcd""#, "part count is 1"),
        ("pairs", "7", "part count is 1"),
    ] {
        let reply = post_exists_json(&origin, name, elements).await?;
        assert_eq!(
            (reply.status, &reply.json()["type"]),
            (400, &json!("urn:nullgate:problem:invalid-key")),
            "{elements}"
        );
        assert!(reply.body.contains(expected_detail), "{elements}: {reply:?}");
    }
    Ok(())
}

#[tokio::test]
async fn exists_limits_the_candidate_keys_of_a_request() -> Result<()> {
    let stack = start_servers().await?;
    let columns = Vec::from_iter((0..16).map(|index| format!("c{index}")));
    let definitions: String = columns.iter().map(|column| format!("{column} VARBINARY(4), ")).collect();
    stack
        .mysql
        .run_sql(&format!("CREATE TABLE wide ({definitions}PRIMARY KEY ({}))", columns.join(", ")))
        .await?;
    let origin =
        stack.start_origin(&format!("[resources.wide]\ntable = 'wide'\nkey = {columns:?}\n")).await?;
    // Each key has 2^16 candidates, so the third exceeds the limit.
    let reply = post_exists(&origin.internal, "wide", json!(vec![["abcd"; 16]; 3])).await?;
    assert!(reply.status == 400 && reply.body.contains("`keys[2]` exceeds"), "{reply:?}");
    Ok(())
}

#[tokio::test]
async fn explain_shows_each_candidate_key() -> Result<()> {
    let (origin, _stack) = start_origin().await?;
    for (arguments, expected_phrases) in [
        ("blobs /wE=", [r#"mysql     a row: {"id":"/wE="}"#, "mysql     no row"]),
        ("numbers 100.0", [r#"mysql     a row: {"id":100}"#, "validation answers 400"]),
        ("pairs a%2Fb/c", ["key       a%2Fb/c", "mysql     a row"]),
    ] {
        assert_output(&origin.installation, &format!("explain {arguments}"), 0, &expected_phrases).await?;
    }
    Ok(())
}
