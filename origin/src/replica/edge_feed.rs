//! What the edge receives: the policy, the updates that advance its replicas to this origin's, and snapshots.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arc_swap::ArcSwapOption;
use bytes::Bytes;
use nullgate_shared::journal::{Id, Position};
use nullgate_shared::limit::SubjectCounts;
use nullgate_shared::protocol::{
    MAX_REPLY_CHANGES, Policy, ReplicaUpdate, SyncReply, SyncRequest, get_snapshot_part_range,
};
use tokio::sync::Mutex;

use super::barrier::{Priority, ReadBarrier};
use super::edge_budget::select_edge_snapshots;
use super::edge_journal::EdgeJournal;
use super::edge_snapshots::SnapshotCache;
use super::resource::{Catalog, ResourceReplica};
use crate::base::id;
use crate::config::Config;
use crate::model::generation::{EdgeSnapshot, Generation};
use crate::store::StoreClient;
use crate::telemetry::logging::warn_throttled;

pub struct EdgeFeed {
    barrier: Arc<ReadBarrier>,
    catalog: Arc<dyn Catalog>,
    client: Arc<StoreClient>,
    /// The policy without its resources, which change with their schemas.
    base_policy: Policy,
    cached_policy: ArcSwapOption<VersionedPolicy>,
    /// The public and the guarded resources.
    resources: HashMap<String, ResourceFeed>,
}

/// A policy with the replicas that it describes, so that the edge canonicalizes keys as those replicas do.
struct VersionedPolicy {
    replicas: Vec<Arc<ResourceReplica>>,
    policy: Policy,
    version: Id,
}

#[derive(Default)]
struct ResourceFeed {
    journal: Mutex<EdgeJournal>,
    snapshot: SnapshotCache,
}

impl EdgeFeed {
    pub fn new(
        barrier: Arc<ReadBarrier>,
        catalog: Arc<dyn Catalog>,
        client: Arc<StoreClient>,
        config: &Config,
    ) -> Self {
        let base_policy = Policy {
            resources: BTreeMap::new(),
            limits: config.get_rate_limits(),
            cors: config.cors_origins.clone(),
            guards: config.guards.policy().clone(),
        };
        let edge_resources = config.resources.iter().filter(|(_, resource)| resource.is_served_at_edge());
        let resources = edge_resources.map(|(name, _)| (name.clone(), ResourceFeed::default())).collect();
        Self { barrier, catalog, client, base_policy, cached_policy: ArcSwapOption::empty(), resources }
    }

    /// Answers the edge's sync. `subject_counts` are the limiter's totals for the subjects in `request`.
    pub async fn build_sync_reply(
        &self,
        request: &SyncRequest,
        subject_counts: Vec<SubjectCounts>,
    ) -> SyncReply {
        let current = self.get_policy();
        SyncReply {
            policy_version: current.version,
            policy: (request.policy != Some(current.version)).then(|| current.policy.clone()),
            replicas: self.build_updates(&current.replicas, &request.replicas).await,
            subject_counts,
        }
    }

    /// The part of snapshot `id` that starts at `offset`. `None` if `resource` is neither public nor guarded, or
    /// the snapshot ends before `offset`.
    pub async fn read_snapshot_part(&self, resource: String, id: Id, offset: usize) -> Result<Option<Bytes>> {
        let Some(feed) = self.resources.get(&resource) else { return Ok(None) };
        let snapshot = feed
            .snapshot
            .get_or_read(&self.client, self.barrier.get_state().as_deref(), resource, id)
            .await?;
        Ok(get_snapshot_part_range(offset, snapshot.len()).map(|part| snapshot.slice(part)))
    }

