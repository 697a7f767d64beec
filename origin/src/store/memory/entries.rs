//! The bounded map of cached rows, sentinels and leases.

use std::time::Duration;

use nullgate_shared::journal::Id;
use nullgate_shared::key::Key;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use quick_cache::{OptionsBuilder, Weighter};
use xxhash_rust::xxh3::xxh3_64;

use crate::model::cache::Cached;

/// An entry's size apart from its row and key: its slots in the map, and the allocator's rounding.
const ENTRY_OVERHEAD_BYTES: u64 = 256;
/// Only sizes the cache's record of recently evicted keys.
const TYPICAL_ENTRY_BYTES: u64 = 1_024;
/// An entry larger than its shard is never cached, so the shard count follows the capacity, not the CPU count.
const MIN_SHARD_BYTES: u64 = 8 << 20;
const MAX_SHARD_COUNT: u64 = 64;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct EntryKey {
    /// A hash of the resource's name. In a collision, the entry's tag still tells the resources apart.
    pub resource: u64,
    /// In canonical form.
    pub key: Key,
}

impl EntryKey {
    pub fn new(resource: &str, key: Key) -> Self {
        Self { resource: hash_resource(resource), key }
    }
}

pub(super) fn hash_resource(resource: &str) -> u64 {
    xxh3_64(resource.as_bytes())
}

#[derive(Clone)]
pub(super) struct Entry {
    pub tag: Id,
    pub shape_id: Id,
    /// An empty row records only that the row exists.
    pub content: Cached,
    /// On the monotonic clock. An expired entry stays until it is replaced or evicted.
    pub expires_at: Duration,
}

#[derive(Clone)]
pub(super) struct EntryWeighter;

impl Weighter<EntryKey, Entry> for EntryWeighter {
    fn weight(&self, key: &EntryKey, entry: &Entry) -> u64 {
        let row_bytes = if let Cached::Row(row) = &entry.content { row.len() } else { 0 };
        ENTRY_OVERHEAD_BYTES + (key.key.as_str().len() + row_bytes) as u64
    }
}

pub(super) struct Entries {
    pub map: Cache<EntryKey, Entry, EntryWeighter>,
    /// Makes each check of an entry and its replacement atomic. Reads don't take it.
    pub write_lock: Mutex<()>,
}

impl Entries {
    pub fn new(max_bytes: u64) -> Self {
        let options = OptionsBuilder::new()
            .shards((max_bytes / MIN_SHARD_BYTES).clamp(1, MAX_SHARD_COUNT) as usize)
            .estimated_items_capacity((max_bytes / TYPICAL_ENTRY_BYTES) as usize)
            .weight_capacity(max_bytes)
            .build()
            .expect("`weight_capacity` is set");
        let map = Cache::with_options(options, EntryWeighter, Default::default(), Default::default());
        Self { map, write_lock: Mutex::default() }
    }
}
