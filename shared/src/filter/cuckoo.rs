//! A cuckoo filter with RedisBloom's hashing, stored in RedisBloom's dump layout.

use std::ops::Range;

use murmur2::murmur64a;

use crate::change::Change;
use crate::reader::{FormatError, Reader, require};

const HEADER_BYTES: usize = 38;
const BUCKET_SIZE: u16 = 2;
/// Enough evictions to fill two-slot buckets to [`MAX_LOAD`]. RedisBloom's default of 20 fails at a load of
/// about 50%.
const MAX_EVICTIONS: u16 = 500;
const MAX_LOAD: f64 = 0.8;
const MAX_TABLES: u64 = 1024;
const EMPTY: u8 = 0;

#[derive(Debug, Clone, Copy)]
struct Table {
    start: usize,
    /// A power of two, which makes [`get_alternate_bucket`] its own inverse.
    bucket_count: u64,
}

#[derive(Debug)]
pub struct Cuckoo {
    pub(super) dump: Vec<u8>,
    /// Never empty, and none is smaller than the one before.
    tables: Vec<Table>,
    bucket_size: usize,
    pub(super) item_count: u64,
    /// The header's expansion factor. A table added here has the size of the last one, so only a filter with
    /// an expansion of 1, as [`Cuckoo::new`] creates, dumps correctly after growing.
    expansion: u16,
}

/// The hash determines the item's first bucket and its fingerprint.
pub(super) fn compute_hash(item: &[u8]) -> u64 {
    murmur64a(item, 0)
}

fn compute_fingerprint(hash: u64) -> u8 {
    (hash % 255 + 1) as u8
}

fn get_alternate_bucket(fingerprint: u8, bucket: u64) -> u64 {
    bucket ^ (u64::from(fingerprint) * 0x5bd1_e995)
}

impl Cuckoo {
    pub(super) fn new(capacity: u64) -> Self {
        let bucket_count =
            ((capacity as f64 / MAX_LOAD) as u64).div_ceil(BUCKET_SIZE.into()).next_power_of_two();
        let dump = vec![0; HEADER_BYTES];
        let mut filter =
            Self { dump, tables: Vec::new(), bucket_size: BUCKET_SIZE.into(), item_count: 0, expansion: 1 };
        filter.add_table(bucket_count);
        filter
    }

    pub(super) fn from_dump(dump: Vec<u8>) -> Result<Self, FormatError> {
        let mut reader = Reader(&dump);
        let (item_count, mut bucket_count, _deletes, table_count) =
            (reader.read_u64()?, reader.read_u64()?, reader.read_u64()?, reader.read_u64()?);
        let (bucket_size, _max_evictions, expansion) =
            (reader.read_u16()?, reader.read_u16()?, reader.read_u16()?);
        require((1..=MAX_TABLES).contains(&table_count), "table count out of range")?;
        require((1..=255).contains(&bucket_size), "bucket size out of range")?;

        let (mut tables, mut end) = (Vec::new(), HEADER_BYTES as u64);
        for _ in 0..table_count {
            require(bucket_count.is_power_of_two(), "a table's bucket count is not a power of two")?;
            tables.push(Table { start: end as usize, bucket_count });
            end = end.saturating_add(bucket_count.saturating_mul(bucket_size.into()));
            bucket_count = bucket_count.saturating_mul(expansion.into());
        }
        require(end == dump.len() as u64, "table sizes don't match the dump length")?;
        Ok(Self { dump, tables, bucket_size: bucket_size.into(), item_count, expansion })
    }

    pub(super) fn split_dump(&self) -> Vec<&[u8]> {
        let slots =
            |table: &Table| &self.dump[table.start..][..table.bucket_count as usize * self.bucket_size];
        [&self.dump[..HEADER_BYTES]].into_iter().chain(self.tables.iter().map(slots)).collect()
    }

    pub(super) fn contains(&self, hash: u64) -> bool {
        let fingerprint = compute_fingerprint(hash);
        self.find_slot(fingerprint, hash, fingerprint).is_some()
    }

    #[inline(never)]
    pub(super) fn apply(&mut self, changes: &[Change<u64>]) {
        for change in changes {
            match *change {
                Change::Add(hash) => self.insert(hash),
                Change::Remove(hash) => self.remove(hash),
            }
        }
    }

    fn remove(&mut self, hash: u64) {
        let fingerprint = compute_fingerprint(hash);
        if let Some(slot) = self.find_slot(fingerprint, hash, fingerprint) {
            self.dump[slot] = EMPTY;
            self.item_count = self.item_count.saturating_sub(1);
            self.write_header();
        }
    }

    fn insert(&mut self, hash: u64) {
        let (mut fingerprint, mut bucket) = (compute_fingerprint(hash), hash);
        let last = self.tables[self.tables.len() - 1];
        for eviction in 0.. {
            if eviction == MAX_EVICTIONS {
                // The size of the last table, for which the evicted fingerprint's buckets are known.
                self.add_table(last.bucket_count);
            }
            if let Some(slot) = self.find_slot(fingerprint, bucket, EMPTY) {
                self.dump[slot] = fingerprint;
                break;
            }
            // Any victim is correct; varying it avoids short eviction cycles.
            let victim = murmur64a(&eviction.to_le_bytes(), bucket) % self.bucket_size as u64;
            let slot = self.get_slots(last, bucket).start + victim as usize;
            fingerprint = std::mem::replace(&mut self.dump[slot], fingerprint);
            bucket = get_alternate_bucket(fingerprint, bucket);
        }
        self.item_count = self.item_count.saturating_add(1);
        self.write_header();
    }

    /// Finds a slot containing `expected` in either bucket of `fingerprint`. The largest table is searched
    /// first: two items that collide there collide in every smaller one, so removing one never loses the
    /// other.
    fn find_slot(&self, fingerprint: u8, bucket: u64, expected: u8) -> Option<usize> {
        self.tables.iter().rev().find_map(|&table| {
            let mut slots = self
                .get_slots(table, bucket)
                .chain(self.get_slots(table, get_alternate_bucket(fingerprint, bucket)));
            slots.find(|&slot| self.dump[slot] == expected)
        })
    }

    fn get_slots(&self, table: Table, bucket: u64) -> Range<usize> {
        let start = table.start + (bucket & (table.bucket_count - 1)) as usize * self.bucket_size;
        start..start + self.bucket_size
    }

    fn add_table(&mut self, bucket_count: u64) {
        let (start, bytes) = (self.dump.len(), bucket_count as usize * self.bucket_size);
        self.dump.reserve_exact(bytes);
        self.dump.resize(start + bytes, EMPTY);
        self.tables.push(Table { start, bucket_count });
        self.write_header();
    }

    fn write_header(&mut self) {
        let u64_fields =
            [self.item_count, self.tables[0].bucket_count, 0, self.tables.len() as u64].map(u64::to_le_bytes);
        let u16_fields = [self.bucket_size as u16, MAX_EVICTIONS, self.expansion].map(u16::to_le_bytes);
        let (front, back) = self.dump[..HEADER_BYTES].split_at_mut(u64_fields.as_flattened().len());
        front.copy_from_slice(u64_fields.as_flattened());
        back.copy_from_slice(u16_fields.as_flattened());
    }
}
