//! The windows of all subjects, in bounded memory.

use std::hash::BuildHasher;

use arrayvec::ArrayVec;
use foldhash::quality::FixedState;

use super::client::Subject;
use super::window::Window;

/// 65,536 windows: under 12 MB when full.
const BUCKETS: usize = 8192;
const WAYS: usize = 8;

type Bucket = ArrayVec<(Subject, Window), WAYS>;

/// A full bucket evicts its subject with the lowest count. So a flood of addresses can't reset a heavy
/// client's count, and unlike a sketch, the table never charges one client for another's requests.
#[derive(Debug)]
pub(super) struct Table {
    hasher: FixedState,
    /// Maps each hash to its index in `buckets`, once allocated.
    bucket_indexes: Vec<Option<u16>>,
    /// One allocation, initialized on demand. Small allocations would fragment the blocks that old snapshots
    /// free in a WASM heap, which never shrinks.
    buckets: Vec<Bucket>,
}

impl Table {
    pub fn new(seed: u64) -> Self {
        Self {
            hasher: FixedState::with_seed(seed),
            bucket_indexes: vec![None; BUCKETS],
            buckets: Vec::with_capacity(BUCKETS),
        }
    }

    pub fn get(&self, subject: Subject) -> Option<&Window> {
        let bucket = &self.buckets[usize::from(self.bucket_indexes[self.hash(subject)]?)];
        Some(&bucket[find_way(bucket, subject)?].1)
    }

    pub fn get_mut(&mut self, subject: Subject) -> Option<&mut Window> {
        let index = self.bucket_indexes[self.hash(subject)]?;
        let bucket = &mut self.buckets[usize::from(index)];
        find_way(bucket, subject).map(|way| &mut bucket[way].1)
    }

    /// Inserts an empty window if `subject` has none, which may evict another subject.
    pub fn entry(&mut self, subject: Subject, tick: u64) -> &mut Window {
        let hash = self.hash(subject);
        let index = self.bucket_indexes[hash].map_or(self.buckets.len(), usize::from);
        if index == self.buckets.len() {
            self.buckets.push(Bucket::new());
            self.bucket_indexes[hash] = Some(index as u16);
        }
        let bucket = &mut self.buckets[index];
        if let Some(way) = find_way(bucket, subject) {
            return &mut bucket[way].1;
        }
        if bucket.is_full() {
            let lightest = (0..WAYS).min_by_key(|&way| bucket[way].1.get_total(tick)).unwrap_or_default();
            bucket.remove(lightest);
        }
        let way = bucket.len();
        bucket.push((subject, Window::default()));
        &mut bucket[way].1
    }

    fn hash(&self, subject: Subject) -> usize {
        self.hasher.hash_one(subject) as usize % BUCKETS
    }
}

fn find_way(bucket: &Bucket, subject: Subject) -> Option<usize> {
    bucket.iter().position(|(stored, _)| *stored == subject)
}
