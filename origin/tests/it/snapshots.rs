//! `nullgate snapshot`, and `publish --out -`.

use std::fs::File;

use crate::app::*;

/// The exit code and the output of `snapshot contains`.
fn run_contains(installation: &Installation, file: &str, keys: impl AsRef<[u8]>) -> Result<(i32, String)> {
    let path = installation.directory.path().join("keys");
    std::fs::write(&path, keys)?;
    let output =
        installation.build_command(&format!("snapshot contains {file}")).stdin(File::open(path)?).output()?;
    Ok((output.status.code().unwrap(), String::from_utf8(output.stdout)?))
}

#[tokio::test]
async fn a_published_snapshot_can_be_piped_and_queried_with_no_server() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let tables = "CREATE TABLE tags (name VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY); INSERT INTO tags VALUES ('Café'); \
        CREATE TABLE pairs (a INT, b VARCHAR(9), PRIMARY KEY (a, b)); INSERT INTO pairs VALUES (7, '007'); \
        CREATE TABLE things (id BINARY(16) PRIMARY KEY); INSERT INTO things VALUES (UNHEX('0a000000000040008000000000000000')); \
        CREATE TABLE blobs (id VARBINARY(9) PRIMARY KEY); INSERT INTO blobs VALUES (x'ff01'), ('abcd'); \
        CREATE TABLE chunks (a INT, b VARBINARY(9), PRIMARY KEY (a, b)); INSERT INTO chunks VALUES (7, x'ff01')";
    stack.mysql.run_sql(tables).await?;
    let config = build_users_config()
        + &format_resource("tags", "tags", "name", &["name"], "")
        + &format_resource("things", "things", "id", &["id"], "")
        + &format_resource("blobs", "blobs", "id", &["id"], "")
        + "[resources.chunks]\ntable = 'chunks'\nkey = ['a', 'b']\n"
        + "[resources.pairs]\ntable = 'pairs'\nkey = ['a', 'b']";
    let (publisher, reader) = (stack.install(&config)?, Installation::empty(get_binary_path())?);
    for name in ["users", "tags", "things", "pairs", "blobs", "chunks"] {
        let output = publisher.build_command(&format!("publish {name} --out -")).output()?;
        assert!(output.status.success() && output.stdout.starts_with(b"NULLGATE"), "{:?}", output.status);
        std::fs::write(reader.directory.path().join(name), output.stdout)?;
    }
    assert!(!publisher.directory.path().join("-").exists());
    drop(stack);

    assert_output(&reader, "snapshot inspect users", 0, &["version 1", "bloom", "about 199"]).await?;
    assert_output(&reader, "snapshot inspect tags", 0, &["version 2", "by the key's collation"]).await?;
    let expected_output = (1, "maybe\t7\nabsent\t150\nmaybe\t007\n".to_owned());
    let crlf_input = "\u{feff}7\r\n\r\n150\r\n007";
    assert_eq!(run_contains(&reader, "users", "7\n150\n007\n")?, expected_output);
    assert_eq!(run_contains(&reader, "users", "7\r150\r  \r007\r")?, expected_output);
    assert_eq!(run_contains(&reader, "users", crlf_input)?, expected_output);
    assert_eq!(
        run_contains(&reader, "users", Vec::from_iter(crlf_input.encode_utf16().flat_map(u16::to_le_bytes)))?,
        expected_output
    );
    assert_eq!(run_contains(&reader, "tags", "CAFE \ntea\n")?.1, "maybe\tCAFE \nabsent\ttea\n");
    assert_eq!(run_contains(&reader, "things", "0A000000-0000-4000-8000-000000000000")?.0, 0);
    assert_eq!(run_contains(&reader, "pairs", "007/007\n7/7\n")?.1, "maybe\t007/007\nabsent\t7/7\n");
    for (file, present, absent) in [
        ("users", "100.0", "1500"),
        ("users", "1e2", "150.0"),
        ("things", "CgAAAAAAQACAAAAAAAAAAA==", "CwAAAAAAQACAAAAAAAAAAA=="),
        ("blobs", "/wE=", "/wI="),
        ("blobs", "abcd", "abce"),
        ("chunks", "7.0/%2FwE=", "7/%2FwI="),
    ] {
        let expected = format!("maybe\t{present}\nabsent\t{absent}\n");
        assert_eq!(run_contains(&reader, file, format!("{present}\n{absent}"))?.1, expected);
    }

    let mut damaged = std::fs::read(reader.directory.path().join("users"))?;
    damaged[100] ^= 1;
    std::fs::write(reader.directory.path().join("damaged"), damaged)?;
    assert_output(&reader, "snapshot inspect damaged", 2, &["damaged", "checksum"]).await?;
    assert_output(&reader, "snapshot inspect /dev/zero", 2, &["not a Nullgate snapshot"]).await.map(drop)
}

#[tokio::test]
async fn the_snapshots_of_every_format_version_can_be_inspected() -> Result<()> {
    let reader = Installation::empty(get_binary_path())?;
    for (name, expected_phrases) in [
        ("v1-bloom", ["version 1", "bloom"]),
        ("v1-cuckoo", ["version 1", "cuckoo"]),
        ("v1-exact", ["version 1", "exact"]),
        ("v2-folding", ["version 2", "collation"]),
    ] {
        let fixture =
            xtask::tools::get_workspace_root().join(format!("shared/tests/fixtures/snapshot-{name}.bin"));
        std::fs::copy(fixture, reader.directory.path().join(name))?;
        assert_output(&reader, &format!("snapshot inspect {name}"), 0, &expected_phrases).await?;
        // The second key is also valid base64.
        for key in ["987654321", "98765432"] {
            assert_eq!(run_contains(&reader, name, key)?, (1, format!("absent\t{key}\n")), "{name}");
        }
    }
    Ok(())
}
