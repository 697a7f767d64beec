//! An exact set of integer keys.

use roaring::RoaringTreemap;

use crate::change::Change;
use crate::key::Key;
use crate::reader::{FormatError, require};

/// The allocator and tree overhead per bitmap and per container. It exceeds the size of sparse keys.
const OVERHEAD_BYTES: u64 = 96;

#[derive(Debug, Default)]
pub struct Exact(RoaringTreemap);

/// A column is either signed or unsigned, so two's complement maps its values to distinct members.
/// `None` if `key` is not an integer.
pub(super) fn to_member(key: &Key) -> Option<u64> {
    key.as_integer().map(|value| value as u64)
}

impl Exact {
    pub(super) fn from_dump(mut dump: &[u8]) -> Result<Self, FormatError> {
        let set = RoaringTreemap::deserialize_from(&mut dump)
            .map_err(|_| FormatError::Malformed("not a Roaring bitmap"))?;
        require(dump.is_empty(), "trailing bytes after the Roaring bitmap")?;
        Ok(Self(set))
    }

    pub(super) fn write_dump(&self, out: &mut Vec<u8>) {
        self.0.serialize_into(out).expect("writing to a Vec can't fail");
    }

    /// Returns `true` for a non-integer key, which the set can't store and so can't rule out.
    pub(super) fn contains(&self, key: &Key) -> bool {
        to_member(key).is_none_or(|member| self.0.contains(member))
    }

    pub(super) fn insert(&mut self, key: &Key) {
        if let Some(member) = to_member(key) {
            self.0.insert(member);
        }
    }

    #[inline(never)]
    pub(super) fn apply(&mut self, changes: &[Change<u64>]) {
        for change in changes {
            match *change {
                Change::Add(member) => self.0.insert(member),
                Change::Remove(member) => self.0.remove(member),
            };
        }
    }

    pub(super) fn len(&self) -> u64 {
        self.0.len()
    }

    pub(super) fn optimize(&mut self) {
        self.0.optimize();
    }

    pub(super) fn get_footprint(&self) -> u64 {
        let allocation_count: u64 =
            self.0.bitmaps().map(|(_, bitmap)| 1 + u64::from(bitmap.statistics().n_containers)).sum();
        self.0.serialized_size() as u64 + allocation_count * OVERHEAD_BYTES
    }
}
