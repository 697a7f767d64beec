//! The representation of a filter in the store.

use nullgate_shared::filter::FilterKind;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backing {
    /// RedisBloom's `BF.*` or `CF.*` type, beside the journal.
    RedisBloom,
    /// Only a snapshot and the journal.
    Journal,
}

impl Backing {
    pub fn choose(kind: FilterKind, has_native_filters: bool) -> Self {
        if has_native_filters && kind != FilterKind::Exact { Self::RedisBloom } else { Self::Journal }
    }

    /// Whether the store keeps a snapshot of the main filter. A Bloom filter only gains bits, so a dump taken
    /// during writes is a valid superset. A cuckoo filter relocates its entries, so such a dump is not.
    pub fn needs_snapshot(self, kind: FilterKind) -> bool {
        (self, kind) != (Self::RedisBloom, FilterKind::Bloom)
    }

    /// Whether the store itself applies each change to a filter of its own type.
    pub fn is_native(self) -> bool {
        self == Self::RedisBloom
    }
}
