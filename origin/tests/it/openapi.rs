//! The OpenAPI document, against a fuzzer and a generated client.

use xtask::origin::INTERNAL_TOKEN;
use xtask::python::build_python_command;
use xtask::tools::{self, capture_output};

use crate::app::*;

#[tokio::test]
async fn schemathesis_passes_against_the_openapi_document() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let schema = "CREATE TABLE things (id BINARY(16) PRIMARY KEY, slug VARCHAR(20) UNIQUE, big BIGINT, price DECIMAL(6,2), ratio DOUBLE, \
        state ENUM('new', 'old') NOT NULL DEFAULT 'new', tags SET('a', 'b'), extra JSON, raw BLOB, day DATE, seen TIMESTAMP NULL); \
        INSERT INTO things VALUES (RANDOM_BYTES(16), '0', 1 << 60, 1.5, 0.1, 'old', 'a,b', '[1]', 'x', '2027-01-02', NOW())";
    stack.mysql.run_sql(schema).await?;
    let columns = ["id", "slug", "big", "price", "ratio", "state", "tags", "extra", "raw", "day", "seen"];
    let config = build_users_config()
        + &format_resource("things", "things", "id", &columns, "")
        + &format_resource("slugs", "things", "slug", &columns[1..], "")
        + "[resources.pairs]\ntable = 'things'\nkey = ['slug', 'big']\n";
    let origin = stack.start_origin(&config).await?;
    let document = origin.internal.get("/openapi.json").await?.json();
    assert_eq!(
        document["components"]["schemas"]["things"]["properties"]["price"]["description"],
        "decimal(6,2)"
    );

    let mut schemathesis = build_python_command("schemathesis")?;
    schemathesis
        .current_dir(&origin.installation.directory)
        .arg("--config-file")
        .arg(tools::get_workspace_root().join("origin/tests/schemathesis.toml"));
    schemathesis.args([
        "run",
        &origin.internal.format_url("/openapi.json"),
        "--header",
        &format!("Authorization: Bearer {INTERNAL_TOKEN}"),
    ]);
    capture_output(schemathesis).await.map(drop)
}

#[tokio::test]
async fn a_generated_python_client_type_checks_and_reads_rows() -> Result<()> {
    let stack = start_servers().await?;
    let schema = "CREATE TABLE things (id BIGINT PRIMARY KEY, token BINARY(16) UNIQUE, slug VARCHAR(20) UNIQUE, day DATE, seen TIMESTAMP NULL); \
        SET sql_mode = '', time_zone = '+00:00'; \
        INSERT INTO things VALUES ((1 << 60) + 1, UNHEX(LPAD('7', 32, '0')), 'a b', '2027-01-02', '2027-01-02 03:04:05'), \
        (1, NULL, 'c+d', '0000-00-00', NULL)";
    stack.mysql.run_sql(schema).await?;
    let config = [("things", "id"), ("tokens", "token"), ("slugs", "slug")]
        .map(|(name, key)| format_resource(name, "things", key, &[key, "day", "seen"], ""));
    let origin = stack.start_origin(&config.concat()).await?;

    let directory = origin.installation.directory.path();
    std::fs::write(directory.join("openapi.json"), origin.internal.get("/openapi.json").await?.body)?;
    std::fs::write(directory.join("generator.json"), json!({"post_hooks": []}).to_string())?;
    std::fs::write(directory.join("main.py"), include_str!("../clients/generated_client.py"))?;
    let run_program = async |program, arguments: &str| {
        let mut command = build_python_command(program)?;
        command.args(arguments.split(' ')).current_dir(directory);
        capture_output(command).await
    };
    let generate = "generate --path openapi.json --config generator.json --meta none --fail-on-warning";
    run_program("openapi-python-client", generate).await?;
    run_program("mypy", "--follow-imports=silent main.py").await?;
    let output =
        run_program("python", &format!("main.py {} {INTERNAL_TOKEN}", origin.internal.format_url("")))
            .await?;
    assert_eq!(output, "passed\n");

    let ambiguous = origin.public.get("/slugs?keys=a+b,c+d").await?;
    assert!(ambiguous.status == 400 && ambiguous.body.contains("item 2"), "{ambiguous:?}");
    Ok(())
}
