//! `cargo xtask`: the development commands.

mod bench;
mod demo;
mod docs;
mod imports;
mod lint;
mod mutants;
mod peers;
mod suite;
mod week;

use anyhow::{Result, bail};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

/// With the system allocator, the fleet benchmark spends a fifth of its time allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Flood 1,000,000 users with absent ids, without Nullgate and with it
    Demo,
    /// Run the whole stack until Ctrl-C
    Up,
    /// Run the linters, then the tests on each filter store
    Test(suite::Options),
    /// Run the linters only
    Lint,
    /// Run the history checker with many operations and faults
    History(suite::HistoryOptions),
    /// Remove one safeguard at a time, and verify that the history checker detects it
    Mutants {
        /// Only the safeguards whose names contain this
        name: Option<String>,
    },
    /// Benchmark Nullgate against alternative implementations
    Bench(bench::Options),
    /// Run a week's maintenance operations on 10,000,000 rows, and measure how well they stay protected
    Week(week::Options),
    /// Make an archive of the origin, its systemd unit, completions, the built Worker and the manual
    Dist,
    /// Compile the Worker's module; wrangler runs this
    BuildEdge,
}

#[tokio::main]
async fn main() -> Result<()> {
    let task = Task::parse();
    let runs_until_stopped = matches!(task, Task::Up);
    let task_future = async {
        match task {
            Task::Demo => demo::run_demo().await,
            Task::Up => demo::run_stack().await,
            Task::Test(options) => suite::run_tests(&options).await,
            Task::Lint => lint::run(),
            Task::History(options) => suite::run_history_checker(&options).await,
            Task::Mutants { name } => mutants::run(&name.unwrap_or_default()).await,
            Task::Bench(options) => bench::run(&options).await,
            Task::Week(options) => week::run(&options).await,
            Task::Dist => xtask::dist::run(),
            Task::BuildEdge => xtask::edge::build(),
        }
    };
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Dropping the future stops its servers.
    tokio::select! {
        result = task_future => return result,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    if !runs_until_stopped {
        bail!("interrupted");
    }
    Ok(())
}
