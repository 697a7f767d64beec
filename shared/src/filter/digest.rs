//! Digests: the eight bytes that an edge filter needs of a key of any length.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{cuckoo, exact};
use crate::change::Change;
use crate::key::Key;

/// How a filter makes a digest of a canonical key. The names are part of the Redis layout.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DigestKind {
    Integer,
    Cuckoo,
    Hash,
    /// Like `Hash`, but all non-ASCII keys share one digest, which makes most folding rules unnecessary.
    AsciiHash,
}

impl DigestKind {
    /// `None` for a key that the filter never rules out.
    pub fn compute_digest(self, key: &Key) -> Option<u64> {
        match self {
            Self::Integer => exact::to_member(key),
            Self::Cuckoo => Some(cuckoo::compute_hash(key.as_bytes())),
            Self::Hash | Self::AsciiHash => Some(compute_hash(key, self == Self::AsciiHash)),
        }
    }

    /// `None` if the key has no digest, so that the change doesn't affect the filter.
    pub fn digest_change(self, change: &Change) -> Option<Change<u64>> {
        self.compute_digest(change.key()).map(if change.is_add() { Change::Add } else { Change::Remove })
    }
}

pub(super) fn compute_hash(key: &Key, is_ascii_only: bool) -> u64 {
    xxh3_64(if is_ascii_only && !key.as_str().is_ascii() { &[0xff] } else { key.as_bytes() })
}
