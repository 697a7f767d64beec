//! The replication of one resource's filter: the generation in service, its snapshots, and the next build.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nullgate_shared::folding::KeyFolding;
use nullgate_shared::journal::Change;
use nullgate_shared::key::Key;
use tokio::time::Instant;
use tracing::info;

use super::build::{Build, FilterSettings};
use super::context::SessionContext;
use super::schedule;
use super::snapshot_task::{SnapshotError, SnapshotTask};
use super::swap::Swap;
use crate::base::clock;
use crate::model::generation::Generation;
use crate::model::job::Job;
use crate::model::state::{BuildProgress, ResourceState};
use crate::mysql::BinlogPosition;
use crate::mysql::binlog::{Effect, InvalidationScope};
use crate::mysql::schema::table::Table;
use crate::store::{Commit, Target};
use crate::telemetry::logging::warn_throttled;

/// Past this, a key that is added again takes another slot, which is harmless while it is rare.
const MAX_REPEATABLE_KEYS: usize = 100_000;
/// Each attempt reads the whole filter from the store.
const SNAPSHOT_RETRY_DELAY: Duration = Duration::from_secs(15);

enum BuildStage {
    Scheduled,
    Scanning(Build),
    Swapping(Box<Swap>),
}

struct PendingBuild {
    stage: BuildStage,
    progress: BuildProgress,
    /// Whether the generation in service is known to be correct, and is replaced only for its size or age.
    is_routine: bool,
}

pub(super) struct ReplicatedFilter {
    pub generation: Option<Generation>,
    pub builds_finished: u64,
    /// Why the last upload of a snapshot of `generation` failed.
    pub snapshot_failure: Option<String>,
    /// Until then, only a request starts a snapshot.
    next_snapshot_at: Instant,
    name: String,
    context: SessionContext,
    build: Option<PendingBuild>,
    snapshot_task: Option<SnapshotTask>,
    /// The number of keys in the generation that was last taken out of service.
    last_key_count: u64,
    /// Keys that were added to the generation by changes that may add them again.
    repeatable_keys: HashSet<Key>,
}

impl ReplicatedFilter {
    pub fn new(context: &SessionContext, name: &str, stored: &ResourceState) -> Self {
        let resume_build =
            |progress| PendingBuild { stage: BuildStage::Scheduled, progress, is_routine: false };
        Self {
            generation: stored.generation.clone(),
            builds_finished: stored.builds_finished,
            snapshot_failure: stored.snapshot_failure.clone(),
            next_snapshot_at: Instant::now(),
            name: name.to_owned(),
            context: context.clone(),
            build: stored.build.clone().map(resume_build),
            snapshot_task: None,
            last_key_count: 0,
            repeatable_keys: HashSet::new(),
        }
    }

    pub fn get_build_progress(&self) -> Option<&BuildProgress> {
        self.build.as_ref().map(|build| &build.progress)
    }

    /// Records why the scheduled build can't start yet, or with `None` that it can.
    pub fn set_build_delay(&mut self, reason: Option<&str>) {
        if let Some(build) = &mut self.build {
            build.progress.failure = reason.map(str::to_owned);
            build.progress.is_delayed = reason.is_some();
        }
    }

    /// Invalidates the stored generation and schedules a rebuild, unless the store has all of it.
    pub async fn verify_stored_generation(&mut self, commit: &mut Commit) -> Result<()> {
        if let Some(generation) = &self.generation
            && !self.context.connection.has_generation(&self.name, generation).await?
        {
            self.invalidate_generation(commit);
            self.schedule_rebuild("the store lost a part of the filter");
        }
        Ok(())
    }

