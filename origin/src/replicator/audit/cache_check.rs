//! Comparing cache entries with the table.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use nullgate_shared::key::Key;

use super::auditor::Auditor;
use crate::model::cache::{CacheCursor, CacheSpec, Cached, LookupKind, MAX_ROW_BYTES, VerifiedEpoch};
use crate::mysql::Workload;
use crate::mysql::schema::table::Table;
use crate::mysql::sql::projection::Projection;
use crate::mysql::sql::select::MAX_KEYS;

/// The maximum size of the rows in one comparison, as bounded by their column types.
const MAX_CHUNK_BYTES: u64 = 16 << 20;
/// Entries per scan of the store, which takes Redis about a millisecond.
const SCAN_COUNT: usize = 1_000;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct CacheComparison {
    pub entry_count: u64,
    pub mismatch_count: u64,
    /// Whether an entry was skipped because it is valid for only one spelling of its key, which is not stored.
    pub is_partial: bool,
}

/// One form in which origins cache the resource's rows.
struct CachedShape {
    projection: Projection,
    /// For rows and sentinels, and for the entries that only say that a row exists.
    specs: [CacheSpec; 2],
}

pub(super) struct CacheChecker<'a> {
    auditor: &'a Auditor,
    table: &'a Table,
    shapes: Vec<CachedShape>,
    compares_rows: bool,
    /// The most keys that one comparison takes.
    pub chunk_size: usize,
}

impl<'a> CacheChecker<'a> {
    pub fn new(auditor: &'a Auditor, table: &'a Arc<Table>) -> Self {
        // An origin that lists a missing column caches no rows.
        let build_shape = |config| {
            let projection = Projection::new(table.clone(), config).ok()?;
            let specs = [LookupKind::Row, LookupKind::Existence]
                .map(|kind| projection.build_cache_spec(auditor.get_name(), config, kind));
            Some(CachedShape { projection, specs })
        };
        let shapes: Vec<_> = auditor.handle.configs.iter().filter_map(build_shape).collect();
        let row_bytes =
            shapes.iter().map(|shape| shape.projection.shape.max_row_bytes).max().unwrap_or_default();
        let chunk_size = MAX_KEYS.min((MAX_CHUNK_BYTES / row_bytes.clamp(1, MAX_ROW_BYTES as u64)) as usize);
        Self { auditor, table, shapes, compares_rows: true, chunk_size }
    }

    /// Compares only sentinels, which costs no table read for keys that have none.
    pub fn skip_rows(self) -> Self {
        Self { compares_rows: false, ..self }
    }

    /// Compares all entries, up to the first mismatch.
    pub async fn compare_all(&self) -> Result<CacheComparison> {
        let (mut cursor, mut total) = (CacheCursor::default(), CacheComparison::default());
        loop {
            let keys = self.list_keys(&mut cursor, SCAN_COUNT).await?;
            self.compare_keys(&keys, &mut total).await?;
            if cursor.is_at_start() || total.mismatch_count > 0 {
                return Ok(total);
            }
        }
    }

    pub async fn list_keys(&self, cursor: &mut CacheCursor, scan_count: usize) -> Result<Vec<Key>> {
        self.auditor
            .context
            .session
            .transfers
            .list_entry_keys(self.auditor.get_name(), cursor, scan_count)
            .await
    }

    /// Compares the entries of the canonical `keys`, and adds the results to `total`.
    /// May wait for a barrier. Also adds the entry count to the audit's report, but repairs nothing.
    pub async fn compare_keys(&self, keys: &[Key], total: &mut CacheComparison) -> Result<()> {
        let table_key = &self.table.key;
        let (comparable, skipped): (Vec<_>, Vec<_>) = keys
            .iter()
            .partition(|key| table_key.represents_all_spellings(key) && !table_key.folding.is_ambiguous(key));
        total.is_partial |= !skipped.is_empty();
        for keys in comparable.chunks(self.chunk_size) {
            for shape in &self.shapes {
                self.compare_chunk(shape, keys, total).await?;
            }
        }
        Ok(())
    }

    /// An entry may validly differ from the row if a logged transaction changes it meanwhile. By the end of
    /// the barrier the session has applied that transaction, and so recorded the key or replaced the epoch.
    async fn compare_chunk(
        &self,
        shape: &CachedShape,
        keys: &[&Key],
        total: &mut CacheComparison,
    ) -> Result<()> {
        let Auditor { context, handle, .. } = self.auditor;
        let recorder = handle.start_recording();
        // Entries that predate the current epoch are not served, so without one there is nothing to compare.
        let Some(epoch) = self.auditor.get_epoch() else { return Ok(()) };
        let epoch = VerifiedEpoch { epoch, server_id: context.session.server_id };
        let (mut unread, mut suspects, mut entry_count) = (keys.to_vec(), Vec::new(), 0);
        for spec in &shape.specs {
            let Some((_, cached)) = context.session.transfers.read_entries(spec, &unread, epoch, 0).await?
            else {
                return Ok(());
            };
            let mut entries = HashMap::new();
            for (key, entry) in unread.iter().zip(cached) {
                match entry {
                    Cached::Row(row) if self.compares_rows => entries.insert((*key).clone(), Some(row)),
                    Cached::Sentinel => entries.insert((*key).clone(), None),
                    Cached::Row(_) | Cached::Lease(_) | Cached::Miss => None,
                };
            }
            unread.retain(|key| !entries.contains_key(key));
            entry_count += entries.len() as u64;
            suspects.extend(self.find_differing_keys(&shape.projection, spec.kind, entries).await?);
        }
        if !suspects.is_empty() {
            context.wait_for_barrier().await?;
            // A cascade replaces the epoch and names no key. The entries are then no longer served.
            if self.auditor.get_epoch() == Some(epoch.epoch) {
                total.mismatch_count += recorder.exclude_changed(suspects)?.len() as u64;
            }
        }
        total.entry_count += entry_count;
        handle.lock_state().report.checked.cache += entry_count;
        Ok(())
    }

    /// The keys whose rows differ from `entries`, in which `None` is a sentinel.
    async fn find_differing_keys(
        &self,
        projection: &Projection,
        kind: LookupKind,
        mut entries: HashMap<Key, Option<Bytes>>,
    ) -> Result<Vec<Key>> {
        let keys: Vec<_> = entries.keys().cloned().collect();
        if keys.is_empty() {
            return Ok(keys);
        }
        let mut differing = Vec::new();
        let mut compare_row = |key: Key, row: Result<Bytes>| {
            if entries.remove(&key).is_some_and(|entry| entry.is_none() || entry != row.ok()) {
                differing.push(key);
            }
        };
        self.auditor
            .get_source()
            .select_rows(Workload::Audit, projection, kind, &keys, &mut compare_row)
            .await?;
        differing.extend(entries.into_iter().filter_map(|(key, entry)| entry.map(|_| key)));
        Ok(differing)
    }
}
