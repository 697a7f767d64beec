//! `cargo xtask test` and `cargo xtask history`.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use xtask::edge::{self, BUNDLE_VARIABLE};
use xtask::origin::BINARY_VARIABLE;
use xtask::redis::{self, MODULE_VARIABLE, TOPOLOGY_VARIABLE, Topology};
use xtask::server::{SERVER_VARIABLE, Server};
use xtask::stack::IN_MEMORY_VARIABLE;
use xtask::tools::{self, build_cargo_command};

use crate::{imports, lint};

/// The quick run is the unit tests plus these: the format parsers, and one path through each layer.
const QUICK_TESTS: [&str; 11] = [
    "limiter::",
    "parsers::",
    "templates::",
    "a_check_refuses_only",
    "redisbloom::",
    "each_layer_answers",
    "bad_input_gets_the_same",
    "every_kind_of_key",
    "every_origin_and_edge_serves",
    "a_statement_with_no_row_events",
    "a_client_over_its_limit",
];

/// Tests that the full run repeats on the other servers: races and binlog faults.
const TESTS_ON_EVERY_SERVER: [&str; 5] =
    ["races::", "visibility::", "a_binlog_that_is_reset", "a_purged_binlog", "busy::restarts"];
/// Tests that it also repeats on MariaDB, whose table stats, server identity, table locks and query plans differ.
const TESTS_ON_MARIADB: [&str; 4] = ["key_scopes::", "audit::", "deployments::", "isolation::tables::"];
/// Tests that it repeats on the in-memory store: those of each interface that need no Redis and only one
/// origin.
const TESTS_IN_MEMORY: [&str; 9] = [
    "resp::commands::",
    "outages::",
    "reads::",
    "writes::",
    "explain::",
    "guards::check_route::",
    "guards::exists::",
    "guards::worker::",
    "edge_loads::",
];
/// Those of `TESTS_IN_MEMORY` that inspect Redis, or start two origins with writable resources.
const TESTS_REQUIRING_REDIS: [&str; 3] =
    ["a_cached_batch_costs", "rows_and_sentinels_expire", "every_origin_and_edge_serves_a_write"];
/// The history checker takes minutes, so each of these runs on one of the other servers only.
const HISTORY_TESTS: [(Server, &str); 2] =
    [(Server::NoGtids, "history::a_cluster"), (Server::Mariadb, "history::exact")];

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain one of these, and no linters
    filters: Vec<String>,
    /// Run only the unit tests and a few end-to-end ones
    #[arg(long, conflicts_with_all = ["filters", "redis"])]
    quick: bool,
    /// The Redis that the integration tests run on, where a test doesn't choose its own
    #[arg(long, value_enum, default_value = "single")]
    redis: Topology,
    /// Run all tests on this server [default: all on `gtids`, and those of the binlog on each]
    #[arg(long, value_enum, conflicts_with = "quick")]
    server: Option<Server>,
}

#[derive(clap::Args)]
pub struct HistoryOptions {
    #[arg(default_value = "history::bloom")]
    test: String,
    #[arg(long, default_value_t = 1_000_000)]
    operations: u64,
    #[arg(long, default_value_t = 100)]
    faults: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, value_enum, default_value = "gtids")]
    server: Server,
    /// The binary of an earlier release. The origins start on it, and faults upgrade and downgrade them
    #[arg(long, value_name = "BINARY")]
    upgrade_from: Option<PathBuf>,
}