    /// Passes `effect` to the build, and returns the changes for the generation in service.
    pub fn record_effect(&mut self, effect: &Effect) -> Vec<Change> {
        let mut changes = effect.compute_net_changes();
        // Restarting the build instead would never let it finish during a long purge.
        let missed_deletes = effect.invalidation == InvalidationScope::Deletes;
        match self.build.as_mut().map(|build| &mut build.stage) {
            Some(BuildStage::Scanning(build)) => {
                build.record_changes(&effect.changes);
                build.missed_deletes |= missed_deletes;
            }
            Some(BuildStage::Swapping(swap)) => {
                swap.record_changes(&changes);
                swap.generation.missed_deletes |= missed_deletes;
            }
            Some(BuildStage::Scheduled) | None => {}
        }
        let Some(generation) = &mut self.generation else { return Vec::new() };
        generation.missed_deletes |= missed_deletes;
        changes.retain(|change| !matches!(change, Change::Add(key) if self.repeatable_keys.contains(key)));
        if self.repeatable_keys.len() > MAX_REPEATABLE_KEYS {
            self.repeatable_keys.clear();
        }
        for change in &changes {
            if !change.is_add() {
                self.repeatable_keys.remove(change.key());
            } else if effect.may_repeat_keys {
                self.repeatable_keys.insert(change.key().clone());
            }
        }
        changes
    }

    /// Appends `changes` to the generation in service, if there is one, as one journal entry. If they overfill it,
    /// it is invalidated and a rebuild is scheduled.
    pub fn append_changes(&mut self, changes: &[Change], commit: &mut Commit) -> Result<()> {
        let Some(generation) = &mut self.generation else { return Ok(()) };
        commit.append_entry(Target::Resource(self.name.clone()), generation, changes)?;
        if schedule::is_overfull(generation) {
            self.invalidate_generation(commit);
            self.schedule_rebuild("the table has outgrown its filter");
        }
        Ok(())
    }

    /// Makes `commit` fail if the store has lost a part of the generation in service.
    pub fn require_generation(&self, commit: &mut Commit) {
        if let Some(generation) = &self.generation {
            commit.require_generation(&self.name, generation);
        }
    }

    /// Starts a snapshot or schedules a build if one is due. `commit` must have no journal entry.
    pub fn run_maintenance(
        &mut self,
        settings: FilterSettings,
        folding: &KeyFolding,
        is_publish_requested: bool,
        commit: &mut Commit,
    ) {
        if let Some(PendingBuild { stage: BuildStage::Scanning(build), .. }) = &self.build {
            build.renew_upload(commit);
        }
        // The next snapshot can start only after the commit that installs this one.
        let may_start_snapshot = self.snapshot_task.is_none();
        self.install_finished_snapshot(commit);
        let Some(generation) = &self.generation else { return };
        let now = clock::get_wall_time().as_secs();
        let is_snapshot_due = self.next_snapshot_at <= Instant::now()
            && (self.snapshot_failure.is_some() || schedule::is_snapshot_due(generation, now));
        if may_start_snapshot && (is_publish_requested || is_snapshot_due) {
            self.snapshot_task = Some(SnapshotTask::start(
                &self.context,
                &self.name,
                generation,
                folding.clone(),
                is_publish_requested,
            ));
        }
        let Generation { kind, backing, error_rate, .. } = *generation;
        let reason = if settings == (FilterSettings { kind, backing, error_rate }) {
            schedule::find_rebuild_reason(generation, now)
        } else {
            Some("its settings have changed")
        };
        if let Some(reason) = reason.filter(|_| self.build.is_none()) {
            self.schedule_build(reason, true);
        }
    }

    fn install_finished_snapshot(&mut self, commit: &mut Commit) {
        let Some(outcome) = self.snapshot_task.as_mut().and_then(SnapshotTask::poll_outcome) else { return };
        let (Some(task), Some(generation)) = (self.snapshot_task.take(), &mut self.generation) else {
            return;
        };
        if task.is_requested {
            commit.finish_job(Job::Publish, &self.name);
        }
        let error = match outcome {
            Ok(upload) => {
                commit.replace_snapshots(&self.name, generation, upload);
                generation.published_at = clock::get_wall_time().as_secs();
                generation.older_journal_bytes = task.journal_bytes;
                generation.journal_bytes -= task.journal_bytes;
                self.snapshot_failure = None;
                return;
            }
            Err(error) => error,
        };
        warn_throttled!(resource = self.name, "can't publish a snapshot: {error}");
        self.next_snapshot_at = Instant::now() + SNAPSHOT_RETRY_DELAY;
        match error {
            SnapshotError::NotStored(_) => self.snapshot_failure = Some(error.to_string()),
            // The origins' replicas follow the journal, and stay correct.
            SnapshotError::Unreadable(_) if self.build.is_none() => {
                self.schedule_rebuild("the stored filter is damaged")
            }
            SnapshotError::Unreadable(_) => {}
        }
    }

