//! Unchanged Redis clients, and the manual's examples.

use std::process::Command;

use xtask::python::build_python_command;
use xtask::tools::{self, build_node_command, capture_output};

use super::*;

async fn run_script(mut interpreter: Command, origin: &Origin, arguments: &[&str]) -> Result<String> {
    interpreter.args(arguments).env("NULLGATE_URL", origin.resp.format_url());
    capture_output(interpreter).await
}

/// Asserts that the guide shows the example at `path`, that it reads rows, and how it fails without Nullgate.
async fn assert_example_works(build_interpreter: impl Fn() -> Result<Command>, path: &str) -> Result<()> {
    let read_file = |path| std::fs::read_to_string(tools::get_workspace_root().join(path));
    assert!(
        read_file("docs/call-from-code.md")?.contains(&read_file(path)?),
        "the guide differs from {path}"
    );
    let (_stack, mut origin) = start_origin("", "").await?;
    assert_eq!(run_script(build_interpreter()?, &origin, &[path, "150"]).await?, "false\nnull\n");
    let output = run_script(build_interpreter()?, &origin, &[path, "7"]).await?;
    assert!(output.starts_with("true\n") && output.contains("user7@example.com"), "{output}");
    origin.process.kill();
    let failure = run_script(build_interpreter()?, &origin, &[path, "150"]).await.unwrap_err().to_string();
    assert!(failure.lines().nth(1) == Some("true") && !failure.contains("\nnull\n"), "{failure}");
    Ok(())
}

#[tokio::test]
async fn the_python_example_works() -> Result<()> {
    assert_example_works(|| build_python_command("python"), "examples/users.py").await
}

#[tokio::test]
async fn the_node_example_works() -> Result<()> {
    assert_example_works(|| build_node_command("node"), "examples/users.ts").await
}

#[tokio::test]
async fn redis_py_works_unchanged_in_python() -> Result<()> {
    let (_stack, origin) = start_origin("", RENAMED_KEYS_CONFIG).await?;
    let output =
        run_script(build_python_command("python")?, &origin, &["origin/tests/clients/redis_py.py"]).await?;
    assert_eq!(output, "passed\n");
    Ok(())
}

#[tokio::test]
async fn node_redis_ioredis_and_redis_cli_work_unchanged() -> Result<()> {
    let (_stack, origin) = start_origin("", RENAMED_KEYS_CONFIG).await?;
    let output =
        run_script(build_node_command("node")?, &origin, &["origin/tests/clients/node_clients.ts"]).await?;
    assert_eq!(output, "passed\n");

    for (arguments, expected) in [
        ("BF.MEXISTS bf:user_ids 1 150", "1\n0\n"),
        ("-3 --no-raw BF.EXISTS bf:user_ids 150", "(false)\n"),
        ("-n 0 GET user:150", "@@EMPTY@@\n"),
    ] {
        let mut cli = tools::build_command(tools::REDIS.resolve_path()?.with_file_name("redis-cli"));
        cli.args(["-p", &origin.resp.port.to_string()])
            .args(arguments.split(' '))
            .env("REDISCLI_AUTH", INTERNAL_TOKEN);
        assert_eq!(capture_output(cli).await?, expected);
    }
    Ok(())
}
