//! `nullgate status`.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use comfy_table::Table;
use nullgate_shared::guard::Outcome;
use nullgate_shared::layer::{Hop, Layer};

use super::output::{create_table, describe_origins, describe_pass, format_seconds};
use super::running::RunningOrigin;
use crate::app::status::{EdgeAvailability, GuardStatus, LeaderLocation, ResourceStatus, Status};
use crate::app::traffic::overview::{Condition, Flood, Overview, Rates};
use crate::config::Config;

/// Prints the running origin's status, and returns whether it is healthy.
pub async fn run(config: &Config, json: bool) -> Result<bool> {
    let origin = RunningOrigin::new(config)?;
    let status: Status = origin.get("/status").await?;
    if json {
        println!("{}", serde_json::to_string_pretty(&status)?);
        return Ok(status.healthy);
    }
    let overview = origin.get_traffic().await?;
    print_health(&status);
    println!(
        "\nTraffic at {}: {}.",
        describe_origins(overview.origins),
        describe_condition(overview.total.condition)
    );
    if let Some(flood) = &overview.last_flood {
        println!("{}", describe_flood(flood, overview.now));
    }
    println!("\n{}\n\n{}", build_traffic_table(&overview).trim_fmt(), build_filter_table(&status).trim_fmt());
    println!("\n{}", build_audit_table(&status, overview.now).trim_fmt());
    if !overview.guards.is_empty() {
        println!("\n{}", build_guard_table(&overview.guards).trim_fmt());
    }
    if status.ignored_checks > 0 {
        println!("\n{} checks were told to go on unchecked. The log says why.", status.ignored_checks);
    }
    Ok(status.healthy)
}

fn print_health(status: &Status) {
    let health = if status.healthy { "healthy" } else { "DEGRADED" };
    let lag = Duration::from_secs_f64(status.lag_seconds);
    let leader = match status.leader {
        LeaderLocation::Here => format!("Replication lag {lag:.1?}; this origin is the leader"),
        LeaderLocation::Elsewhere => format!("Replication lag {lag:.1?}; this origin follows the leader"),
        LeaderLocation::Nowhere => "This origin sees no active leader".to_owned(),
    };
    println!("Nullgate {}: {health}. {leader}. The store is {}.", status.version, status.store);
    for fault in &status.faults {
        println!("  {fault}");
    }
}

fn describe_condition(condition: Condition) -> &'static str {
    match condition {
        Condition::Idle => "none",
        Condition::Normal => "normal",
        Condition::Flood => "a flood",
        Condition::FloodReachingMysql => "a flood that reaches MySQL",
        Condition::Failing => "reads are failing with 503",
    }
}

fn describe_flood(flood: &Flood, now: u64) -> String {
    let target = flood.resource.as_ref().map_or_default(|resource| format!(" on `{resource}`"));
    let time_text = if flood.is_over {
        format!(
            "ended {} ago after {}",
            format_seconds(now - flood.ended),
            format_seconds(flood.ended + 1 - flood.began)
        )
    } else {
        format!("began {} ago", format_seconds(now + 1 - flood.began))
    };
    let reach_text = if flood.reached_mysql { "reached" } else { "did not reach" };
    format!("The last flood{target} {time_text}, peaked at {} a second, and {reach_text} MySQL.", flood.peak)
}

/// The answer rates of each layer, with a row for each hop and then for each resource.
fn build_traffic_table(overview: &Overview) -> Table {
    let mut table = create_table(["answers/s"].into_iter().chain(Layer::ALL.map(Layer::name)));
    let mut add_rates_row = |label: String, rates: &Rates, hops: &[Hop]| {
        let rate = |layer| {
            let hop_rates = hops.iter().filter_map(|hop| rates.answers.get(hop.name())?.get(&layer));
            format!("{:.0}", hop_rates.fold(0.0, |sum, rate| sum + rate))
        };
        table.add_row([label].into_iter().chain(Layer::ALL.map(rate)));
    };
    for hop in Hop::ALL {
        add_rates_row(hop.name().to_owned(), &overview.total, &[hop]);
    }
    for (name, rates) in &overview.resources {
        add_rates_row(format!("`{name}`"), rates, &Hop::ALL);
    }
    table
}

fn build_filter_table(status: &Status) -> Table {
    let mut table = create_table([
        "resource",
        "state",
        "filter",
        "keys",
        "fill",
        "snapshot",
        "at the edge",
        "false positives",
        "build",
    ]);
    for ResourceStatus { name, protected, filter, build, builds_finished, false_positives, .. } in
        &status.resources
    {
        let filter_cells = filter.as_ref().map_or_else(
            || ["none", "-", "-", "-", "forwards"].map(String::from),
            |filter| {
                let edge = match (filter.edge, filter.edge_bytes) {
                    (EdgeAvailability::Fits, Some(bytes)) => {
                        format!("fits in {}", ByteSize(bytes).display().si())
                    }
                    (EdgeAvailability::Fits, None) => "fits".to_owned(),
                    (EdgeAvailability::TooLarge, _) => "too large: forwards".to_owned(),
                    (EdgeAvailability::Private, _) => "private".to_owned(),
                };
                let fill = if filter.kind.has_capacity_limit() {
                    format!("{:.0}%", filter.fill * 100.0)
                } else {
                    "-".to_owned()
                };
                let snapshot = format!(
                    "{}, {} old",
                    ByteSize(filter.snapshot_bytes).display().si(),
                    format_seconds(filter.snapshot_age_seconds)
                );
                [filter.kind.name().to_owned(), filter.keys.to_string(), fill, snapshot, edge]
            },
        );
        let build = match build {
            Some(build) => format!("{} of about {} keys: {}", build.scanned, build.expected, build.reason),
            None => format!("{builds_finished} finished"),
        };
        let state = if *protected { "protected" } else { "UNPROTECTED" };
        table.add_row(
            [name.clone(), state.to_owned()]
                .into_iter()
                .chain(filter_cells)
                .chain([false_positives.to_string(), build]),
        );
    }
    table
}

fn build_audit_table(status: &Status, now: u64) -> Table {
    let mut table = create_table(["resource", "last audit pass", "mismatches in all"]);
    for ResourceStatus { name, audit, .. } in &status.resources {
        let last_pass = audit.last_pass.map_or_else(
            || "none yet".to_owned(),
            |pass| {
                format!(
                    "{} ago: {}",
                    format_seconds(now.saturating_sub(pass.finished_at)),
                    describe_pass(&pass)
                )
            },
        );
        table.add_row([name.clone(), last_pass, audit.mismatches.get_total().to_string()]);
    }
    table
}

/// The requests since each origin started, at both hops together.
fn build_guard_table(guards: &[GuardStatus]) -> Table {
    let mut table =
        create_table(["guard", "resource", "mode"].into_iter().chain(Outcome::ALL.map(Outcome::name)));
    for GuardStatus { template, resource, is_observing, requests } in guards {
        let mode = if *is_observing { "observes" } else { "refuses" };
        let total =
            |outcome| requests.values().filter_map(|counts| counts.get(&outcome)).sum::<u64>().to_string();
        table
            .add_row([template, resource, mode].map(String::from).into_iter().chain(Outcome::ALL.map(total)));
    }
    table
}
