//! One run of `wrk`.

use anyhow::{Context, Result, ensure};
use xtask::tools::{self, WRK};

#[derive(Clone, Copy)]
pub struct Load {
    pub connections: usize,
    /// The delay in milliseconds before each request of a connection.
    pub delay_millis: Option<u64>,
}

impl Load {
    pub const fn unthrottled(connections: usize) -> Self {
        Self { connections, delay_millis: None }
    }
}

pub struct RunResult {
    pub request_count: f64,
    pub requests_per_second: f64,
    pub p99_millis: f64,
}

/// Requests `paths` in a loop for `seconds`. Fails unless every response is an error (400 or above) exactly
/// if `expected_status` is.
pub async fn run(
    port: u16,
    paths: &[String],
    expected_status: u16,
    load: Load,
    seconds: u64,
) -> Result<RunResult> {
    let paths_file = tempfile::NamedTempFile::new()?;
    std::fs::write(&paths_file, paths.join("\n"))?;
    let mut wrk = tools::build_command(WRK.resolve_path()?);
    wrk.args(["-t1", &format!("-c{}", load.connections), &format!("-d{seconds}s"), "--timeout", "10s"]);
    wrk.args([
        "-H",
        "cf-connecting-ip: 192.0.2.1",
        "-s",
        "xtask/src/bench/wrk.lua",
        &format!("http://127.0.0.1:{port}"),
        "--",
    ]);
    wrk.arg(paths_file.path())
        .env("REST", load.delay_millis.map_or_default(|delay_millis| delay_millis.to_string()));
    let output =
        String::from_utf8(tokio::process::Command::from(wrk).kill_on_drop(true).output().await?.stdout)?;

    let line = output
        .lines()
        .find_map(|line| line.strip_prefix("result"))
        .with_context(|| format!("wrk failed:\n{output}"))?;
    let numbers: Vec<f64> = line.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    let &[request_count, micros, p99_micros, error_responses, socket_errors] = &numbers[..] else {
        anyhow::bail!("expected 5 numbers from wrk, got {line}")
    };
    let unexpected_count =
        if expected_status < 400 { error_responses } else { request_count - error_responses };
    ensure!(
        unexpected_count == 0.0 && socket_errors == 0.0,
        "{unexpected_count} unexpected statuses and {socket_errors} socket errors in {request_count} requests for {}",
        paths[0]
    );
    Ok(RunResult {
        request_count,
        requests_per_second: request_count / micros * 1e6,
        p99_millis: p99_micros / 1e3,
    })
}