    pub fn start_scheduled_build(&mut self, table: &Arc<Table>, settings: FilterSettings) {
        let key_count = self.count_keys();
        if let Some(PendingBuild { stage: stage @ BuildStage::Scheduled, is_routine, .. }) = &mut self.build {
            *stage = BuildStage::Scanning(Build::start(
                self.context.clone(),
                table.clone(),
                settings,
                key_count,
                *is_routine,
            ));
        }
    }

    /// Advances the build as far as `checkpoint` and the capacity of `commit` allow.
    pub fn advance_build(&mut self, checkpoint: &BinlogPosition, commit: &mut Commit) -> Result<()> {
        let Some(PendingBuild { stage, progress, .. }) = &mut self.build else { return Ok(()) };
        if let BuildStage::Scanning(build) = stage {
            build.report_progress(progress);
            if let Some(swap) = build.take_swap_if_ready(checkpoint) {
                *stage = BuildStage::Swapping(Box::new(swap));
            }
        }
        let BuildStage::Swapping(swap) = stage else { return Ok(()) };
        let is_current = swap.append_pending_changes(commit)?;
        if !is_current {
            self.context.has_work.notify_one();
        } else if let Some(PendingBuild { stage: BuildStage::Swapping(swap), is_routine, .. }) =
            self.build.take()
        {
            self.install_generation(*swap, is_routine, commit);
        }
        Ok(())
    }

    fn install_generation(&mut self, swap: Swap, is_routine: bool, commit: &mut Commit) {
        // Isolates can then use their old filters while they load the new one. A filter that supports deletion
        // is excluded, since it would receive some removals twice.
        let can_continue = |old: &&Generation| {
            is_routine && !old.kind.supports_deletion() && !swap.generation.kind.supports_deletion()
        };
        let follows = self.generation.as_ref().filter(can_continue).map(|old| old.head);
        if follows.is_some() {
            commit.retire_journal(&self.name);
        }
        self.invalidate_generation(commit);
        let generation = Generation { follows, ..swap.install(&self.name, commit) };
        let (keys, bytes) = (generation.scanned, generation.snapshot.bytes);
        info!(resource = self.name, keys, bytes, "a new generation is serving");
        self.generation = Some(generation);
        self.builds_finished += 1;
    }

    fn count_keys(&self) -> u64 {
        self.generation.as_ref().map_or(self.last_key_count, Generation::count_keys)
    }

    /// Takes the generation out of service, so that lookups go to the cache and the table.
    pub fn invalidate_generation(&mut self, commit: &mut Commit) {
        self.last_key_count = self.count_keys();
        commit.delete_generation(&self.name, self.generation.take());
        self.snapshot_task = None;
        self.snapshot_failure = None;
        self.repeatable_keys = HashSet::new();
    }

    /// Replaces any running build, since that may have scanned before the cause of this one.
    pub fn schedule_rebuild(&mut self, reason: &str) {
        self.schedule_build(reason, false);
    }

    fn schedule_build(&mut self, reason: &str, is_routine: bool) {
        info!(resource = self.name, reason, "building a new generation");
        let progress = BuildProgress { reason: reason.to_owned(), ..BuildProgress::default() };
        self.build = Some(PendingBuild { stage: BuildStage::Scheduled, progress, is_routine });
    }

    /// Makes any running build start its scan again.
    pub fn restart_build(&mut self) {
        if let Some(build) = &mut self.build {
            build.stage = BuildStage::Scheduled;
        }
    }

    pub fn cancel_build(&mut self) {
        self.build = None;
    }

    /// Whether the generation in service, or one with `settings`, removes a key when one of its rows is deleted.
    pub fn may_remove_keys(&self, settings: FilterSettings) -> bool {
        settings.kind.supports_deletion()
            || self.generation.as_ref().is_some_and(|generation| generation.kind.supports_deletion())
    }
}
