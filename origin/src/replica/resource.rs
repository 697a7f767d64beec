//! This origin's replica of one resource's filter, and how it follows the replicator's state.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use arc_swap::ArcSwap;
use nullgate_shared::folding::KeyFolding;
use nullgate_shared::journal::{Id, Position};
use nullgate_shared::protocol::ResourcePolicy;
use nullgate_shared::replica::{BarrierRound, FilterReplica, JournalGap};
use parking_lot::{RwLock, RwLockReadGuard};

use crate::model::cache::VerifiedEpoch;
use crate::model::job::Job;
use crate::model::state::State;
use crate::mysql::schema::table::Table;
use crate::store::filters::FilterReader;
use crate::store::{Connection, Journal, StoreClient};
use crate::telemetry::logging::warn_throttled;

/// For a dedicated connection: RedisBloom dumps a filter in chunks of up to 16 MiB, which would delay barriers.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
/// Some thousands of keys. Fewer are not worth another round trip to the store.
const MIN_PREFETCH_ENTRIES: u64 = 20;
const RELOAD_DELAY: Duration = Duration::from_millis(500);

/// The resources that can be served now. A schema change replaces a resource's replica.
pub trait Catalog: Send + Sync {
    fn list_replicas(&self) -> Vec<Arc<ResourceReplica>>;

    /// By the configuration, whether or not the resource can be served now.
    fn is_served_at_edge(&self, resource: &str) -> bool;
}

impl<C: Catalog> Catalog for ArcSwap<C> {
    fn list_replicas(&self) -> Vec<Arc<ResourceReplica>> {
        self.load().list_replicas()
    }

    fn is_served_at_edge(&self, resource: &str) -> bool {
        self.load().is_served_at_edge(resource)
    }
}

pub struct ResourceReplica {
    pub name: String,
    pub policy: ResourcePolicy,
    /// How long the filter and the cache answer while MySQL is down.
    pub stale_if_error: Duration,
    /// The filter follows the leader's only while that has the same key id.
    pub key_id: Id,
    pub layout_id: Id,
    folding: KeyFolding,
    is_schema_stale: AtomicBool,
    shared: Arc<SharedState>,
}

/// What survives a schema change that leaves the keys as they are.
#[derive(Default)]
struct SharedState {
    filter: RwLock<FilterReplica>,
    is_loading: AtomicBool,
    /// The epoch in the last state that had reached this origin's own MySQL server.
    epoch: RwLock<Option<VerifiedEpoch>>,
}

impl ResourceReplica {
    /// It shares the filter of `previous`, if that has the same keys.
    pub fn new(
        name: &str,
        policy: ResourcePolicy,
        stale_if_error: Duration,
        table: &Table,
        previous: Option<&Self>,
    ) -> Self {
        let previous = previous.filter(|previous| previous.key_id == table.key_id);
        Self {
            name: name.to_owned(),
            policy,
            stale_if_error,
            key_id: table.key_id,
            layout_id: table.layout_id,
            folding: table.key.folding.clone(),
            is_schema_stale: AtomicBool::new(false),
            shared: previous.map_or_default(|previous| previous.shared.clone()),
        }
    }

    /// The only epoch whose cache entries this origin may read or fill.
    pub fn get_epoch(&self) -> Option<VerifiedEpoch> {
        *self.shared.epoch.read()
    }

    pub(super) fn set_epoch(&self, epoch: Option<VerifiedEpoch>) {
        *self.shared.epoch.write() = epoch;
    }

    /// Takes the filter's read lock.
    pub fn lock_filter(&self) -> RwLockReadGuard<'_, FilterReplica> {
        self.shared.filter.read()
    }

    /// Makes a background task read the table's schema again.
    pub fn mark_schema_stale(&self) {
        self.is_schema_stale.store(true, Ordering::Relaxed);
    }

    /// Whether the schema was marked stale since the last call.
    pub fn take_schema_stale(&self) -> bool {
        self.is_schema_stale.swap(false, Ordering::Relaxed)
    }

    /// Whether a snapshot is being loaded, after which a round will make the filter fresh.
    pub(super) fn is_loading(&self) -> bool {
        self.shared.is_loading.load(Ordering::Acquire)
    }

    pub(super) fn discard_filter(&self) {
        self.replace_filter(FilterReplica::default());
    }

    /// Advances the filter to `head`, and marks it fresh for `round`. If the journal doesn't lead there, this
    /// starts to load a snapshot in the background instead.
    pub(super) async fn advance_to(
        self: &Arc<Self>,
        client: &StoreClient,
        head: Option<Position>,
        round: BarrierRound,
    ) -> Result<()> {
        if self.is_loading() {
            return Ok(());
        }
        match head {
            None => self.discard_filter(),
            Some(head) => match self.apply_journal(client, head).await {
                Err(error) if error.is::<JournalGap>() => {
                    let connection = client.get_connection()?;
                    self.shared.is_loading.store(true, Ordering::Release);
                    tokio::spawn(self.clone().load_filter(connection));
                    return Ok(());
                }
                other => other?,
            },
        }
        self.shared.filter.write().mark_fresh(round, head);
        Ok(())
    }

    /// Applies the journal up to its head in `state` if that is far ahead, and returns whether it did. The filter
    /// is not marked fresh, and a failure is left for [`Self::advance_to`] to handle.
    pub(super) async fn prefetch_journal(&self, client: &StoreClient, state: &State) -> bool {
        let (head, position) = (
            state.get_generation(&self.name).map(|generation| generation.head),
            self.lock_filter().get_position(),
        );
        let Some((head, position)) = head.zip(position) else { return false };
        let is_far_behind = head.sequence >= position.sequence + MIN_PREFETCH_ENTRIES;
        is_far_behind && !self.is_loading() && self.apply_journal(client, head).await.is_ok()
    }

    async fn apply_journal(&self, client: &StoreClient, head: Position) -> Result<()> {
        let position = self.lock_filter().get_position().ok_or(JournalGap)?;
        // A current filter stays so while the store is unreachable.
        if position == head {
            return Ok(());
        }
        let connection = client.get_connection()?;
        let reader = FilterReader::new(&*connection, &self.name);
        reader
            .replay_journal(Journal::Current, position, head, |entry| self.shared.filter.write().apply(entry))
            .await
    }

    async fn load_filter(self: Arc<Self>, connection: Arc<dyn Connection>) {
        let read = async {
            let transfers = connection.open_dedicated_connection(TRANSFER_TIMEOUT).await?;
            FilterReader::new(&*transfers, &self.name).read_current_filter(self.key_id, &self.folding).await
        };
        match read.await {
            Ok(snapshot) => self.replace_filter(snapshot.into()),
            Err(error) => {
                warn_throttled!(resource = self.name, "can't load the snapshot: {error:#}");
                self.discard_filter();
                if error.is::<JournalGap>() {
                    // The journal doesn't reach back to this snapshot, so only a new one helps.
                    connection.request_job(Job::Publish, &self.name).await.ok();
                }
                tokio::time::sleep(RELOAD_DELAY).await;
            }
        }
        self.shared.is_loading.store(false, Ordering::Release);
    }

    fn replace_filter(&self, filter: FilterReplica) {
        // The old filter is freed after the lock is released.
        let _old = std::mem::replace(&mut *self.shared.filter.write(), filter);
    }
}
