//! `cargo xtask week`: a week's maintenance operations on a large table, under steady writes and a flood.

mod faults;
mod fleet;
mod operations;
mod traffic;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use strum::IntoEnumIterator;

use self::fleet::Fleet;
use self::operations::Operation;
use self::traffic::Traffic;
use crate::docs;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the operations whose names contain one of these
    only: Vec<String>,
    #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(100_000..=100_000_000))]
    rows: u64,
    /// Put the results into docs/faults.md
    #[arg(long, conflicts_with_all = ["only", "rows"])]
    write: bool,
}

const HEADINGS: [&str; 11] = [
    "Operation",
    "Took s",
    "Unprotected s",
    "Other resource unprotected s",
    "Absent keys at MySQL",
    "503s",
    "Slowest 404 ms",
    "Hot rows from the cache",
    "Peak MB",
    "Slowest script ms",
    "Builds, and more",
];

pub async fn run(options: &Options) -> Result<()> {
    which::which("pt-online-schema-change").context("this needs Debian's percona-toolkit")?;
    let mut fleet = Fleet::start(options.rows).await?;
    let traffic = Traffic::start(&fleet);
    let (mut table, mut false_404s) = (docs::create_table(HEADINGS), 0);
    let is_selected = |operation: &Operation| {
        options.only.is_empty()
            || options.only.iter().any(|substring| operation.to_string().contains(substring))
    };
    for operation in Operation::iter().filter(is_selected) {
        eprintln!("== {operation}");
        let (started_at, build_count) = (Instant::now(), fleet.reset_statistics().await?);
        let logs_before = fleet.read_logs();
        traffic.take_counts();
        let note = operation.run(&mut fleet, &traffic).await.with_context(|| fleet.read_logs().concat())?;
        fleet.wait_until_protected().await?;

        let counts = traffic.take_counts();
        false_404s += counts.false_404s;
        let build_count = (fleet.get_build_count().await - build_count).to_string();
        let row = [
            operation.to_string(),
            format!("{:.0}", started_at.elapsed().as_secs_f64()),
            format!("{:.1}", counts.users.get_unprotected_duration().as_secs_f64()),
            format!("{:.1}", counts.tags.get_unprotected_duration().as_secs_f64()),
            counts.users.format_share_at_mysql(),
            counts.shed_requests.to_string(),
            counts.max_404_latency.as_millis().to_string(),
            format!("{}%", 100 * counts.hot_cache_hits / counts.hot_reads.max(1)),
            format!("{:.0}", fleet.get_peak_memory()? as f64 / 1e6),
            fleet.get_max_script_duration().await?.as_millis().to_string(),
            note.map_or(build_count.clone(), |note| format!("{build_count}; {note}")),
        ];
        for (log, log_before) in fleet.read_logs().iter().zip(logs_before) {
            eprint!("{}", &log[log_before.len()..]);
        }
        eprintln!("   {}", row[1..].join(" | "));
        table.add_row(row);
    }
    println!("\n{table}\n\nFalse 404s: {false_404s}");
    ensure!(false_404s == 0, "existing rows were reported missing:\n{}", fleet.read_logs().concat());
    if options.write { docs::write_table("docs/faults.md", "Week", &table) } else { Ok(()) }
}