    /// Returns the cached policy, which it rebuilds if a schema change has replaced a replica.
    fn get_policy(&self) -> Arc<VersionedPolicy> {
        let mut replicas = self.catalog.list_replicas();
        replicas.retain(|replica| self.resources.contains_key(&replica.name));
        let is_current = |current: &Arc<VersionedPolicy>| {
            current.replicas.iter().map(Arc::as_ptr).eq(replicas.iter().map(Arc::as_ptr))
        };
        if let Some(current) = self.cached_policy.load_full().filter(is_current) {
            return current;
        }
        let resources =
            replicas.iter().map(|replica| (replica.name.clone(), replica.policy.clone())).collect();
        let policy = Policy { resources, ..self.base_policy.clone() };
        let current =
            Arc::new(VersionedPolicy { replicas, version: id::compute_fingerprint(&policy), policy });
        self.cached_policy.store(Some(current.clone()));
        current
    }

    /// Waits for a read barrier, and returns an update for each fresh replica that has an entry in `positions`.
    async fn build_updates(
        &self,
        replicas: &[Arc<ResourceReplica>],
        positions: &BTreeMap<String, Option<Position>>,
    ) -> BTreeMap<String, ReplicaUpdate> {
        let arrival = self.barrier.get_arrival();
        let mut requested: Vec<_> = replicas
            .iter()
            .filter_map(|replica| Some((&**replica, *positions.get(&replica.name)?)))
            .collect();
        let requested_replicas: Vec<_> = requested.iter().map(|(replica, _)| *replica).collect();
        self.barrier
            .wait_until_fresh(&requested_replicas, arrival, Priority::RateLimited { key_count: 1 })
            .await;

        let mut updates = BTreeMap::new();
        let Some(state) = self.barrier.get_state() else { return updates };
        let edge_snapshots = select_edge_snapshots(&*self.catalog, &state);
        // The shortest backlog goes first, so that one busy table doesn't starve the others.
        requested.sort_by_cached_key(|(replica, position)| {
            let (from, head) = position.zip(replica.lock_filter().get_position())?;
            head.sequence.checked_sub(from.sequence).filter(|_| from.generation == head.generation)
        });
        let mut change_budget = MAX_REPLY_CHANGES;
        for (replica, from) in requested {
            // The edge measures `max_staleness` from the start of its sync, so that setting doesn't apply here.
            let staleness =
                if self.barrier.is_source_down() { replica.stale_if_error } else { Duration::ZERO };
            let head = match replica.lock_filter() {
                filter if filter.is_fresh(arrival, staleness) => filter.get_position(),
                _ => continue,
            };
            let update = match (
                head,
                state.get_generation(&replica.name),
                edge_snapshots.get(replica.name.as_str()),
            ) {
                // The state has a newer generation than the replica, which will have it by the next sync.
                (Some(head), Some(generation), _) if head.generation != generation.head.generation => {
                    continue;
                }
                (Some(head), Some(generation), Some(edge_snapshot)) => {
                    self.build_update(
                        &replica.name,
                        (generation, *edge_snapshot),
                        from,
                        head,
                        &mut change_budget,
                    )
                    .await
                }
                _ => Ok(ReplicaUpdate::Discard),
            };
            match update {
                Ok(update) => {
                    updates.insert(replica.name.clone(), update);
                }
                Err(error) => warn_throttled!(resource = replica.name, "can't update the edge: {error:#}"),
            }
        }
        updates
    }

    /// The update that advances the edge's replica of `resource` from `from` towards `head`.
    async fn build_update(
        &self,
        resource: &str,
        (generation, edge_snapshot): (&Generation, EdgeSnapshot),
        from: Option<Position>,
        head: Position,
        change_budget: &mut usize,
    ) -> Result<ReplicaUpdate> {
        let Some(from) = from else { return Ok(ReplicaUpdate::Load(edge_snapshot.info)) };
        let mut journal = self.resources[resource].journal.lock().await;
        journal.extend_to(&self.client, resource, (generation, edge_snapshot), head).await?;
        if from == head {
            return Ok(ReplicaUpdate::Current);
        }
        Ok(journal
            .build_update((generation, edge_snapshot), from, head, change_budget)
            .unwrap_or(ReplicaUpdate::Load(edge_snapshot.info)))
    }
}
