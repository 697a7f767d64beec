//! One uninterrupted period as leader: with one connection to the store and one binlog stream.
//!
//! Transactions that change no resource advance the checkpoint only periodically, or when a read barrier waits.
//!
//! A large transaction's new keys are committed in chunks before the checkpoint advances, and its deletes after. If
//! the leader stops in between, the next one adds some keys again or lacks some deletes, and neither hides a row.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use anyhow::anyhow;
use futures_util::future::{BoxFuture, try_join_all};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use nullgate_shared::journal::{Change, Id};
use tokio::sync::watch;
use tokio::task::JoinError;
use tracing::info;

use super::audit::{Committed, run_audit};
use super::context::{ReplicatorContext, SessionContext};
use super::recovery::{RecoveryMode, SessionError};
use super::requests::{Jobs, LeaderRequests, Plan, poll_requests, read_plan};
use super::resource::ReplicatedResource;
use crate::base::id;
use crate::model::job::Job;
use crate::model::state::{ResourceState, State};
use crate::mysql::{ChangeStream, Effects, Resumption};
use crate::store::{Commit, CommitRequest, Connection, LOCK_TTL};

/// Enough to hide the store's latency, and too few to time out in the queue for a MySQL connection.
const CONCURRENT_STARTS: usize = 8;
const CHECKS_PER_MAINTENANCE: usize = 4;

type Result<T> = std::result::Result<T, SessionError>;

pub(super) struct Session {
    context: SessionContext,
    plan: Plan,
    stream: Box<dyn ChangeStream>,
    resources: BTreeMap<String, ReplicatedResource>,
    /// The revision that the store should have.
    revision: Option<Id>,
    /// Notifies the audit of each commit that ends a step.
    committed: watch::Sender<Arc<Committed>>,
    /// The progress of the latest position that a read barrier waits for.
    requested_progress: u64,
    /// The index of the first resource that the next maintenance checks for lost data.
    next_checked_index: usize,
}

impl Session {
    pub async fn start(
        replicator: Arc<ReplicatorContext>,
        connection: Arc<dyn Connection>,
        mode: RecoveryMode,
    ) -> Result<Self> {
        let stored = connection.recover_state().await?;
        let checkpoint =
            stored.as_ref().filter(|_| mode != RecoveryMode::Rebuild).map(|state| &state.checkpoint);
        let stream = replicator.source.open_stream(checkpoint).await?;
        let is_same_store = stored.as_ref().is_some_and(|state| state.store_id == connection.get_store_id());
        let mode = match stream.get_resumption() {
            Resumption::None => RecoveryMode::Rebuild,
            _ if is_same_store => mode,
            _ => mode.min(RecoveryMode::ResumeFilters),
        };

        let plan = read_plan(&replicator, &*connection).await?;
        let context = SessionContext {
            has_native_filters: connection.has_native_filters().await?,
            transfers: connection.open_dedicated_connection(LOCK_TTL).await?,
            server_id: stream.get_checkpoint_position().get_server_id(),
            has_work: Arc::default(),
            replicator,
            connection,
        };
        let revision = stored.as_ref().map(|state| state.revision);
        let mut stored_resources = stored.map_or_default(|state| state.resources.clone());
        let mut resources = BTreeMap::new();
        for (name, variants) in &plan {
            let stored_resource = stored_resources.remove(name).unwrap_or_default();
            let resource = ReplicatedResource::new(&context, name, variants, stored_resource);
            resource.audit.lock_state().needs_full_pass |=
                stream.get_resumption() == Resumption::AfterRestart;
            resources.insert(name.clone(), resource);
        }
        let mut commit = Commit::default();
        // No origin serves these any more.
        for (name, resource) in stored_resources {
            commit.delete_generation(&name, resource.generation);
        }

        let mut session = Self {
            context,
            plan,
            stream,
            resources,
            revision,
            committed: watch::Sender::new(Arc::default()),
            requested_progress: 0,
            next_checked_index: 0,
        };
        session.start_resources(mode, &BTreeSet::new(), &mut commit).await?;
        session.finish_step(commit).await?;
        Ok(session)
    }

