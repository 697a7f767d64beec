//! All that an origin has for one MySQL server: its connections, its replicator and its read barrier.

use std::sync::Arc;

use crate::model::resource_spec::ResourceSpec;
use crate::mysql::Source;
use crate::replica::{BARRIER_TIMEOUT, BarrierRunner, Catalog, ReadBarrier};
use crate::replicator::Replicator;
use crate::store::{Store, StoreClient};

#[derive(Clone)]
pub struct FollowedSource {
    pub source: Arc<dyn Source>,
    /// It owns the binlog stream and the checkpoint, and does nothing until it is run.
    pub replicator: Arc<Replicator>,
    pub barrier: Arc<ReadBarrier>,
    /// For states, journals, snapshots and counters, which must not queue behind cached rows.
    pub client: Arc<StoreClient>,
}

impl FollowedSource {
    /// Connects to `store`, and starts no task: the caller runs the replicator and [`Self::run_barrier`].
    pub async fn connect(source: Arc<dyn Source>, store: &Arc<Store>, resources: Vec<ResourceSpec>) -> Self {
        Self {
            replicator: Replicator::new(source.clone(), store, resources).await,
            barrier: Arc::new(ReadBarrier::new()),
            client: Arc::new(StoreClient::connect(store, BARRIER_TIMEOUT).await),
            source,
        }
    }

    /// Runs the barrier's rounds for the replicas in `catalog`, until it is dropped.
    pub async fn run_barrier(self, catalog: Arc<dyn Catalog>) {
        let commits = self.replicator.subscribe_to_commits();
        BarrierRunner::new(self.barrier, catalog, self.source, self.client, commits).run().await;
    }
}
