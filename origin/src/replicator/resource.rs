//! The replication of one resource: which schema applies, and whether its cache and filter are valid.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use nullgate_shared::journal::{Change, Id};

use super::audit::{AuditHandle, Repair};
use super::context::SessionContext;
use super::filter::ReplicatedFilter;
use super::recovery::RecoveryMode;
use super::schema::{Schema, TableProbe};
use crate::base::id;
use crate::config::ResourceConfig;
use crate::model::job::Job;
use crate::model::resource_spec::ResourceSpec;
use crate::model::state::ResourceState;
use crate::mysql::BinlogPosition;
use crate::mysql::binlog::{Effect, InvalidationScope, Watch, WatchChange, WatchedTable};
use crate::mysql::schema::name::TableName;
use crate::store::Commit;
use crate::telemetry::logging::warn_throttled;

/// The server shows only its newest schema, which may be ahead of the binlog. So each schema is kept with the
/// position at which it was read, until the checkpoint gets there.
enum Phase {
    /// No rows are decoded until the next start. A running build relies on rows being decoded as by `previous`.
    Stopped {
        previous: Option<WatchedTable>,
    },
    /// As `Stopped`, but the start waits for the table.
    Unservable(TableProbe),
    /// There is no cache and no filter, and rows before `read_at` are skipped.
    Starting {
        schema: Schema,
        read_at: BinlogPosition,
    },
    Following(Schema),
    /// After `ALTER`s that changed no key. `current` is derived from their text, and the filter stays valid.
    Altering {
        current: Schema,
        next: Box<Schema>,
        read_at: BinlogPosition,
    },
}

impl Default for Phase {
    fn default() -> Self {
        Self::Stopped { previous: None }
    }
}

impl Phase {
    /// The schema by which row events are decoded.
    fn get_schema(&self) -> Option<&Schema> {
        match self {
            Self::Stopped { .. } | Self::Unservable(_) => None,
            Self::Starting { schema, .. }
            | Self::Following(schema)
            | Self::Altering { current: schema, .. } => Some(schema),
        }
    }

    /// The schema, if the checkpoint has reached it.
    fn get_reached_schema(&self) -> Option<&Schema> {
        self.get_schema().filter(|_| !matches!(self, Self::Starting { .. }))
    }
}

pub(super) struct ReplicatedResource {
    pub name: String,
    pub filter: ReplicatedFilter,
    pub audit: Arc<AuditHandle>,
    /// Whether it started without stored state, and earlier commits are not yet known to be visible.
    pub needs_visibility_proof: bool,
    context: SessionContext,
    table_name: TableName,
    /// The resource's configuration on each origin. The first determines the table, the key and the filter.
    configs: Vec<ResourceConfig>,
    phase: Phase,
    /// Only its ids, shapes and epoch are current.
    state: ResourceState,
}

impl ReplicatedResource {
    /// It does nothing until [`Self::start`].
    pub fn new(
        context: &SessionContext,
        name: &str,
        variants: &[ResourceSpec],
        stored: ResourceState,
    ) -> Self {
        let configs: Vec<_> = variants.iter().map(ResourceSpec::to_config).collect();
        Self {
            name: name.to_owned(),
            filter: ReplicatedFilter::new(context, name, &stored),
            audit: Arc::new(AuditHandle::new(name, configs.clone(), stored.audit.clone())),
            needs_visibility_proof: false,
            context: context.clone(),
            table_name: TableName {
                database: context.get_source().get_database().to_owned(),
                table: configs[0].table.clone(),
            },
            configs,
            phase: Phase::default(),
            state: ResourceState { generation: None, build: None, ..stored },
        }
    }

    /// This resource with other `variants`, to be started again. It keeps its filter and any running build.
    pub fn replace_variants(mut self, variants: &[ResourceSpec], commit: &mut Commit) -> Self {
        self.apply_repair(commit);
        let replacement = Self::new(&self.context, &self.name, variants, self.export_state());
        let previous = self.phase.get_schema().map(|schema| schema.table.clone());
        Self { filter: self.filter, phase: Phase::Stopped { previous }, ..replacement }
    }

