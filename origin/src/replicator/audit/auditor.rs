//! The audit's access to one resource: its schema, its stored state, and repairs.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use nullgate_shared::journal::Id;
use tokio::sync::Mutex;
use tracing::warn;

use super::context::AuditContext;
use super::handle::{AuditHandle, Inconclusive, Repair};
use crate::model::audit::LoggedChanges;
use crate::model::generation::Generation;
use crate::model::job::Job;
use crate::model::state::ResourceState;
use crate::model::table_stats::{TableStats, TableVersion};
use crate::mysql::schema::table::Table;
use crate::mysql::{Source, Workload};
use crate::telemetry::logging::warn_throttled;

/// One sample of a table's stats.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Sample {
    pub stats: TableStats,
    /// The counts of logged changes just before the stats were read.
    pub logged: LoggedChanges,
}

/// What was found to differ from MySQL.
#[derive(Debug, Clone, Copy)]
pub(super) enum Mismatch {
    /// The number of keys that a filter lacks.
    Filter(u64),
    /// The number of wrong cache entries.
    Cache(u64),
    /// The table's stats show unlogged DDL.
    Table,
    /// The table's stats show an unlogged write or a partial rollback, and no comparison could tell which.
    Unconfirmed(Repair),
}

/// The table's creation time and its count of logged DDL statements. A change to either reloads the schema.
type SchemaVersion = (Option<i64>, u64);

pub(super) struct Auditor {
    pub context: Arc<AuditContext>,
    pub handle: Arc<AuditHandle>,
    table: Mutex<Option<(SchemaVersion, Arc<Table>)>>,
}

impl Auditor {
    pub fn new(context: Arc<AuditContext>, handle: Arc<AuditHandle>) -> Self {
        Self { context, handle, table: Mutex::default() }
    }

    pub fn get_name(&self) -> &str {
        &self.handle.resource
    }

    pub fn get_source(&self) -> &dyn Source {
        self.context.session.get_source()
    }

    fn inspect_state<T>(&self, inspect: impl FnOnce(&ResourceState) -> Option<T>) -> Option<T> {
        inspect(self.context.get_committed().resources.get(self.get_name())?)
    }

    /// `None` while the session doesn't follow the table's current schema.
    pub fn get_epoch(&self) -> Option<Id> {
        self.inspect_state(|state| state.epoch)
    }

    /// `None` while the resource has no valid filter: before its first build, or after an invalidation.
    pub fn get_generation(&self) -> Option<Generation> {
        self.inspect_state(|state| state.generation.clone())
    }

    /// Whether the current generation and the cache are known to match the table at `version`. A pass
    /// over an earlier generation says nothing of this one, whose scan may have missed an unlogged insert.
    pub fn is_verified(&self, version: TableVersion) -> bool {
        let Some(generation) = self.get_generation() else { return false };
        let state = self.handle.lock_state();
        let passed_generation = state.verified.filter(|(_, verified)| *verified == version).map(|(id, _)| id);
        let is_covered = if generation.table_version == Some(version) {
            !generation.inherits_cache || passed_generation.is_some()
        } else {
            passed_generation == Some(generation.head.generation)
        };
        is_covered && !state.needs_full_pass
    }

    /// The table's schema at `sample` or later, which is read from MySQL unless it is cached.
    /// If it differs from the session's, waits for a barrier and fails with [`Inconclusive`], after requesting a
    /// rebuild if the DDL was unlogged.
    pub async fn get_table(&self, sample: &Sample) -> Result<Arc<Table>> {
        let definitions = self.handle.lock_state().logged.definitions;
        let version = (sample.stats.version.created_at, definitions);
        let mut cached = self.table.lock().await;
        if let Some((_, table)) = cached.as_ref().filter(|(cached_version, _)| *cached_version == version) {
            return Ok(table.clone());
        }
        let table = self.get_source().inspect_table(Workload::Audit, &self.handle.configs[0]).await?.ok();
        let layout_id = table.as_ref().map(|table| table.layout_id);
        if let Some(table) = table.filter(|_| layout_id == self.inspect_state(|state| state.layout_id)) {
            return Ok(cached.insert((version, Arc::new(table))).1.clone());
        }
        self.context.wait_for_barrier().await?;
        let is_unlogged = self.handle.lock_state().logged.definitions == definitions;
        if is_unlogged
            && self.get_epoch().is_some()
            && layout_id != self.inspect_state(|state| state.layout_id)
        {
            self.context.session.transfers.request_job(Job::Rebuild, self.get_name()).await?;
        }
        bail!(Inconclusive)
    }

    /// Ignores [`Inconclusive`].
    pub fn log_failure(&self, error: &anyhow::Error) {
        if !error.is::<Inconclusive>() {
            warn_throttled!(resource = self.get_name(), "the audit will retry a step that failed: {error:#}");
        }
    }

    /// Counts and logs `mismatch` unless another check has just done so, and returns once it is repaired.
    pub async fn report_mismatch(&self, mismatch: Mismatch) -> Result<()> {
        let repair = match mismatch {
            Mismatch::Filter(_) | Mismatch::Table => Repair::FilterAndCache,
            Mismatch::Cache(_) => Repair::Cache,
            Mismatch::Unconfirmed(repair) => repair,
        };
        let is_pending = *self.handle.repair.lock() >= Some(repair);
        let is_invalidated = repair == Repair::FilterAndCache && self.get_generation().is_none();
        if !is_pending && !is_invalidated {
            self.count_mismatch(mismatch);
        }
        self.request_repair(repair).await
    }

    fn count_mismatch(&self, mismatch: Mismatch) {
        let counts = &mut self.handle.lock_state().report.mismatches;
        let (counter, count, finding) = match mismatch {
            Mismatch::Filter(count) => (&mut counts.filter, count, "keys that the filter lacks"),
            Mismatch::Cache(count) => (&mut counts.cache, count, "wrong cache entries"),
            Mismatch::Table => (&mut counts.table, 1, "a new table definition"),
            Mismatch::Unconfirmed(_) => (&mut counts.unconfirmed, 1, "new table stats, unconfirmed"),
        };
        *counter += count;
        warn!(
            resource = self.get_name(),
            count, "repairing a change that the binlog doesn't show: {finding}"
        );
    }

    /// Raises the pending repair to at least `repair`, and waits until the session has committed a new epoch.
    async fn request_repair(&self, repair: Repair) -> Result<()> {
        let epoch = self.get_epoch().context(Inconclusive)?;
        {
            let mut pending = self.handle.repair.lock();
            *pending = (*pending).max(Some(repair));
        }
        self.context.session.has_work.notify_one();
        let has_new_epoch = |state: &ResourceState| state.epoch != Some(epoch);
        self.context
            .wait_for_commit(|committed| committed.resources.get(self.get_name()).is_none_or(has_new_epoch))
            .await
    }
}
