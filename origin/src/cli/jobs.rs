//! `nullgate verify`, `nullgate rebuild` and `nullgate publish`: each requests a job, and waits for its result.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{sleep, timeout};

use super::job_client::{Destination, JobClient};
use super::output::describe_pass;
use crate::app::{JOB_POLL_INTERVAL, JobProgress};
use crate::config::Config;
use crate::model::audit::{AuditReport, PassReport};
use crate::model::generation::Generation;
use crate::model::job::Job;
use crate::model::state::ResourceState;
use crate::replica::STATE_TTL;

#[derive(clap::Args)]
pub struct Selection {
    /// The resources to work on [default: all]
    resources: Vec<String>,
    /// Give up after this long
    #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Selection {
    fn resolve_names(&self, config: &Config) -> Result<Vec<String>> {
        if let Some(unknown) = self.resources.iter().find(|name| !config.resources.contains_key(*name)) {
            bail!("the configuration has no resource `{unknown}`");
        }
        Ok(if self.resources.is_empty() {
            config.resources.keys().cloned().collect()
        } else {
            self.resources.clone()
        })
    }

    async fn run_with_timeout<T>(
        &self,
        client: &JobClient,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let describe_timeout = || format!("gave up after {:?}", self.timeout);
        client
            .run_with_replicator(async { timeout(self.timeout, work).await.with_context(describe_timeout)? })
            .await
    }
}

struct JobResult {
    /// The generation in service just before the request.
    previous: Option<Generation>,
    generation: Generation,
    audit: AuditReport,
}

/// Returns whether the filters and the cache matched MySQL.
pub async fn verify(config: &Config, selection: &Selection) -> Result<bool> {
    let names = selection.resolve_names(config)?;
    let client = JobClient::connect(config, Destination::Store).await?;
    // If this process becomes the leader, its background audit may find a mismatch before the pass does.
    let mut initial_counts = Vec::new();
    for name in &names {
        let state = client.read_progress(name).await.unwrap_or_default().state;
        initial_counts.push(state.map_or(0, |state| state.audit.report.mismatches.get_total()));
    }
    let work = async {
        let mut all_match = true;
        for (name, initial_count) in names.iter().zip(initial_counts) {
            let audit = run_job(&client, Job::Verify, name).await?.audit;
            let pass =
                audit.last_pass.with_context(|| format!("the store lost the request to verify `{name}`"))?;
            let mismatch_count =
                audit.mismatches.get_total().saturating_sub(initial_count).max(pass.mismatch_count);
            let outcome = if mismatch_count == 0 { "ok" } else { "MISMATCH, now repaired" };
            println!("{name}: {outcome}: {}", describe_pass(&PassReport { mismatch_count, ..pass }));
            all_match &= mismatch_count == 0;
        }
        wait_for_origins(config, &names).await;
        Ok(all_match)
    };
    selection.run_with_timeout(&client, work).await
}

pub async fn rebuild(config: &Config, selection: &Selection) -> Result<()> {
    let names = selection.resolve_names(config)?;
    let client = JobClient::connect(config, Destination::Store).await?;
    let work = async {
        for name in &names {
            let JobResult { previous, generation, .. } = run_job(&client, Job::Rebuild, name).await?;
            let id = generation.head.generation;
            ensure!(
                previous.is_none_or(|old| old.head.generation != id),
                "the store lost the request to rebuild `{name}`"
            );
            println!("{name}: generation {id} holds {} keys", generation.count_keys());
        }
        wait_for_origins(config, &names).await;
        Ok(())
    };
    selection.run_with_timeout(&client, work).await
}

pub async fn publish(config: &Config, selection: &Selection, output_path: Option<&Path>) -> Result<()> {
    let names = selection.resolve_names(config)?;
    ensure!(
        output_path.is_none() || names.len() == 1,
        "--out takes one resource; name it: nullgate publish RESOURCE --out FILE"
    );
    let is_piped = output_path.is_some_and(|path| path == "-");
    ensure!(
        !is_piped || !io::stdout().is_terminal(),
        "a snapshot is binary: send standard output to a file or a pipe"
    );
    let destination = if output_path.is_some() { Destination::File } else { Destination::Store };
    let client = JobClient::connect(config, destination).await?;
    let work = async {
        for name in &names {
            let JobResult { previous, mut generation, .. } = run_job(&client, Job::Publish, name).await?;
            // The leader may already have been writing a snapshot for an earlier request.
            while let Some(head) = previous.as_ref().map(|previous| previous.head)
                && generation.snapshot.position.generation == head.generation
                && generation.snapshot.position.sequence < head.sequence
            {
                generation = run_job(&client, Job::Publish, name).await?.generation;
            }
            let summary =
                format!("{name}: {}, {} bytes", generation.snapshot.position, generation.snapshot.bytes);
            if is_piped {
                eprintln!("{summary}")
            } else {
                println!("{summary}")
            }
            if let Some(path) = output_path {
                let snapshot = client.export_snapshot(name).await?;
                write_atomically(path, &snapshot)
                    .with_context(|| format!("can't write {}", path.display()))?;
            }
        }
        Ok(())
    };
    selection.run_with_timeout(&client, work).await
}

/// A replica of an old generation can answer until its origin has read the new state.
async fn wait_for_origins(config: &Config, names: &[String]) {
    let staleness = names.iter().map(|name| config.resources[name].max_staleness).max();
    sleep(STATE_TTL + staleness.unwrap_or_default()).await;
}

/// Readers of `path` see the old content or the new, never a part. `-` is standard output.
fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    if path == "-" {
        io::stdout().write_all(bytes)?;
        return Ok(io::stdout().flush()?);
    }
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new("")))?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

/// Requests `job`, and waits until it has finished and a generation is in service.
async fn run_job(client: &JobClient, job: Job, name: &str) -> Result<JobResult> {
    let describe_not_replicated = || {
        format!(
            "the leader does not replicate `{name}`: it runs with another configuration, or can't read the table"
        )
    };
    let previous =
        client.request_job(job, name).await?.state.with_context(describe_not_replicated)?.generation;
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {human_pos} of about {human_len} keys")?;
    let bar = ProgressBar::no_length().with_style(style).with_prefix(name.to_owned());
    let mut last_failure = None;
    loop {
        let JobProgress { pending, state } = client.read_progress(name).await?;
        let ResourceState { generation, build, audit, snapshot_failure, .. } =
            state.with_context(describe_not_replicated)?;
        let is_finished = !pending.contains(&job) && (job != Job::Rebuild || build.is_none());
        if let Some(generation) = generation.filter(|_| is_finished) {
            bar.finish_and_clear();
            if let Some(failure) = snapshot_failure.filter(|_| job == Job::Publish) {
                bail!("can't publish `{name}`: {failure}");
            }
            return Ok(JobResult { previous, generation, audit: audit.report });
        }
        if let Some(build) = build {
            bar.set_length(build.expected.max(build.scanned));
            bar.set_position(build.scanned);
            if let Some(failure) = build.failure.as_ref().filter(|_| build.failure != last_failure) {
                bar.suspend(|| eprintln!("{name}: waiting for the build: {failure}"));
            }
            last_failure = build.failure;
        }
        sleep(JOB_POLL_INTERVAL).await;
    }
}
