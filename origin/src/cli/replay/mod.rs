//! `nullgate replay`: the guards against an access log. It queries MySQL directly, so it needs no origin and
//! no store. It replays no rate limit.

mod log;
mod lookups;
mod report;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nullgate_shared::guard::{Guards, Outcome};

use self::log::Entry;
use self::lookups::{LookupBatch, Request};
use self::report::Report;
use super::lines::Lines;
use crate::app::Backends;
use crate::config::Config;
use crate::lookup::ResourceDefinition;
use crate::mysql::Source;
use crate::telemetry::metrics::PositionReads;

struct Replay<'a> {
    guards: &'a Guards,
    source: &'a dyn Source,
    /// For each resource that has guards.
    lookups: BTreeMap<&'a str, LookupBatch>,
    report: Report<'a>,
}

/// Returns whether the application served no request that the guards would have refused.
pub async fn run(config: &Config, logs: &[PathBuf]) -> Result<bool> {
    config.ensure_has_guards()?;
    let mysql = Backends::new(config, PositionReads::default())?.mysql;
    let mut lookups = BTreeMap::new();
    for (name, resource) in config.resources.iter().filter(|(_, resource)| !resource.guards.is_empty()) {
        let definition = ResourceDefinition::read_from_source(&*mysql, resource).await??;
        lookups.insert(name.as_str(), LookupBatch { definition, pending: Vec::new() });
    }
    let guards = &config.guards;
    let mut replay =
        Replay { guards, source: &*mysql, lookups, report: Report::new(&guards.policy().guards) };
    for path in logs {
        replay.replay_file(path).await.with_context(|| format!("can't replay {}", path.display()))?;
    }
    for lookups in replay.lookups.values_mut() {
        lookups.resolve_pending(replay.source, &mut replay.report).await?;
    }
    replay.report.print();
    Ok(replay.report.is_safe())
}

impl Replay<'_> {
    async fn replay_file(&mut self, path: &Path) -> Result<()> {
        const FORMATS: &str = "in the common or combined log format";
        let (mut log, requests_before) = (Lines::open(path)?, self.report.requests);
        let (mut line_number, mut skipped_count, mut first_skipped) = (0_u64, 0_u64, None);
        while let Some(line) = log.next_line()? {
            line_number += 1;
            let line = String::from_utf8_lossy(line);
            if let Some(entry) = Entry::parse(&line) {
                self.replay_entry(entry).await?;
            } else if !line.trim().is_empty() {
                skipped_count += 1;
                first_skipped = first_skipped.or(Some(line_number));
            }
        }
        if let Some(first) = first_skipped {
            ensure!(self.report.requests > requests_before, "no line is {FORMATS}");
            eprintln!(
                "{}: skipped {skipped_count} line(s) not {FORMATS}, from line {first} on",
                path.display()
            );
        }
        Ok(())
    }

    async fn replay_entry(&mut self, Entry { method, target, status }: Entry<'_>) -> Result<()> {
        self.report.requests += 1;
        let Some(guard_match) = self.guards.find(method, target) else { return Ok(()) };
        let resource = self.guards.get_guard(&guard_match).resource.as_str();
        let lookups = self.lookups.get_mut(resource).context("a guard has a resource")?;
        let (guard_index, target) = (guard_match.index, target.to_owned());
        match self.guards.admit(&guard_match, || Ok(()), Some(&lookups.definition.rule)) {
            Ok(None) => self.report.count_outcome(guard_index, Outcome::Unsure),
            Ok(Some(keys)) => lookups.pending.push(Request { guard_index, keys, target, status }),
            Err(_) => self.report.count_refusal(guard_index, target, status),
        }
        if lookups.is_full() {
            lookups.resolve_pending(self.source, &mut self.report).await?;
        }
        Ok(())
    }
}