    pub fn get_watch(&self) -> Watch<'_> {
        Watch {
            resource: &self.name,
            name: &self.table_name,
            table: self.phase.get_schema().map(|schema| &schema.table),
            schema_read_at: if let Phase::Starting { read_at, .. } = &self.phase {
                Some(read_at)
            } else {
                None
            },
        }
    }

    pub fn export_state(&self) -> ResourceState {
        ResourceState {
            generation: self.filter.generation.clone(),
            build: self.filter.get_build_progress().cloned(),
            builds_finished: self.filter.builds_finished,
            snapshot_failure: self.filter.snapshot_failure.clone(),
            audit: self.audit.lock_state().clone(),
            ..self.state.clone()
        }
    }

    /// Resumes from the stored state as far as `mode` and the table's schema allow, and rebuilds the rest.
    pub async fn start(&mut self, mode: RecoveryMode, commit: &mut Commit) -> Result<WatchChange> {
        let can_resume = mode != RecoveryMode::Rebuild && self.state.epoch.is_some();
        match self.read_schema().await? {
            Some(schema) if can_resume && self.state.layout_id == Some(schema.table.schema.layout_id) => {
                if let Phase::Stopped { previous: Some(previous) } = &self.phase
                    && !previous.is_compatible_with(&schema.table)
                {
                    self.filter.restart_build();
                }
                self.enter_phase(Phase::Following(schema));
                if mode != RecoveryMode::ResumeAll {
                    self.invalidate_rows();
                }
                self.filter.verify_stored_generation(commit).await?;
                Ok(WatchChange::ServedColumns)
            }
            schema => {
                self.needs_visibility_proof = schema.is_some();
                self.audit.lock_state().baseline = None;
                self.restart(schema, "there is no state to resume from", commit).await?;
                Ok(WatchChange::Table)
            }
        }
    }

    /// Whether [`Self::start`] is due: the table can be served again, or a rebuild was requested because DDL that
    /// was kept out of the binlog has changed it.
    pub async fn needs_start(&self, is_rebuild_requested: bool) -> Result<bool> {
        Ok(match &self.phase {
            Phase::Stopped { .. } => true,
            Phase::Unservable(probe) => probe.has_succeeded(),
            _ if is_rebuild_requested => {
                self.read_schema().await?.map(|schema| schema.table.schema.layout_id) != self.state.layout_id
            }
            _ => false,
        })
    }

    /// Deletes the cache entries that `effect` names. It must precede [`Self::apply_effect`].
    pub async fn invalidate_entries(&self, effect: &Effect) -> Result<()> {
        let connection = &self.context.connection;
        tokio::try_join!(
            connection.invalidate_entries(&self.name, &self.state, &effect.invalidated_keys),
            connection.invalidate_unlisted_shapes(&self.name, &self.state, &effect.unserved_change_keys),
        )
        .map(drop)
    }

    /// Invalidates what else `effect` changed, and returns the changes for the generation in service.
    pub async fn apply_effect(&mut self, effect: &Effect, commit: &mut Commit) -> Result<Vec<Change>> {
        self.audit.record_effect(effect);
        // Its next start invalidates everything.
        if self.phase.get_schema().is_none() {
            return Ok(Vec::new());
        }
        match effect.invalidation {
            InvalidationScope::Filter(reason) => {
                self.restart(self.read_schema().await?, reason, commit).await?
            }
            InvalidationScope::Deletes | InvalidationScope::Cache => self.invalidate_rows(),
            InvalidationScope::None => {}
        }
        if !effect.invalidates_filter() {
            self.follow_alteration(effect, commit).await?;
        }
        Ok(self.filter.record_effect(effect))
    }

    async fn follow_alteration(&mut self, effect: &Effect, commit: &mut Commit) -> Result<()> {
        let Some((table, alteration)) = &effect.alteration else { return Ok(()) };
        let next = self.read_schema().await?;
        // A schema that the checkpoint has not reached may include this `ALTER` already.
        let previous = self.phase.get_reached_schema();
        // Without its unique index, a key may have several rows, so one delete must not remove it.
        let previous = previous
            .filter(|schema| !(alteration.drops_index && self.filter.may_remove_keys(schema.settings)));
        let current = previous.and_then(|schema| {
            Some(Schema { table: schema.table.apply_alteration(table, alteration)?, ..schema.clone() })
        });
        match (current, next) {
            (Some(current), Some(next)) => {
                let read_at = self.context.replicator.read_position().await?;
                self.phase = Phase::Altering { current, next: Box::new(next), read_at };
                if !alteration.columns.is_empty() {
                    self.state.epoch = None;
                    self.state.layout_id = None;
                }
                Ok(())
            }
            (_, next) => self.restart(next, "a schema change that can change keys", commit).await,
        }
    }

    /// The periodic work, which includes this resource's pending `jobs`.
    pub fn run_maintenance(&mut self, jobs: &[Job], commit: &mut Commit) {
        let is_rebuild_requested = jobs.contains(&Job::Rebuild);
        if is_rebuild_requested {
            commit.finish_job(Job::Rebuild, &self.name);
        }
        if jobs.contains(&Job::Verify) && self.audit.poll_verification() {
            commit.finish_job(Job::Verify, &self.name);
        }
        let Some(Schema { table, settings, .. }) = self.phase.get_schema() else { return };
        self.filter.run_maintenance(
            *settings,
            &table.schema.key.folding,
            jobs.contains(&Job::Publish),
            commit,
        );
        if is_rebuild_requested {
            // Rows that were written with the binlog off may be cached as they were, or as missing.
            self.invalidate_rows();
            self.filter.schedule_rebuild("it was requested");
        }
    }

    /// `delay_reason` says why earlier commits are not yet known to be visible. `None` ends the wait.
    pub fn record_visibility_proof(&mut self, delay_reason: Option<&str>) {
        if self.needs_visibility_proof {
            self.needs_visibility_proof = delay_reason.is_some();
            self.filter.set_build_delay(delay_reason);
        }
    }

    /// Makes the transitions that were waiting for the checkpoint to reach some position.
    pub fn advance_to(
        &mut self,
        checkpoint: &BinlogPosition,
        is_importing: bool,
        commit: &mut Commit,
    ) -> Result<()> {
        self.apply_repair(commit);
        match std::mem::take(&mut self.phase) {
            Phase::Starting { schema, read_at }
                if checkpoint.includes(&read_at) && !self.needs_visibility_proof =>
            {
                self.enter_phase(Phase::Following(schema));
                self.state.epoch = Some(id::generate_random());
            }
            Phase::Altering { current, next, read_at } if checkpoint.includes(&read_at) => {
                if current.table.is_compatible_with(&next.table) {
                    self.enter_phase(Phase::Following(*next));
                    self.state.epoch.get_or_insert_with(id::generate_random);
                } else if self.state.layout_id == Some(next.table.schema.layout_id) {
                    // A changed index has changed the scan order, which matters only to a scan.
                    self.filter.restart_build();
                    self.enter_phase(Phase::Following(*next));
                } else {
                    // Some rows may have been decoded wrongly.
                    self.stop(Phase::default(), commit);
                }
            }
            unchanged => self.phase = unchanged,
        }
        self.filter.advance_build(checkpoint, commit)?;
        // A scan during a large transaction would find its keys, and then receive the rest of them again.
        let may_start_build = !is_importing || self.filter.generation.is_none();
        if let Some(schema) = self.phase.get_reached_schema().filter(|_| may_start_build) {
            self.filter.start_scheduled_build(&schema.table.schema, schema.settings);
        }
        Ok(())
    }

    /// Invalidates what the audit has found to differ from MySQL.
    fn apply_repair(&mut self, commit: &mut Commit) {
        let Some(repair) = self.audit.take_repair() else { return };
        self.invalidate_rows();
        if repair == Repair::FilterAndCache && self.phase.get_schema().is_some() {
            self.filter.invalidate_generation(commit);
            self.filter.schedule_rebuild("a change that the binlog doesn't show");
        }
    }

    /// Logs the reason and returns `None` if the table can't be served.
    async fn read_schema(&self) -> Result<Option<Schema>> {
        let schema = Schema::read(&self.context, &self.configs).await?;
        Ok(schema.inspect_err(|error| warn_throttled!(resource = self.name, "{error}")).ok())
    }

    /// Also records the schema of `phase` in the state.
    fn enter_phase(&mut self, phase: Phase) {
        let schema = phase.get_schema();
        self.state.key_id = schema.map(|schema| schema.table.schema.key_id);
        self.state.layout_id = schema.map(|schema| schema.table.schema.layout_id);
        update_shapes(&mut self.state.shapes, schema.map_or(&[], |schema| &schema.shape_ids));
        self.phase = phase;
    }

    /// Invalidates the filter and the cache, and starts again from `schema`, which was just read.
    async fn restart(&mut self, schema: Option<Schema>, reason: &str, commit: &mut Commit) -> Result<()> {
        match schema {
            Some(schema) => {
                let read_at = self.context.replicator.read_position().await?;
                self.stop(Phase::Starting { schema, read_at }, commit);
                self.filter.schedule_rebuild(reason);
            }
            None => self.stop(Phase::Unservable(TableProbe::start(&self.context, &self.configs[0])), commit),
        }
        Ok(())
    }

    /// Invalidates the filter and the cache, cancels any build, and enters `phase`.
    fn stop(&mut self, phase: Phase, commit: &mut Commit) {
        self.state.epoch = None;
        self.filter.invalidate_generation(commit);
        self.filter.cancel_build();
        self.enter_phase(phase);
    }

    /// Invalidates every cache entry, by replacing the epoch.
    fn invalidate_rows(&mut self) {
        if self.state.epoch.is_some() {
            self.state.epoch = Some(id::generate_random());
        }
    }
}

/// Updates [`ResourceState::shapes`] to `shape_ids`. A new shape is cached apart if another already isn't.
fn update_shapes(shapes: &mut BTreeMap<Id, Option<Id>>, shape_ids: &[Id]) {
    shapes.retain(|shape_id, _| shape_ids.contains(shape_id));
    for shape_id in shape_ids {
        let is_separate = shapes.values().any(Option::is_none);
        shapes.entry(*shape_id).or_insert_with(|| is_separate.then(id::generate_random));
    }
}
