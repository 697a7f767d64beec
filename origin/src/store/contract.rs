//! The traits that a store implements, with their contracts. `tests.rs` checks them on each store.
//!
//! A store may lose any data at any time, or return to an earlier state. The contracts make that detectable,
//! so that it costs a rebuild or a cold cache and never a wrong answer.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use nullgate_shared::filter::Filter;
use nullgate_shared::journal::Id;
use nullgate_shared::key::Key;
use nullgate_shared::limit::{Limits, SubjectCounts};

use super::commit::{Commit, Conflict, UploadedParts};
use crate::model::cache::{CacheCursor, CacheSpec, Cached, Fill, Tag, VerifiedEpoch};
use crate::model::check::CheckList;
use crate::model::claim::Claim;
use crate::model::generation::{Generation, Slot};
use crate::model::job::Job;
use crate::model::resource_spec::ResourceSpec;
use crate::model::state::{ResourceState, State};

/// How long the lock of a leader that has crashed blocks the other origins.
pub const LOCK_TTL: Duration = Duration::from_secs(3);
/// How often an origin announces its resources.
pub const ANNOUNCEMENT_INTERVAL: Duration = Duration::from_secs(5);
/// Covers a restart.
pub(super) const ANNOUNCEMENT_TTL: Duration = Duration::from_secs(20);
/// Far longer than an origin that feeds an edge takes to read the last entries.
pub(super) const PREVIOUS_JOURNAL_TTL: Duration = Duration::from_secs(10);

/// A failure to connect that an outage explains, unlike a wrong credential or an unsuitable server.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub(super) String);

#[async_trait]
pub(super) trait Connector: Send + Sync {
    /// Opens a connection on which each operation fails after `timeout`. The error may be [`Unreachable`].
    async fn connect(self: Arc<Self>, timeout: Duration) -> Result<Arc<dyn Connection>>;
}

/// A connection to one run of a store. It never moves to another run: it closes instead.
#[async_trait]
pub trait Connection: FilterStore + RowCache + Election + Mailbox + Counters + Send + Sync {
    /// Identifies the run. It changes with a restart or a failover, which can restore invalidated entries.
    fn get_store_id(&self) -> Id;

    /// Opens another connection to the same run, for operations that must not delay those on this one.
    async fn open_dedicated_connection(&self, timeout: Duration) -> Result<Arc<dyn Connection>>;

    fn is_closed(&self) -> bool;

    async fn wait_until_closed(&self);

    /// Polls the store, and closes the connection once it no longer reaches the primary. Returns once closed.
    async fn monitor_health(&self);

    /// Appends the results of checking the store's settings to `checks`.
    async fn run_checks(&self, checks: &mut CheckList);
}

pub struct CommitRequest<'a> {
    pub leader: Id,
    /// The revision that `leader` last wrote or read. `None` if there was no state.
    pub expected_revision: Option<Id>,
    pub commit: Commit,
    pub state: &'a State,
    /// A number that grows with the state's checkpoint. [`RowCache::read_entries`] compares it.
    pub progress: u64,
}

/// What an upload consists of. The snapshots are encoded.
pub struct UploadContent<'a> {
    pub main: Option<Vec<u8>>,
    pub compact: Option<Vec<u8>>,
    /// To be stored in the store's own type. Only if it [has such types](FilterStore::has_native_filters).
    pub native: Option<&'a Filter>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Journal {
    Current,
    /// That of the previous generation, for a few seconds after [`Commit::retire_journal`].
    Previous,
}

/// The replicator's state, and each resource's filter, journal and snapshots.
#[async_trait]
pub trait FilterStore {
    /// The state of the last commit, or `None` if there is none.
    async fn read_state(&self) -> Result<Option<Arc<State>>>;

    /// As [`Self::read_state`], but deletes a state that doesn't parse. For the leader only.
    async fn recover_state(&self) -> Result<Option<Arc<State>>> {
        self.read_state().await
    }