pub async fn run_tests(options: &Options) -> Result<()> {
    if options.quick {
        return run_quick_tests().await;
    }
    if options.filters.is_empty() {
        lint::run()?;
    }
    // Install the tools here, where the progress output is visible.
    tools::MYSQLD.resolve_path().and(tools::REDIS.resolve_path())?;
    let mut skip_arguments = Vec::new();
    for (tool, test) in [
        (tools::MARIADBD, "mariadb"),
        (tools::MYSQLDUMP, "mysqldump"),
        (tools::FAKETIME, "skewed_clocks"),
        (tools::FIREFOX, "the_status_page"),
        (tools::GECKODRIVER, "the_status_page"),
        (tools::NGINX, "nginx_"),
        (tools::CADDY, "caddy_"),
        (tools::TRAEFIK, "traefik_"),
        (tools::ENVOY, "envoy_"),
        (tools::UV, "schemathesis"),
        (tools::UV, "python"),
        (tools::PROMTOOL, "metrics_count"),
    ] {
        if tool.check_available_for(&format!("the test {test}…")) {
            tool.resolve_path()?;
        } else {
            skip_arguments.extend(["--skip", test]);
        }
    }

    let topology = options.redis.to_possible_value().context("the topology has no name")?;
    // Most tests spend part of their time waiting for a timeout or for a server to start.
    let thread_count = (std::thread::available_parallelism()?.get() + 1).to_string();
    let thread_count = std::env::var("RUST_TEST_THREADS").unwrap_or(thread_count);
    // Optimising the origin takes less time than it saves in the whole suite, but not in a few tests.
    let binary = options
        .filters
        .is_empty()
        .then(|| build_origin(tools::get_workspace_root(), "profile.dev.package.nullgate.opt-level=1"))
        .transpose()?;
    let run_pass = async |title: &str, server: Server, mut tests: Command| {
        eprintln!("== {title}, on {}", server.get_name());
        tests.args(&options.filters).args(&skip_arguments).env("RUST_TEST_THREADS", &thread_count);
        tests.env(TOPOLOGY_VARIABLE, topology.get_name()).env(SERVER_VARIABLE, server.get_name());
        tests.envs(binary.iter().map(|binary| (BINARY_VARIABLE, binary)));
        ensure!(run_isolated(tests).await?.success(), "{title} failed");
        Ok(())
    };
    let mut without_module = build_cargo_command("test --workspace --no-fail-fast --");
    without_module.env_remove(MODULE_VARIABLE);
    let server = options.server.unwrap_or(Server::Gtids);
    let is_full_run = options.server.is_none() && options.filters.is_empty();
    let has_mariadb = !skip_arguments.contains(&"mariadb");
    let history_tests = HISTORY_TESTS
        .iter()
        .filter(|(other_server, _)| is_full_run && (has_mariadb || *other_server != Server::Mariadb));
    without_module.args(history_tests.clone().flat_map(|(_, history)| ["--skip", history]));
    run_pass("the tests without RedisBloom", server, without_module).await?;
    for (other_server, history) in history_tests {
        let mut tests = build_integration_test_command();
        tests
            .arg(history)
            .args(TESTS_ON_EVERY_SERVER)
            .args(other_server.select_variant(&[][..], &TESTS_ON_MARIADB));
        run_pass("the history checker and the races", *other_server, tests).await?;
    }
    if is_full_run {
        let mut tests = build_integration_test_command();
        tests.args(TESTS_IN_MEMORY).env(IN_MEMORY_VARIABLE, "1");
        tests.args(TESTS_REQUIRING_REDIS.iter().flat_map(|test| ["--skip", test]));
        run_pass("the tests with the in-memory store", server, tests).await?;
    }
    if redis::get_module_path().is_none() {
        eprintln!(
            "== SKIPPED: the tests on RedisBloom. Set {MODULE_VARIABLE} to the path of redisbloom.so to run them."
        );
        return Ok(());
    }
    run_pass("the tests on RedisBloom", server, build_cargo_command("test --workspace --lib --test it --"))
        .await
}

async fn run_quick_tests() -> Result<()> {
    imports::check_imports()?;
    tools::MYSQLD.resolve_path().and(tools::REDIS.resolve_path())?;
    tools::run_command(&mut build_cargo_command("test --workspace --lib --bins --quiet"))?;
    let mut tests = build_integration_test_command();
    tests.args(QUICK_TESTS);
    ensure!(run_isolated(tests).await?.success(), "the quick tests failed");
    Ok(())
}

pub async fn run_history_checker(options: &HistoryOptions) -> Result<()> {
    let mut test = build_integration_test_command();
    test.args([&options.test, "--nocapture", "--test-threads=1"])
        .env(SERVER_VARIABLE, options.server.get_name());
    for (name, value) in
        [("OPERATIONS", options.operations), ("FAULTS", options.faults), ("SEED", options.seed)]
    {
        test.env(format!("NULLGATE_HISTORY_{name}"), value.to_string());
    }
    if let Some(binary) = &options.upgrade_from {
        test.env("NULLGATE_HISTORY_PREVIOUS_BINARY", binary.canonicalize()?);
    }
    ensure!(run_isolated(test).await?.success(), "the history checker failed");
    Ok(())
}

/// Builds the origin of `workspace` with one more Cargo `setting`, and returns a path that the tests' build doesn't
/// replace. With the tests' features and target directory, no dependency is recompiled.
pub fn build_origin(workspace: &Path, setting: &str) -> Result<PathBuf> {
    let target_directory = tools::get_target_directory();
    let mut build = build_cargo_command("build --workspace --bin nullgate --test install --config");
    tools::run_command(build.arg(setting).arg("--target-dir").arg(&target_directory).current_dir(workspace))?;
    let binary = target_directory.join("debug/nullgate-under-test");
    std::fs::rename(target_directory.join("debug/nullgate"), &binary)?;
    Ok(binary)
}

/// Builds the command that runs the integration tests. Further arguments go to the test harness.
pub fn build_integration_test_command() -> Command {
    build_cargo_command("test --workspace --test it --")
}

/// Runs `tests` in a new process group and temporary directory, then kills the group and deletes the
/// directory. An interrupted test can't stop its own servers.
pub async fn run_isolated(mut tests: Command) -> Result<ExitStatus> {
    struct ProcessGroupGuard(Pid);
    impl Drop for ProcessGroupGuard {
        fn drop(&mut self) {
            killpg(self.0, Signal::SIGKILL).ok();
        }
    }
    let temp_directory = tempfile::tempdir()?;
    tests.env("TMPDIR", temp_directory.path()).env(BUNDLE_VARIABLE, edge::get_bundle()?).stdin(Stdio::null());
    let mut child = tokio::process::Command::from(tests).process_group(0).spawn()?;
    let _group = ProcessGroupGuard(Pid::from_raw(child.id().context("the test process has no PID")? as i32));
    Ok(child.wait().await?)
}
