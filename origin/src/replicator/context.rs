//! The dependencies of the replicator's parts.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use nullgate_shared::journal::Id;
use tokio::sync::{Notify, Semaphore, watch};

use crate::base::id;
use crate::model::resource_spec::ResourceSpec;
use crate::mysql::{BinlogPosition, Source, Workload};
use crate::store::Connection;

/// Two, so that one huge table doesn't leave the small ones unprotected.
const CONCURRENT_BUILDS: usize = 2;

/// What stays the same from one session to the next.
pub(super) struct ReplicatorContext {
    /// Identifies this process as the holder of the lock.
    pub id: Id,
    /// The resources that this origin serves.
    pub resources: ArcSwap<Vec<ResourceSpec>>,
    pub source: Arc<dyn Source>,
    pub build_slots: Semaphore,
    /// Notified on each commit, so that read barriers in this process need not poll.
    pub commits: watch::Sender<()>,
}

impl ReplicatorContext {
    pub fn new(source: Arc<dyn Source>, resources: Vec<ResourceSpec>) -> Self {
        Self {
            id: id::generate_random(),
            resources: ArcSwap::from_pointee(resources),
            source,
            build_slots: Semaphore::new(CONCURRENT_BUILDS),
            commits: watch::Sender::new(()),
        }
    }

    pub async fn read_position(&self) -> Result<BinlogPosition> {
        self.source.read_position(Workload::Replication).await
    }
}

/// What one session shares with its resources, builds and audit.
#[derive(Clone)]
pub(super) struct SessionContext {
    pub replicator: Arc<ReplicatorContext>,
    pub connection: Arc<dyn Connection>,
    /// For whole filters, which commits must not queue behind.
    pub transfers: Arc<dyn Connection>,
    pub has_native_filters: bool,
    /// The run of the MySQL server whose binlog the session follows.
    pub server_id: Id,
    /// Makes the session commit without waiting for a transaction or its periodic work.
    pub has_work: Arc<Notify>,
}

impl SessionContext {
    pub fn get_source(&self) -> &dyn Source {
        &*self.replicator.source
    }
}
