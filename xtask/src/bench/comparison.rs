//! Comparisons of servers that run alternately under the same load, and the paths that they are sent.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use percent_encoding::{CONTROLS, utf8_percent_encode};
use xtask::http::{HttpClient, format_batch_query};
use xtask::process::Process;

use super::report::THROUGHPUT;
use super::wrk::{self, Load, RunResult};
use super::{Bench, HOT_ROWS, ROWS, median};

const PATH_COUNT: usize = 50_000;
const CHECKED_PATH_COUNT: usize = 40;

/// Generates the keys of one run, as path suffixes. `run_index` seeds the generator.
pub type KeyGenerator = fn(run_index: usize) -> Vec<String>;

fn generate_keys(run_index: usize, count: usize, generate_key: fn(&mut Rng) -> String) -> Vec<String> {
    let mut random = Rng::with_seed(run_index as u64);
    Vec::from_fn(count, |_| generate_key(&mut random))
}

pub const ABSENT_IDS: KeyGenerator = |run_index| {
    generate_keys(run_index, PATH_COUNT, |random| format!("/{}", random.u64(2 * ROWS..10_000_000_000)))
};
pub const INVALID_IDS: KeyGenerator =
    |run_index| generate_keys(run_index, PATH_COUNT, |random| format!("/x{}", random.u32(..)));
pub const HOT_IDS: KeyGenerator =
    |run_index| generate_keys(run_index, PATH_COUNT, |random| format!("/{}", random.u64(1..=HOT_ROWS)));
pub const ABSENT_UUIDS: KeyGenerator = |run_index| {
    generate_keys(run_index, PATH_COUNT, |random| format!("/{}", uuid::Uuid::from_u128(random.u128(..))))
};
/// Keys that have to be folded, of two Chinese and four Cyrillic characters.
pub const ABSENT_NAMES: KeyGenerator = |run_index| {
    generate_keys(run_index, PATH_COUNT, |random| {
        let name: String =
            (0..6).map(|index| random.char(if index < 2 { '一'..='龥' } else { 'А'..='я' })).collect();
        format!("/{}", utf8_percent_encode(&name, CONTROLS))
    })
};
pub const HOT_BATCHES: KeyGenerator = |run_index| {
    generate_keys(run_index, 2_000, |random| format_batch_query((0..100).map(|_| random.u64(1..=HOT_ROWS))))
};
/// Every id once, in random order.
pub const ALL_IDS: KeyGenerator = |run_index| {
    let mut keys: Vec<_> = (1..=ROWS).map(|id| format!("/{id}")).collect();
    Rng::with_seed(run_index as u64).shuffle(&mut keys);
    keys
};

/// A server to measure, and the requests to send to it.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub name: &'a str,
    pub port: u16,
    /// Precedes each key. For the check route: the route's path, a space, and the start of the checked
    /// target.
    pub prefix: &'a str,
    pub keys: KeyGenerator,
    pub status: u16,
    /// The server's own process, whose memory is reported, then any others whose CPU time counts.
    pub processes: &'a [&'a Process],
}

/// One candidate's results over all runs.
pub struct Summary {
    /// The median of the runs.
    pub requests_per_second: f64,
    /// The total of all runs.
    pub request_count: f64,
    /// MySQL statements per request, over all runs.
    pub statements_per_request: f64,
}

/// The result and cost of one run of one candidate.
struct Sample {
    run: RunResult,
    cpu_micros_per_request: f64,
    statement_count: u64,
}

impl Candidate<'_> {
    pub fn generate_paths(&self, run_index: usize) -> Vec<String> {
        (self.keys)(run_index).into_iter().map(|key| format!("{}{key}", self.prefix)).collect()
    }

    /// Fails unless a sample of paths returns the expected status and, for a 200, the expected row.
    async fn check_responses(&self) -> Result<()> {
        let api = HttpClient::new(self.port).with_client_address("192.0.2.1");
        let mut unexpected = Vec::new();
        for path in self.generate_paths(usize::MAX).into_iter().take(CHECKED_PATH_COUNT) {
            let reply = match path.split_once(' ') {
                Some((route, target)) => api.with_forwarded_target(target).get(route).await?,
                None => api.get(&path).await?,
            };
            let id = path.rsplit(['/', '=', ',']).next().unwrap_or_default();
            if reply.status != self.status
                || (self.status == 200 && !reply.body.contains(&format!("\"user {id}\"")))
            {
                unexpected.push(reply);
            }
        }
        ensure!(unexpected.is_empty(), "{} returned an unexpected response: {:?}", self.name, unexpected[0]);
        Ok(())
    }
}