    /// Applies the operations in order and replaces the state, atomically.
    ///
    /// After a [`Conflict`] nothing has changed. After an outer error the commit has either succeeded, or changed
    /// nothing, or deleted the state.
    async fn commit(&self, request: CommitRequest<'_>) -> Result<Result<(), Conflict>>;

    /// Whether the store has Bloom and cuckoo filter types of its own.
    async fn has_native_filters(&self) -> Result<bool>;

    /// Stores `content` where no reader sees it until a commit installs it. Dropping the result deletes it.
    /// It may evict cached rows, but fails without evicting any if that would not free enough memory.
    async fn upload(self: Arc<Self>, content: UploadContent<'_>) -> Result<UploadedParts>;

    /// Whether the store still has every part of `generation`.
    async fn has_generation(&self, resource: &str, generation: &Generation) -> Result<bool>;

    /// The encoded snapshot, or no bytes if there is none. A concurrent commit may mix two, which then fails
    /// the checksum.
    async fn read_snapshot(&self, resource: &str, slot: Slot) -> Result<Vec<u8>>;

    /// The dump of the native Bloom filter. It has at least the keys that the filter had before the call.
    async fn dump_native_filter(&self, resource: &str) -> Result<Vec<u8>>;

    /// Up to `limit` encoded entries whose sequence numbers are in `sequences`, in order.
    async fn read_journal(
        &self,
        resource: &str,
        journal: Journal,
        sequences: RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<Bytes>>;
}

/// Cached rows and sentinels. Leases prevent this race:
///
/// 1. A reader selects a row.
/// 2. A writer updates it, and the replicator invalidates its entry.
/// 3. The reader stores the old row.
///
/// The reader takes a lease before step 1, step 2 deletes the lease, and so step 3 does nothing.
#[async_trait]
pub trait RowCache {
    /// The current tag, and the entry of each key. The epoch is read with the entries, since an earlier one
    /// could serve a row after another origin has confirmed a write to it.
    ///
    /// Returns `None` unless the last commit was made in this run of the store, has at least `min_progress`,
    /// and has the epoch `verified` for the layout and shape of `spec`.
    async fn read_entries(
        &self,
        spec: &CacheSpec,
        keys: &[&Key],
        verified: VerifiedEpoch,
        min_progress: u64,
    ) -> Result<Option<(Tag, Vec<Cached>)>>;

    /// The remaining TTL of the entry of `key`, or zero if there is none.
    async fn read_entry_ttl(&self, spec: &CacheSpec, tag: Tag, key: &Key) -> Result<Duration>;

    /// Writes a lease into each entry that is a miss under `tag`, and returns all the entries.
    async fn lease_entries(&self, spec: &CacheSpec, tag: Tag, keys: &[Key]) -> Result<Vec<Cached>>;

    /// Stores each of `fills` whose entry still has its lease.
    async fn fill_entries(&self, spec: &CacheSpec, tag: Tag, fills: &[Fill<'_>]) -> Result<()>;

    /// Deletes the entries and leases of the canonical `keys`, for every epoch and shape.
    async fn invalidate_entries(&self, resource: &str, state: &ResourceState, keys: &[Key]) -> Result<()>;

    /// As [`Self::invalidate_entries`], but may keep entries of the shapes in `state`. For changes to columns
    /// that those shapes lack: a shape that is announced again later may show them.
    async fn invalidate_unlisted_shapes(
        &self,
        resource: &str,
        state: &ResourceState,
        keys: &[Key],
    ) -> Result<()>;

    /// Examines about `count` entries from `cursor` on, and returns the canonical keys of those of `resource`.
    /// From the start until the cursor returns there, it lists every entry that existed throughout.
    async fn list_entry_keys(
        &self,
        resource: &str,
        cursor: &mut CacheCursor,
        count: usize,
    ) -> Result<Vec<Key>>;
}

/// Decides which deployment uses the namespace, and which of its origins is the leader.
#[async_trait]
pub trait Election {
    /// Acquires or renews the lock for [`LOCK_TTL`], unless another has it. Returns whether `leader` has it.
    async fn acquire_lock(&self, leader: Id) -> Result<bool>;

    /// Releases the lock if `leader` has it.
    async fn release_lock(&self, leader: Id) -> Result<()>;

    /// The claims, and the store's time since the Unix epoch.
    async fn read_claims(&self) -> Result<(Vec<Claim>, Duration)>;

    /// Replaces the claim with the same source.
    async fn write_claim(&self, claim: &Claim) -> Result<()>;

    async fn delete_claim(&self, claim: &Claim) -> Result<()>;
}

/// Requests from any process to the leader. All of them work on a store that is out of memory.
#[async_trait]
pub trait Mailbox {
    /// Adds the job unless it is pending. It stays until [`Commit::finish_job`].
    async fn request_job(&self, job: Job, resource: &str) -> Result<()>;

    /// The pending jobs, each with its resource.
    async fn list_jobs(&self) -> Result<BTreeSet<(Job, String)>>;

    /// Keeps `specs` in [`Self::list_resources`] for several times [`ANNOUNCEMENT_INTERVAL`].
    async fn announce_resources(&self, specs: &[ResourceSpec]) -> Result<()>;

    /// The announced resources, in an order that announcing them again doesn't change. It is cheap to poll, and may
    /// lag by [`ANNOUNCEMENT_INTERVAL`] while their number stays the same.
    async fn list_resources(&self) -> Result<Vec<ResourceSpec>>;

    /// Asks the leader to commit once its checkpoint reaches `progress`. Transactions that change no resource
    /// otherwise reach the checkpoint only with its next periodic commit.
    async fn request_checkpoint(&self, progress: u64) -> Result<()>;

    /// Waits for a request, and returns the highest pending progress. This blocks the connection.
    async fn receive_checkpoint_request(&self) -> Result<u64>;
}

/// Counts that origins share. They are approximate, and expire. A store of one origin returns none.
#[async_trait]
pub trait Counters {
    /// Adds the rate-limit counts in `reports`, and returns those subjects' totals over all origins.
    async fn exchange_rate_counts(
        &self,
        limits: &Limits,
        reports: &[SubjectCounts],
    ) -> Result<Vec<SubjectCounts>>;

    /// Appends `samples` for `retention`, and replaces the report of `origin`.
    async fn publish_traffic(
        &self,
        origin: Id,
        samples: Vec<Vec<u8>>,
        retention: Duration,
        report: Vec<u8>,
    ) -> Result<()>;

    /// The latest report of each running origin except `origin`.
    async fn read_traffic_reports(&self, origin: Id) -> Result<Vec<Vec<u8>>>;

    /// The next page of samples after `cursor`, which it advances. Empty at the end.
    async fn read_traffic_samples(&self, cursor: &mut Option<String>) -> Result<Vec<Vec<u8>>>;
}
