//! Building a table's compact filter: an exact set if its keys are dense integers, and otherwise a small
//! Bloom filter.

use super::exact::Exact;
use super::small_bloom::SmallBloom;
use super::{Filter, compute_capacity, digest};
use crate::key::Key;

/// The key count is known only when the scan ends. Up to this many digests are buffered until then, so the
/// filter is sized exactly. Above it, the filter is sized from the estimate.
const MAX_BUFFERED_DIGESTS: usize = 4 << 20;
/// An exact set has no capacity limit, but each sparse key adds some hundred bytes. So it is chosen only for
/// dense keys: at most this many bytes per key, plus `SET_OVERHEAD_BYTES`.
const DENSE_BYTES_PER_KEY: u64 = 4;
const SET_OVERHEAD_BYTES: u64 = 256;

/// Returns a compact filter's capacity: the table's key count when its next rebuild is due.
fn compute_compact_capacity(key_count: u64) -> u64 {
    key_count.midpoint(compute_capacity(key_count))
}

enum Digests {
    Buffered(Vec<u64>),
    Filtered(SmallBloom),
}

pub struct CompactBuilder {
    expected_keys: u64,
    key_count: u64,
    digests: Digests,
    are_all_ascii: bool,
    /// Becomes `None` once the keys are too sparse for an exact set.
    exact: Option<Exact>,
}

impl CompactBuilder {
    pub fn new(expected_keys: u64, are_integers: bool) -> Self {
        let (digests, exact) = (Digests::Buffered(Vec::new()), are_integers.then(Exact::default));
        Self { expected_keys, key_count: 0, digests, are_all_ascii: true, exact }
    }

    /// Adds one page of canonical keys.
    pub fn extend<'a>(&mut self, keys: impl IntoIterator<Item = &'a Key>) {
        for key in keys {
            self.key_count += 1;
            self.are_all_ascii &= key.as_str().is_ascii();
            match &mut self.digests {
                Digests::Buffered(digests) => digests.push(digest::compute_hash(key, false)),
                Digests::Filtered(bloom) => bloom.insert(digest::compute_hash(key, false)),
            }
            if let Some(exact) = &mut self.exact {
                exact.insert(key);
            }
        }
        let max_key_count = compute_capacity(self.expected_keys.max(self.key_count));
        if self
            .exact
            .as_ref()
            .is_some_and(|exact| exact.get_footprint() > SmallBloom::compute_size_bytes(max_key_count))
        {
            self.exact = None;
        }
        if let Digests::Buffered(digests) = &self.digests
            && digests.len() > MAX_BUFFERED_DIGESTS
        {
            self.expected_keys = self.expected_keys.max(self.key_count);
            self.digests =
                Digests::Filtered(build_bloom(digests, compute_compact_capacity(self.expected_keys)));
        }
    }

    /// Returns the filter and its capacity in keys.
    pub fn finish(self) -> (Filter, u64) {
        let capacity = match self.digests {
            Digests::Buffered(_) => compute_compact_capacity(self.key_count),
            // A filter undersized by a low estimate must not be due for a rebuild immediately.
            Digests::Filtered(_) => {
                compute_compact_capacity(self.expected_keys).max(self.key_count + self.key_count / 16)
            }
        };
        if let Some(mut exact) = self.exact.filter(|_| self.key_count > 0) {
            exact.optimize();
            let dense_bytes = SET_OVERHEAD_BYTES + DENSE_BYTES_PER_KEY * self.key_count;
            if exact.get_footprint() <= dense_bytes.min(SmallBloom::compute_size_bytes(capacity)) {
                return (Filter::Exact(exact), u64::MAX);
            }
        }
        let mut bloom = match self.digests {
            Digests::Buffered(digests) => build_bloom(&digests, capacity),
            Digests::Filtered(bloom) => bloom,
        };
        if self.are_all_ascii && self.key_count > 0 {
            bloom.set_ascii_only();
        }
        (Filter::SmallBloom(bloom), capacity)
    }
}

fn build_bloom(digests: &[u64], capacity: u64) -> SmallBloom {
    let mut bloom = SmallBloom::new(capacity);
    for digest in digests {
        bloom.insert(*digest);
    }
    bloom
}
