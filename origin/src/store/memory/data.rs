//! What the in-memory store contains.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use nullgate_shared::journal::Id;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::entries::Entries;
use crate::base::id;
use crate::model::claim::Claim;
use crate::model::job::Job;
use crate::model::resource_spec::ResourceSpec;
use crate::model::state::State;

/// A clone is another connection to the same data.
#[derive(Clone)]
pub struct MemoryStore(pub(super) Arc<Data>);

pub(super) struct Data {
    pub id: Id,
    /// The last commit's state and progress. Each read of the cache loads it, so it needs no lock.
    pub committed: ArcSwapOption<(Arc<State>, u64)>,
    pub records: Mutex<Records>,
    pub checkpoint_requested: Notify,
    pub entries: Entries,
}

/// All that a commit reads or changes is under this one lock.
#[derive(Default)]
pub(super) struct Records {
    /// The holder, and when the lock expires.
    pub lock: Option<(Id, Instant)>,
    pub claims: Vec<Claim>,
    pub jobs: BTreeSet<(Job, String)>,
    /// Each with the time at which it expires.
    pub announcements: Vec<(ResourceSpec, Instant)>,
    pub requested_progress: Option<u64>,
    pub generations: HashMap<String, StoredGeneration>,
    /// By resource, each with the time at which it expires.
    pub previous_journals: HashMap<String, (StoredJournal, Instant)>,
}

/// Encoded entries by sequence number.
pub(super) type StoredJournal = BTreeMap<u64, Bytes>;

#[derive(Default)]
pub(super) struct StoredGeneration {
    pub main: Bytes,
    pub compact: Bytes,
    pub journal: StoredJournal,
}

impl MemoryStore {
    pub fn new(max_cache_bytes: u64) -> Self {
        Self(Arc::new(Data {
            id: id::generate_random(),
            committed: ArcSwapOption::empty(),
            records: Mutex::default(),
            checkpoint_requested: Notify::new(),
            entries: Entries::new(max_cache_bytes),
        }))
    }
}

impl Records {
    /// `None` if the lock is free or has expired.
    pub fn get_lock_holder(&self) -> Option<Id> {
        self.lock.filter(|(_, expires_at)| Instant::now() < *expires_at).map(|(holder, _)| holder)
    }
}
