//! Loads from MySQL. Keys that aren't cached join a batch, which is loaded with one SELECT.
//!
//! A request never uses rows from a batch that started before it arrived, which prevents this race:
//!
//! 1. A batch selects a row.
//! 2. A client updates the row, and the write is confirmed.
//! 3. That client's read joins the batch, and gets the old row.
//!
//! The read instead waits for that batch to end and joins the next, which usually finds the row in the cache.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use nullgate_shared::key::Key;
use nullgate_shared::problem::Problem;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SetOnce};
use tokio::time::timeout;

use super::answer::KeyResult;
use super::row_reader::{Loaded, RowReader};
use crate::model::cache::Tag;
use crate::mysql::sql::select::MAX_KEYS;

/// How long a batch stays open for keys while the previous one is still running.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(2);

/// Keys share a batch only if they are cached under one tag, or not at all, and have one priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct BatchKind {
    pub tag: Option<Tag>,
    pub is_in_filter: bool,
}

#[derive(Default)]
struct Batch {
    /// Its number among those that have started, once it has.
    number: SetOnce<u64>,
    outcome: SetOnce<Result<Loaded, Problem>>,
    /// Set once the cache is filled too, and its keys can join another batch.
    ended: SetOnce<()>,
    keys: Mutex<Vec<Key>>,
}

#[derive(Default)]
struct Batches {
    started_count: u64,
    /// The batches that still accept keys.
    open: HashMap<BatchKind, Arc<Batch>>,
    /// The batch that each key is in, open or running.
    by_key: HashMap<(Key, Option<Tag>), Arc<Batch>>,
}

impl Batches {
    fn close_batch(&mut self, batch: &Arc<Batch>, kind: BatchKind) {
        if self.open.get(&kind).is_some_and(|open| Arc::ptr_eq(open, batch)) {
            self.open.remove(&kind);
        }
    }
}

/// Releases a batch's keys and waiters when its task ends, even by a panic.
struct BatchGuard<'a> {
    batches: &'a Mutex<Batches>,
    batch: Arc<Batch>,
    kind: BatchKind,
}

impl BatchGuard<'_> {
    /// Closes the batch to further keys, and returns those that it has.
    fn start_batch(&self) -> Vec<Key> {
        let mut batches = self.batches.lock();
        batches.close_batch(&self.batch, self.kind);
        batches.started_count += 1;
        self.batch.number.set(batches.started_count).ok();
        self.batch.keys.lock().clone()
    }
}

impl Drop for BatchGuard<'_> {
    fn drop(&mut self) {
        let mut batches = self.batches.lock();
        batches.close_batch(&self.batch, self.kind);
        for key in self.batch.keys.lock().drain(..) {
            batches.by_key.remove(&(key, self.kind.tag));
        }
        drop(batches);
        if !self.batch.outcome.initialized() {
            self.batch.outcome.set(Err(Problem::unavailable("the table read was aborted"))).ok();
        }
        self.batch.ended.set(()).ok();
    }
}

pub(super) struct Loader {
    rows: Arc<RowReader>,
    batches: Mutex<Batches>,
    /// A running batch holds the permit, so that the next one collects keys meanwhile.
    running: Semaphore,
}

impl Loader {
    pub fn new(rows: Arc<RowReader>) -> Self {
        Self { rows, batches: Mutex::default(), running: Semaphore::new(1) }
    }

    /// The result for each of up to [`MAX_KEYS`] keys, from batches that start after this call. Fails if a whole
    /// batch does.
    pub async fn load_answers(
        self: &Arc<Self>,
        keys: &[Key],
        kind: BatchKind,
    ) -> Result<Vec<KeyResult>, Problem> {
        let started_before = self.batches.lock().started_count;
        loop {
            let batches = self.join_batches(keys, kind);
            let mut results = Vec::with_capacity(keys.len());
            for (key, batch) in keys.iter().zip(batches) {
                // An error from any batch is valid, since it says nothing about the row.
                let loaded = batch.outcome.wait().await.as_ref().map_err(Problem::clone)?;
                if batch.number.get().is_some_and(|number| *number > started_before) {
                    results.extend(loaded.get(key).cloned());
                } else {
                    batch.ended.wait().await;
                }
            }
            if results.len() == keys.len() {
                return Ok(results);
            }
        }
    }

    /// Returns the batch of each key. Those that are in none join the open one.
    fn join_batches(self: &Arc<Self>, keys: &[Key], kind: BatchKind) -> Vec<Arc<Batch>> {
        let Batches { open, by_key, .. } = &mut *self.batches.lock();
        if open.get(&kind).is_some_and(|batch| batch.keys.lock().len() + keys.len() > MAX_KEYS) {
            open.remove(&kind);
        }
        let mut batches = Vec::with_capacity(keys.len());
        for key in keys {
            let batch = match by_key.entry((key.clone(), kind.tag)) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let batch = open.entry(kind).or_insert_with(|| self.spawn_batch(kind));
                    batch.keys.lock().push(key.clone());
                    entry.insert(batch.clone())
                }
            };
            batches.push(batch.clone());
        }
        batches
    }

    /// A batch is a task of its own, so that it outlives a caller that disconnects.
    fn spawn_batch(self: &Arc<Self>, kind: BatchKind) -> Arc<Batch> {
        let batch = Arc::new(Batch::default());
        tokio::spawn(self.clone().run_batch(batch.clone(), kind));
        batch
    }

    async fn run_batch(self: Arc<Self>, batch: Arc<Batch>, kind: BatchKind) {
        let guard = BatchGuard { batches: &self.batches, batch, kind };
        let running = timeout(MAX_BATCH_DELAY, self.running.acquire()).await;
        let table = &self.rows.projection.table.name.table;
        let permit = self.rows.context.read_limiter.acquire_permit(table, kind.is_in_filter).await;
        let keys = guard.start_batch();
        let deliver = |outcome| {
            drop(running);
            guard.batch.outcome.set(outcome).ok();
        };
        match permit {
            Ok(permit) => self.rows.load_rows(&keys, kind.tag, permit, deliver).await,
            Err(problem) => deliver(Err(problem)),
        }
    }
}
