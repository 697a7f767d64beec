//! The row cache's entries, and the tags that decide whether an entry is valid.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use nullgate_shared::folding::KeyFolding;
use nullgate_shared::journal::Id;
use nullgate_shared::key::Key;

use crate::base::id;

/// Larger rows are served but not cached, since a few of them would delay every other read.
pub const MAX_ROW_BYTES: usize = 1 << 20;
/// Longer than the slowest load.
pub const LEASE_TTL: Duration = Duration::from_secs(5);

/// What a lookup returns for each key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LookupKind {
    Row,
    /// Only whether there is a row. A row that is found is returned as empty bytes.
    Existence,
}

/// The content of one key's entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cached {
    Row(Bytes),
    /// The table has no row for the key.
    Sentinel,
    /// A load is in progress. Whoever read this token before their SELECT may fill the entry while it is there.
    Lease(Bytes),
    Miss,
}

/// The result of a load, to be stored if `lease` is still in the entry.
pub struct Fill<'a> {
    pub key: &'a Key,
    pub lease: Bytes,
    /// `None` stores a sentinel.
    pub row: Option<Bytes>,
}

/// An epoch from a state whose checkpoint is of the server `server_id`. Epochs are random, and pass from one
/// run of a server to another only with the same history, so no other server's rows are cached under it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct VerifiedEpoch {
    pub epoch: Id,
    pub server_id: Id,
}

/// Identifies an epoch and a row shape. An entry that was written under another tag is a miss.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tag {
    pub id: Id,
    /// The run of the store in which the epoch was read.
    pub store_id: Id,
    /// The MySQL server whose rows the epoch is for.
    pub server_id: Id,
    /// Whether the store keeps this shape's entries apart from those of the resource's first shape.
    pub is_separate: bool,
}

/// How one origin caches one resource for one kind of lookup.
pub struct CacheSpec {
    pub resource: String,
    pub kind: LookupKind,
    pub layout_id: Id,
    pub shape_id: Id,
    /// All spellings with one canonical form share an entry, so that one deletion invalidates them.
    pub folding: KeyFolding,
    /// Whether a spelling matches the same rows as every other with its canonical form.
    pub represents_all_spellings: Arc<dyn Fn(&Key) -> bool + Send + Sync>,
    pub row_ttl: Duration,
    pub absent_ttl: Duration,
}

impl CacheSpec {
    /// The tag to store in the entry of `key`. It is specific to the spelling if another may match other rows.
    pub fn get_entry_tag(&self, tag: Tag, key: &Key) -> Id {
        if (self.represents_all_spellings)(key) { tag.id } else { id::compute_fingerprint(&(tag.id, key)) }
    }

    /// The configured TTL for `fill`, with a jitter of a tenth so that entries don't expire together.
    pub fn choose_ttl(&self, fill: &Fill<'_>) -> Duration {
        let millis = if fill.row.is_some() { self.row_ttl } else { self.absent_ttl }.as_millis() as u64;
        Duration::from_millis(fastrand::u64(millis - millis / 10..=millis + millis / 10))
    }
}

/// Where a listing of a resource's entries continues. Only the store interprets it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct CacheCursor {
    pub partition: usize,
    pub offset: u64,
    /// Keys that the store has listed and not yet returned.
    pub buffered: Vec<Key>,
}

impl CacheCursor {
    /// Whether a listing starts here, or has just ended.
    pub fn is_at_start(&self) -> bool {
        *self == Self::default()
    }
}
