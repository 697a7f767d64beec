//! A generation: one build of a resource's filter, with the journal that follows it.

use nullgate_shared::filter::{DigestKind, FilterKind};
use nullgate_shared::journal::Position;
use nullgate_shared::snapshot::SnapshotInfo;
use serde::{Deserialize, Serialize};

use super::backing::Backing;
use super::table_stats::TableVersion;

/// Its JSON is part of the Redis layout.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    pub kind: FilterKind,
    pub backing: Backing,
    pub capacity: u64,
    pub error_rate: f64,
    /// The position of the journal's last entry.
    pub head: Position,
    /// Describes the main filter, whether or not the store [has](Self::stores_main_snapshot) its snapshot.
    pub snapshot: SnapshotInfo,
    /// The number of parts of the main snapshot after the first.
    pub later_snapshot_parts: usize,
    pub compact: Option<Compact>,
    /// The last head of the previous generation, if its filters stay valid with this generation's journal.
    pub follows: Option<Position>,
    /// In seconds since the Unix epoch, as is `published_at`.
    pub built_at: u64,
    pub published_at: u64,
    pub scanned: u64,
    /// The table's version before the scan.
    pub table_version: Option<TableVersion>,
    /// Whether cache entries from before the scan stayed valid, so that only an audit pass verifies them.
    #[serde(default)]
    pub inherits_cache: bool,
    pub added: u64,
    pub removed: u64,
    /// Whether a transaction deleted too many keys for the journal.
    pub missed_deletes: bool,
    /// The journal's size since the snapshot.
    pub journal_bytes: u64,
    /// The journal's size between the previous snapshot and the current one.
    pub older_journal_bytes: u64,
}

/// A smaller filter of the same keys, which the edge gets instead of the main one.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Compact {
    pub digest: DigestKind,
    pub capacity: u64,
    pub snapshot: SnapshotInfo,
    pub parts: usize,
}

/// Selects one of a generation's two filters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Main,
    Compact,
}

#[derive(Debug, Clone, Copy)]
pub struct EdgeSnapshot {
    pub slot: Slot,
    pub digest: DigestKind,
    pub info: SnapshotInfo,
}

impl Generation {
    /// A generation with no keys and an empty journal, whose main filter `snapshot` describes.
    pub fn new(
        kind: FilterKind,
        backing: Backing,
        capacity: u64,
        error_rate: f64,
        snapshot: SnapshotInfo,
    ) -> Self {
        Self {
            kind,
            backing,
            capacity,
            error_rate,
            head: snapshot.position,
            snapshot,
            later_snapshot_parts: 0,
            compact: None,
            follows: None,
            built_at: 0,
            published_at: 0,
            scanned: 0,
            table_version: None,
            inherits_cache: false,
            added: 0,
            removed: 0,
            missed_deletes: false,
            journal_bytes: 0,
            older_journal_bytes: 0,
        }
    }

    pub fn stores_main_snapshot(&self) -> bool {
        self.backing.needs_snapshot(self.kind)
    }

    /// The snapshot that the edge loads. `None` for a Bloom filter without the compact form that the edge needs.
    pub fn get_edge_snapshot(&self) -> Option<EdgeSnapshot> {
        let (slot, digest, info) = match (self.compact, self.kind) {
            (Some(compact), _) => (Slot::Compact, compact.digest, compact.snapshot),
            (None, FilterKind::Cuckoo) => (Slot::Main, DigestKind::Cuckoo, self.snapshot),
            (None, FilterKind::Exact) => (Slot::Main, DigestKind::Integer, self.snapshot),
            (None, FilterKind::Bloom) => return None,
        };
        Some(EdgeSnapshot { slot, digest, info })
    }

    /// The number of keys that the table has, by the scan and the journal.
    pub fn count_keys(&self) -> u64 {
        (self.scanned + self.added).saturating_sub(self.removed)
    }

    /// The fraction of its capacity that the filter uses. 0 for a kind without a capacity.
    pub fn get_fill_ratio(&self) -> f64 {
        let used = if self.kind.supports_deletion() { self.count_keys() } else { self.scanned + self.added };
        if self.kind.has_capacity_limit() { used as f64 / self.capacity as f64 } else { 0.0 }
    }
}