impl Bench<'_> {
    /// Measures each of `candidates` under `load`, and adds a row for each to the report. `prepare` is called
    /// before each run.
    pub async fn compare_candidates<const N: usize>(
        &self,
        scenario: &str,
        load: Load,
        candidates: [Candidate<'_>; N],
        prepare: impl AsyncFn() -> Result<()>,
    ) -> Result<[Summary; N]> {
        eprintln!("Measuring: {scenario}");
        for candidate in &candidates {
            candidate.processes[0].reset_peak_memory()?;
            candidate.check_responses().await?;
            wrk::run(candidate.port, &candidate.generate_paths(usize::MAX), candidate.status, load, 1)
                .await?;
        }
        let mut samples = candidates.map(|_| Vec::new());
        for run_index in 0..self.options.runs {
            for (candidate, samples) in candidates.iter().zip(&mut samples) {
                let processes = candidate
                    .processes
                    .iter()
                    .copied()
                    .chain([&self.stack.mysql.process, &self.stack.redis.nodes[0].process]);
                let get_cpu_time = || processes.clone().map(Process::get_cpu_time).sum::<Result<Duration>>();
                let paths = candidate.generate_paths(run_index);
                prepare().await?;
                let read_statement_count = async || self.stack.mysql.get_status("Questions").await;
                let (statements_before, cpu_before) = (read_statement_count().await?, get_cpu_time()?);
                let run =
                    wrk::run(candidate.port, &paths, candidate.status, load, self.options.seconds).await?;
                let cpu = get_cpu_time()?.saturating_sub(cpu_before);
                samples.push(Sample {
                    cpu_micros_per_request: cpu.as_secs_f64() * 1e6 / run.request_count,
                    statement_count: read_statement_count().await? - statements_before,
                    run,
                });
            }
        }

        for (candidate, samples) in candidates.iter().zip(&samples) {
            let rates: Vec<_> = samples.iter().map(|sample| sample.run.requests_per_second).collect();
            let (lowest, highest) =
                rates.iter().fold((f64::MAX, 0.0), |(low, high), rate| (rate.min(low), rate.max(high)));
            self.report.add_row(
                THROUGHPUT,
                [
                    ("Path", format!("{scenario}, {} connections", load.connections)),
                    ("Contender", candidate.name.to_owned()),
                    ("Requests/s", format!("{:.0}", median(rates.clone()))),
                    ("Spread", format!("{:.0}%", 100.0 * (highest - lowest) / median(rates))),
                    (
                        "p99 ms",
                        format!(
                            "{:.1}",
                            median(samples.iter().map(|sample| sample.run.p99_millis).collect())
                        ),
                    ),
                    (
                        "CPU µs/request",
                        format!(
                            "{:.1}",
                            median(samples.iter().map(|sample| sample.cpu_micros_per_request).collect())
                        ),
                    ),
                    ("Peak MB", format!("{:.0}", candidate.processes[0].get_peak_memory()? as f64 / 1e6)),
                ],
            );
        }
        Ok(samples.map(|samples| {
            let request_count = samples.iter().map(|sample| sample.run.request_count).sum();
            Summary {
                requests_per_second: median(
                    samples.iter().map(|sample| sample.run.requests_per_second).collect(),
                ),
                request_count,
                statements_per_request: samples.iter().map(|sample| sample.statement_count).sum::<u64>()
                    as f64
                    / request_count,
            }
        }))
    }
}

/// The `prepare` argument for comparisons that need no preparation.
pub async fn skip_preparation() -> Result<()> {
    Ok(())
}