    /// Replicates until a failure.
    pub async fn run(mut self) -> Result<!> {
        let listener = self.context.connection.open_dedicated_connection(LOCK_TTL).await?;
        // As streams, these survive the `select!`, so no reply is lost and no transaction waits for one.
        let mut checkpoint_requests =
            pin!(stream::repeat(()).then(|()| listener.receive_checkpoint_request()));
        let mut leader_requests = pin!(poll_requests(self.context.clone()));
        let mut audit = self.start_audit();
        loop {
            let watches: Vec<_> = self.resources.values().map(ReplicatedResource::get_watch).collect();
            tokio::select! {
                effects = self.stream.receive_effects(&watches) => match effects? {
                    Some(effects) => self.apply_effects(effects).await?,
                    None => self.advance_checkpoint_if_requested().await?,
                },
                Some(progress) = checkpoint_requests.next() => {
                    self.requested_progress = self.requested_progress.max(progress?);
                    self.advance_checkpoint_if_requested().await?;
                }
                Some(requests) = leader_requests.next() => {
                    let requests = requests?;
                    let has_new_plan = requests.plan != self.plan;
                    if has_new_plan {
                        // It must not record a repair in a handle that is being replaced.
                        audit = pending().boxed();
                    }
                    self.run_maintenance(requests).await?;
                    if has_new_plan {
                        audit = self.start_audit();
                    }
                }
                () = self.context.transfers.wait_until_closed() => {
                    return Err(anyhow!("a connection to the store closed").into());
                }
                panic = &mut audit => return Err(anyhow!("the audit failed: {panic}").into()),
                () = self.context.has_work.notified() => self.finish_step(Commit::default()).await?,
            }
        }
    }

