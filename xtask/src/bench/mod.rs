//! `cargo xtask bench`: Nullgate and its peers, measured alternately in one run.

mod audit;
mod cold_isolate;
mod comparison;
mod distance;
mod edge;
mod fleet;
mod guards;
mod origin;
mod redis_distance;
mod report;
mod resp;
mod resp_load;
mod scale;
mod servers;
mod upkeep;
mod wordpress;
mod wrk;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use xtask::origin::Origin;
use xtask::redis::{self, MODULE_VARIABLE, Topology};
use xtask::stack::{HIGH_RATE_LIMIT_CONFIG, Stack, USERS_CONFIG};

use self::report::Report;

const ROWS: u64 = 1_000_000;
/// The number of rows that the cached-row comparisons request.
const HOT_ROWS: u64 = 10_000;

const BUFFER_POOL: &str = "--innodb-buffer-pool-size=2G";

const TOKENS: &str =
    "\n[resources.tokens]\ntable = \"tokens\"\nkey = \"id\"\ncolumns = [\"id\"]\npublic = true\n";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Origin,
    /// The Redis protocol, against RedisBloom and against SELECTs
    Resp,
    /// The origin on MySQL without GTIDs and on MariaDB
    Servers,
    Edge,
    /// WordPress behind nginx, the check route, and the Worker as a guard
    Guards,
    /// Writes, start-up, large rows and many resources
    Upkeep,
    /// The cost of one audit pass
    Audit,
    /// The three filters, builds of ten million rows, and the edge's memory
    Scale,
    /// The CPU that a new isolate spends on a snapshot
    ColdIsolate,
    /// The load that a fleet of flooded isolates puts on the origin and Redis
    Fleet,
    /// Workers that are 160 ms from the origin
    Distance,
    /// Origins that are 10 ms from Redis
    RedisDistance,
}

#[derive(clap::Args)]
pub struct Options {
    /// [default: all]
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// The duration of one run
    #[arg(long, default_value_t = 4)]
    seconds: u64,
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// The number of isolates in the fleet. 1,000 need more than two cores
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(10..))]
    isolates: u32,
    /// Write the results into docs/. With named parts, the rows of the other parts are kept
    #[arg(long)]
    write: bool,
}

/// State shared by the parts: servers with a million users and a million UUIDs, and the report.
struct Bench<'a> {
    options: &'a Options,
    binary_directory: PathBuf,
    stack: Stack,
    report: Report,
}

/// Returns the default configuration, with a rate limit that is never reached. The resource `stale` is
/// `users` with `max_staleness`, so that a miss doesn't wait for the read barrier.
fn build_config() -> String {
    let stale = USERS_CONFIG.replace("resources.users", "resources.stale") + "max_staleness = \"1s\"\n";
    [USERS_CONFIG, &stale, TOKENS, HIGH_RATE_LIMIT_CONFIG].concat()
}

pub async fn run(options: &Options) -> Result<()> {
    ensure!(
        !options.write || redis::get_module_path().is_some(),
        "--write needs {MODULE_VARIABLE}, since the docs' figures are measured with RedisBloom"
    );
    let binary_directory = xtask::origin::build_release()?;
    xtask::edge::get_bundle()?;
    let stack = Stack::start(&binary_directory.join("nullgate"), Topology::Single, &[BUFFER_POOL]).await?;
    eprintln!("Loading {ROWS} users and as many UUIDs");
    stack.mysql.create_users(ROWS).await?;
    stack.mysql.create_tokens(ROWS).await?;

    let bench = Bench { options, binary_directory, report: Report::new(&stack, options).await?, stack };
    let run_parts = async {
        for part in Part::value_variants()
            .iter()
            .filter(|part| options.parts.is_empty() || options.parts.contains(part))
        {
            // Otherwise the next origin would wait for the previous one's leader lock.
            bench.stack.redis.run_on_primaries("FLUSHALL").await?;
            match part {
                Part::Origin => origin::run(&bench).await?,
                Part::Resp => resp::run(&bench).await?,
                Part::Servers => servers::run(&bench).await?,
                Part::Edge => edge::run(&bench).await?,
                Part::Guards => guards::run(&bench).await?,
                Part::Upkeep => upkeep::run(&bench).await?,
                Part::Audit => audit::run(&bench).await?,
                Part::Scale => scale::run(&bench).await?,
                Part::ColdIsolate => cold_isolate::run(&bench).await?,
                Part::Fleet => fleet::run(&bench).await?,
                Part::Distance => distance::run(&bench).await?,
                Part::RedisDistance => redis_distance::run(&bench).await?,
            }
        }
        Ok(())
    };
    // After a failure, print the partial results but don't write them to the docs.
    let result = run_parts.await;
    bench.report.print_tables();
    if options.write && result.is_ok() {
        bench.report.write_tables(!options.parts.is_empty())?;
    }
    result
}

/// Fails if `origin` shed or rate-limited a request. wrk can't distinguish a 503 or a 429 from a 404.
async fn ensure_nothing_was_shed(origin: &Origin) -> Result<()> {
    for layer in ["shed", "limit"] {
        let rejected_count =
            origin.sum_metric(&["nullgate_answers_total", &format!("layer=\"{layer}\"")]).await?;
        ensure!(rejected_count == 0.0, "{rejected_count} requests were answered by `{layer}`");
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
