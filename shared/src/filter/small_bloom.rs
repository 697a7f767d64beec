//! The edge's Bloom filter, which operates on digests and is stored in its dump layout.

use std::f64::consts::LN_2;

use super::digest::{self, DigestKind};
use crate::change::Change;
use crate::key::Key;
use crate::reader::{FormatError, Reader, require};

/// Gives a full filter a 1% false-positive rate. A false positive costs only a forwarded request.
const BITS_PER_KEY: f64 = 9.6;
/// A larger table gets fewer bits per key. The rest of an isolate's 40 MB is reserved for small tables.
const MAX_BYTES: u64 = 36_000_000;
const MAX_HASHES: u8 = 7;
/// One byte for the hash count and one for the ASCII-only flag.
const HEADER_BYTES: usize = 2;

#[derive(Debug)]
pub struct SmallBloom {
    pub(super) dump: Vec<u8>,
}

impl SmallBloom {
    pub fn compute_size_bytes(capacity: u64) -> u64 {
        ((capacity as f64 * BITS_PER_KEY / 8.0) as u64).clamp(1, MAX_BYTES)
    }

    pub(super) fn new(capacity: u64) -> Self {
        let bytes = Self::compute_size_bytes(capacity);
        let optimal_hash_count = (LN_2 * 8.0 * bytes as f64 / capacity as f64).round() as u8;
        let mut dump = vec![0; HEADER_BYTES + bytes as usize];
        dump[0] = optimal_hash_count.clamp(1, MAX_HASHES);
        Self { dump }
    }

    pub(crate) fn from_dump(dump: Vec<u8>) -> Result<Self, FormatError> {
        let [hashes, is_ascii_only, _first_bits] = Reader(&dump).read_bytes()?;
        require((1..=MAX_HASHES).contains(&hashes), "hash count out of range")?;
        require(is_ascii_only <= 1, "unknown filter flags")?;
        require((dump.len() - HEADER_BYTES) as u64 <= MAX_BYTES, "filter exceeds the edge's size limit")?;
        Ok(Self { dump })
    }

    /// The filter must contain only ASCII keys.
    pub(super) fn set_ascii_only(&mut self) {
        self.dump[1] = 1;
    }

    pub(super) fn get_digest_kind(&self) -> DigestKind {
        if self.dump[1] == 1 { DigestKind::AsciiHash } else { DigestKind::Hash }
    }

    pub(super) fn compute_digest(&self, key: &Key) -> u64 {
        digest::compute_hash(key, self.get_digest_kind() == DigestKind::AsciiHash)
    }

    pub(super) fn contains(&self, digest: u64) -> bool {
        self.get_probes(digest).all(|(byte, mask)| self.dump[byte] & mask != 0)
    }

    pub(super) fn insert(&mut self, digest: u64) {
        for (byte, mask) in self.get_probes(digest) {
            self.dump[byte] |= mask;
        }
    }

    #[inline(never)]
    pub(super) fn apply(&mut self, changes: &[Change<u64>]) {
        for change in changes {
            if let Change::Add(digest) = change {
                self.insert(*digest);
            }
        }
    }

    /// Returns the bits for `digest`, each as a byte index and a mask.
    fn get_probes(&self, digest: u64) -> impl Iterator<Item = (usize, u8)> + use<> {
        let (bits, step) = (8 * (self.dump.len() - HEADER_BYTES) as u64, digest.rotate_left(32));
        (0..u64::from(self.dump[0])).map(move |i| {
            let bit = ((digest.wrapping_add(i.wrapping_mul(step)) >> 32) * bits) >> 32;
            (HEADER_BYTES + (bit / 8) as usize, 1 << (bit % 8))
        })
    }
}