    /// Audits the current resources while the result is polled.
    fn start_audit(&self) -> BoxFuture<'static, JoinError> {
        let handles = self.resources.values().map(|resource| resource.audit.clone()).collect();
        run_audit(self.context.clone(), handles, self.committed.subscribe()).boxed()
    }

    /// Adds, replaces and removes resources as `plan` requires. The others, and their builds, are unaffected.
    fn apply_plan(&mut self, plan: Plan, commit: &mut Commit) {
        info!("the origins' resources have changed");
        let mut old_resources = std::mem::take(&mut self.resources);
        for (name, variants) in &plan {
            let resource = match old_resources.remove(name) {
                Some(resource) if self.plan.get(name) == Some(variants) => resource,
                Some(resource) => resource.replace_variants(variants, commit),
                None => ReplicatedResource::new(&self.context, name, variants, ResourceState::default()),
            };
            self.resources.insert(name.clone(), resource);
        }
        for resource in old_resources.values_mut() {
            resource.filter.invalidate_generation(commit);
        }
        self.plan = plan;
    }

    /// Starts each resource that needs it. Every received transaction must be within the checkpoint.
    async fn start_resources(&mut self, mode: RecoveryMode, jobs: &Jobs, commit: &mut Commit) -> Result<()> {
        let mut starts = Vec::new();
        for (name, resource) in &mut self.resources {
            if resource.needs_start(jobs.contains(&(Job::Rebuild, name.clone()))).await? {
                starts.push(async move {
                    let mut commit = Commit::default();
                    let change = resource.start(mode, &mut commit).await?;
                    anyhow::Ok((name, change, commit, resource.needs_visibility_proof))
                });
            }
        }
        let (mut outcomes, mut needs_proof) =
            (stream::iter(starts).buffer_unordered(CONCURRENT_STARTS), false);
        while let Some((name, change, resource_commit, resource_needs_proof)) = outcomes.try_next().await? {
            self.stream.record_watch_change(name, change);
            commit.extend(resource_commit);
            needs_proof |= resource_needs_proof;
        }
        if needs_proof {
            self.stream.start_proof_of_earlier_commits().await?;
        }
        Ok(())
    }

    /// Invalidates the changed rows, and then advances filters, journals and checkpoint. If that takes several
    /// commits and is interrupted, the transactions are read again. So additions, which are idempotent, come
    /// before the checkpoint, and removals, which are safe to lose, come with or after it.
    async fn apply_effects(&mut self, effects: Effects) -> Result<()> {
        self.stream.wait_until_visible().await?;
        let affected =
            self.resources.iter().filter_map(|(name, resource)| Some((resource, effects.get(name)?)));
        // Concurrent, so that they share one round trip.
        let invalidations: Vec<_> =
            affected.map(|(resource, effect)| resource.invalidate_entries(effect)).collect();
        try_join_all(invalidations).await?;
        let (mut commit, mut additions, mut removals) = (Commit::default(), Vec::new(), Vec::new());
        for (name, effect) in &effects {
            if let Some(resource) = self.resources.get_mut(name) {
                let changes = resource.apply_effect(effect, &mut commit).await?;
                let (added, removed): (Vec<_>, _) = changes.into_iter().partition(Change::is_add);
                additions.push((name, added));
                removals.push((name, removed));
            }
        }
        self.append_changes(additions, &mut commit).await?;
        self.stream.advance_checkpoint();
        self.append_changes(removals, &mut commit).await?;
        self.finish_step(commit).await
    }

    /// Adds `changes`, by the name of their resource, to `commit`, and writes each commit that they fill.
    async fn append_changes(
        &mut self,
        changes: Vec<(&String, Vec<Change>)>,
        commit: &mut Commit,
    ) -> Result<()> {
        for (name, changes) in changes {
            for changes in changes.chunks(Commit::MAX_ENTRY_CHANGES) {
                if commit.is_full() {
                    self.write_commit(std::mem::take(commit)).await?;
                }
                if let Some(resource) = self.resources.get_mut(name) {
                    resource.filter.append_changes(changes, commit)?;
                }
            }
        }
        Ok(())
    }

    /// Commits a checkpoint past transactions that changed no resource, if a read barrier waits for them.
    async fn advance_checkpoint_if_requested(&mut self) -> Result<()> {
        let is_requested = self.stream.get_checkpoint_position().get_progress() < self.requested_progress;
        if is_requested && self.stream.is_ahead_of_checkpoint() {
            self.apply_effects(Effects::new()).await?;
        }
        Ok(())
    }

    async fn run_maintenance(&mut self, LeaderRequests { plan, jobs }: LeaderRequests) -> Result<()> {
        let position = self.stream.poll_server().await?;
        // A higher request is from another server's history.
        self.requested_progress = self.requested_progress.min(position.get_progress());
        let mut commit = Commit::default();
        self.require_next_generations(&mut commit);
        if plan != self.plan {
            self.apply_plan(plan, &mut commit);
        }
        self.start_resources(RecoveryMode::ResumeAll, &jobs, &mut commit).await?;
        for (name, resource) in &mut self.resources {
            let own_jobs =
                jobs.iter().filter(|(_, resource_name)| resource_name == name).map(|(job, _)| *job);
            resource.run_maintenance(&own_jobs.collect::<Vec<_>>(), &mut commit);
        }
        self.finish_step(commit).await
    }

    /// Checks the resources in turn for lost data, so that the idle load doesn't grow with their number.
    fn require_next_generations(&mut self, commit: &mut Commit) {
        for resource in self.resources.values().skip(self.next_checked_index).take(CHECKS_PER_MAINTENANCE) {
            resource.filter.require_generation(commit);
        }
        self.next_checked_index += CHECKS_PER_MAINTENANCE;
        if self.next_checked_index >= self.resources.len() {
            self.next_checked_index = 0;
        }
    }

    /// Adds the state transitions that the checkpoint allows to `commit`, and writes it.
    async fn finish_step(&mut self, mut commit: Commit) -> Result<()> {
        let is_importing = self.stream.is_within_large_transaction();
        for resource in self.resources.values_mut() {
            resource.record_visibility_proof(self.stream.describe_unfinished_proof());
            resource.advance_to(self.stream.get_checkpoint_position(), is_importing, &mut commit)?;
        }
        let State { resources, .. } = self.write_commit(commit).await?;
        self.committed
            .send_replace(Arc::new(Committed { resources, drained_mark: self.stream.get_drained_mark() }));
        Ok(())
    }

    /// Returns the state that it wrote.
    async fn write_commit(&mut self, commit: Commit) -> Result<State> {
        let SessionContext { replicator, connection, .. } = &self.context;
        let state = State {
            revision: id::generate_random(),
            checkpoint: self.stream.export_checkpoint(),
            store_id: connection.get_store_id(),
            resources: self
                .resources
                .iter()
                .map(|(name, resource)| (name.clone(), resource.export_state()))
                .collect(),
        };
        let progress = self.stream.get_checkpoint_position().get_progress();
        let request = CommitRequest {
            leader: replicator.id,
            expected_revision: self.revision,
            commit,
            state: &state,
            progress,
        };
        connection.commit(request).await??;
        self.revision = Some(state.revision);
        replicator.commits.send_replace(());
        Ok(state)
    }
}
