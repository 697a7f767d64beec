//! A common interface to the filters. None has false negatives: an added key is found until it is removed.

mod bloom;
mod compact;
mod cuckoo;
mod digest;
mod exact;
mod small_bloom;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use self::bloom::Bloom;
pub use self::bloom::BloomShape;
pub use self::compact::CompactBuilder;
use self::cuckoo::Cuckoo;
pub use self::digest::DigestKind;
use self::exact::Exact;
pub(crate) use self::small_bloom::SmallBloom;
use crate::change::Change;
use crate::key::Key;
use crate::reader::{FormatError, Reader};

/// Returns the capacity for a table of `key_count` keys: 25% more or, for a small table that one bulk insert
/// can multiply, enough headroom to grow while the next generation is built.
pub fn compute_capacity(key_count: u64) -> u64 {
    key_count + (key_count / 4).max((5_000 + 10 * key_count).min(250_000))
}

/// The numbers are part of the snapshot format.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FilterKind {
    #[default]
    Bloom = 1,
    Cuckoo = 2,
    Exact = 3,
}

impl FilterKind {
    pub const ALL: [Self; 3] = [Self::Bloom, Self::Cuckoo, Self::Exact];

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether a removal takes effect before the next generation.
    pub fn supports_deletion(self) -> bool {
        self != Self::Bloom
    }

    /// Whether the filter is sized in advance, and so can fill up.
    pub fn has_capacity_limit(self) -> bool {
        self != Self::Exact
    }

    /// Whether it is safe to remove a key that may never have been added. A cuckoo filter would
    /// drop another key's fingerprint.
    pub fn can_remove_absent_keys(self) -> bool {
        self != Self::Cuckoo
    }
}

#[derive(Debug)]
pub enum Filter {
    Bloom(Bloom),
    Cuckoo(Cuckoo),
    Exact(Exact),
    SmallBloom(SmallBloom),
}

impl Filter {
    /// Creates an empty filter for `capacity` keys. `error_rate` applies only to `FilterKind::Bloom`.
    pub fn new(kind: FilterKind, capacity: u64, error_rate: f64) -> Self {
        match kind {
            FilterKind::Bloom => Self::Bloom(Bloom::new(capacity, error_rate)),
            FilterKind::Cuckoo => Self::Cuckoo(Cuckoo::new(capacity)),
            FilterKind::Exact => Self::Exact(Exact::default()),
        }
    }

    /// Reads the joined replies of `BF.SCANDUMP` or `CF.SCANDUMP`, or a portable Roaring bitmap.
    pub fn from_dump(kind: FilterKind, dump: Vec<u8>) -> Result<Self, FormatError> {
        match kind {
            FilterKind::Bloom => Bloom::from_dump(dump).map(Self::Bloom),
            FilterKind::Cuckoo => Cuckoo::from_dump(dump).map(Self::Cuckoo),
            FilterKind::Exact => Exact::from_dump(&dump).map(Self::Exact),
        }
    }

    pub fn write_dump(&self, out: &mut Vec<u8>) {
        match self {
            Self::Exact(exact) => exact.write_dump(out),
            Self::SmallBloom(bloom) => out.extend_from_slice(&bloom.dump),
            Self::Bloom(_) | Self::Cuckoo(_) => {
                for part in self.split_dump() {
                    out.extend_from_slice(part);
                }
            }
        }
    }

    /// Returns the dump in the chunks that RedisBloom loads: the header, then each layer or table. Empty for
    /// a filter type that RedisBloom lacks.
    pub fn split_dump(&self) -> Vec<&[u8]> {
        match self {
            Self::Bloom(bloom) => bloom.split_dump(),
            Self::Cuckoo(cuckoo) => cuckoo.split_dump(),
            Self::Exact(_) | Self::SmallBloom(_) => Vec::new(),
        }
    }

    pub fn get_kind(&self) -> FilterKind {
        match self {
            Self::Bloom(_) | Self::SmallBloom(_) => FilterKind::Bloom,
            Self::Cuckoo(_) => FilterKind::Cuckoo,
            Self::Exact(_) => FilterKind::Exact,
        }
    }

    /// `None` for RedisBloom's Bloom filter, which hashes the full key and can't use a digest.
    pub fn get_digest_kind(&self) -> Option<DigestKind> {
        match self {
            Self::Bloom(_) => None,
            Self::Cuckoo(_) => Some(DigestKind::Cuckoo),
            Self::Exact(_) => Some(DigestKind::Integer),
            Self::SmallBloom(bloom) => Some(bloom.get_digest_kind()),
        }
    }

    pub fn contains(&self, key: &Key) -> bool {
        match self {
            Self::Bloom(bloom) => bloom.contains(key.as_bytes()),
            Self::Cuckoo(filter) => filter.contains(cuckoo::compute_hash(key.as_bytes())),
            Self::Exact(exact) => exact.contains(key),
            Self::SmallBloom(bloom) => bloom.contains(bloom.compute_digest(key)),
        }
    }

    pub fn insert(&mut self, key: &Key) {
        match self {
            Self::Bloom(bloom) => bloom.insert(key.as_bytes()),
            _ => self.apply_as_digest(Change::Add, key),
        }
    }

    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Add(key) => self.insert(key),
            Change::Remove(key) => self.apply_as_digest(Change::Remove, key),
        }
    }

    fn apply_as_digest(&mut self, change: fn(u64) -> Change<u64>, key: &Key) {
        if let Some(digest) = self.get_digest_kind().and_then(|kind| kind.compute_digest(key)) {
            self.apply_digests(&[change(digest)]);
        }
    }

    /// The digests must be of this filter's [kind](Self::get_digest_kind).
    ///
    /// V8 optimises the entire function that contains a hot loop, on one request's CPU time. So each filter
    /// has its own loop, which is never inlined.
    pub(crate) fn apply_digests(&mut self, changes: &[Change<u64>]) {
        match self {
            Self::Cuckoo(cuckoo) => cuckoo.apply(changes),
            Self::Exact(exact) => exact.apply(changes),
            Self::SmallBloom(bloom) => bloom.apply(changes),
            Self::Bloom(_) => unreachable!("a RedisBloom Bloom filter has no digest kind"),
        }
    }

    /// Minimizes the filter's size before a snapshot.
    pub fn shrink(&mut self) {
        if let Self::Exact(exact) = self {
            exact.optimize();
        }
    }

    /// Returns the key count, if tracked. A Bloom filter omits keys that were false positives when inserted.
    pub fn get_key_count(&self) -> Option<u64> {
        match self {
            Self::Bloom(bloom) => Reader(&bloom.dump).read_u64().ok(),
            Self::Cuckoo(cuckoo) => Some(cuckoo.item_count),
            Self::Exact(exact) => Some(exact.len()),
            Self::SmallBloom(_) => None,
        }
    }

    /// Returns the memory usage in bytes.
    pub fn get_footprint(&self) -> u64 {
        match self {
            Self::Exact(exact) => exact.get_footprint(),
            Self::Bloom(Bloom { dump, .. })
            | Self::Cuckoo(Cuckoo { dump, .. })
            | Self::SmallBloom(SmallBloom { dump }) => dump.len() as u64,
        }
    }

    /// Returns the filter's buffer for decoding the next snapshot into. Empty if it has no contiguous buffer.
    pub fn into_buffer(self) -> Vec<u8> {
        match self {
            Self::Bloom(Bloom { dump, .. })
            | Self::Cuckoo(Cuckoo { dump, .. })
            | Self::SmallBloom(SmallBloom { dump }) => dump,
            Self::Exact(_) => Vec::new(),
        }
    }
}
