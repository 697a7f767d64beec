//! One run of `redis-benchmark` or `mysqlslap`.

use std::time::Instant;

use anyhow::{Context, Result};
use xtask::origin::INTERNAL_TOKEN;
use xtask::tools::{self, MYSQLDUMP, REDIS, capture_output};

pub const CONNECTION_COUNT: u64 = 64;

/// A command for `redis-benchmark`, which replaces `__rand_int__` with 12 digits below `key_count`.
#[derive(Clone, Copy)]
pub struct RespLoad<'a> {
    pub port: u16,
    pub has_password: bool,
    pub command: &'a str,
    pub key_count: u64,
    pub depth: u64,
    pub request_count: u64,
}

impl RespLoad<'_> {
    /// Returns the commands per second. Fails if any reply is an error.
    pub async fn measure_rate(self) -> Result<f64> {
        let Self { port, has_password, command, key_count, depth, request_count } = self;
        let mut benchmark = tools::build_command(REDIS.resolve_path()?.with_file_name("redis-benchmark"));
        let options =
            format!("--csv -p {port} -c {CONNECTION_COUNT} -P {depth} -n {request_count} -r {key_count}");
        benchmark.args(options.split(' '));
        if has_password {
            benchmark.args(["-a", INTERNAL_TOKEN]);
        }
        benchmark.args(command.split(' '));
        let output = capture_output(benchmark).await?;
        let rate =
            output.lines().last().and_then(|line| line.split(',').nth(1)?.trim_matches('"').parse().ok());
        rate.with_context(|| format!("redis-benchmark printed no rate:\n{output}"))
    }
}

/// Returns how many times a second MySQL at `port` answers `statement`.
pub async fn measure_select_rate(port: u16, statement: &str, request_count: u64) -> Result<f64> {
    let mut slap = tools::build_command(MYSQLDUMP.resolve_path()?.with_file_name("mysqlslap"));
    let options = format!(
        "--no-defaults --host=127.0.0.1 --port={port} --user=root --ssl-mode=DISABLED --create-schema=app \
         --concurrency={CONNECTION_COUNT} --number-of-queries={request_count}"
    );
    slap.args(options.split(' ')).args(["--query", statement]);
    let started_at = Instant::now();
    capture_output(slap).await?;
    Ok(request_count as f64 / started_at.elapsed().as_secs_f64())
}
