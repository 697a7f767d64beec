//! Comparing keys of the table with the stored filters.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nullgate_shared::journal::Id;
use nullgate_shared::key::Key;
use nullgate_shared::snapshot::Snapshot;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::auditor::Auditor;
use super::handle::Inconclusive;
use crate::mysql::Workload;
use crate::mysql::schema::table::Table;
use crate::mysql::sql::scan::ScanCursor;
use crate::store::filters::{FilterReader, Filters};

/// The copy of an idle table's filters is freed after this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// The main filter, and the compact one if the generation has it.
struct FilterCopy {
    snapshots: Vec<Snapshot>,
    used_at: Instant,
}

pub(super) struct FilterComparison {
    pub keys: Vec<Key>,
    pub missing_count: u64,
}

pub(super) struct FilterChecker {
    auditor: Arc<Auditor>,
    copy: Mutex<Option<FilterCopy>>,
}

impl FilterChecker {
    pub fn new(auditor: Arc<Auditor>) -> Self {
        Self { auditor, copy: Mutex::default() }
    }

    /// Looks up the keys that `read_keys` selects. A filter may validly lack one of them for two reasons:
    ///
    /// 1. The session has yet to apply its insert. The barrier waits for that.
    /// 2. It was deleted after the SELECT. The recorder, which starts before the SELECT, has that key.
    pub async fn compare_keys(
        &self,
        table: &Table,
        read_keys: impl Future<Output = Result<Vec<Key>>>,
    ) -> Result<FilterComparison> {
        let Auditor { context, handle, .. } = &*self.auditor;
        let generation = self.auditor.get_generation().context(Inconclusive)?.head.generation;
        let recorder = handle.start_recording();
        let keys = read_keys.await?;
        let mut missing = self.find_missing_keys(table, generation, &keys).await?;
        if !missing.is_empty() {
            context.wait_for_barrier().await?;
            missing = self.find_missing_keys(table, generation, &missing).await?;
        }
        let missing_count =
            if missing.is_empty() { 0 } else { recorder.exclude_changed(missing)?.len() as u64 };
        handle.lock_state().report.checked.filter += keys.len() as u64;
        Ok(FilterComparison { keys, missing_count })
    }

    /// Compares the page at `cursor`, and advances it.
    pub async fn compare_page(&self, table: &Table, cursor: &mut ScanCursor) -> Result<FilterComparison> {
        self.compare_keys(table, self.auditor.get_source().scan_keys(Workload::Audit, table, cursor)).await
    }

    pub fn free_if_idle(&self) {
        if let Ok(mut copy) = self.copy.try_lock() {
            copy.take_if(|copy| copy.used_at.elapsed() > IDLE_TIMEOUT);
        }
    }

    /// Those of `keys` that a filter lacks at the committed head. Fails if `generation_id` was replaced.
    /// First loads the copy of the filters from the store, or applies the journal to it.
    async fn find_missing_keys(&self, table: &Table, generation_id: Id, keys: &[Key]) -> Result<Vec<Key>> {
        let mut guard = self.copy.lock().await;
        let generation = self.auditor.get_generation().context(Inconclusive)?;
        ensure!(generation.head.generation == generation_id, Inconclusive);
        let reader = FilterReader::new(&*self.auditor.context.session.transfers, self.auditor.get_name());
        if let Some(copy) = &mut *guard {
            let mut snapshots: Vec<_> = copy.snapshots.iter_mut().collect();
            let applied = reader
                .apply_journal(&mut snapshots, generation.head, generation.kind.supports_deletion())
                .await;
            if applied.is_err() {
                *guard = None;
            }
        }
        let copy = match &mut *guard {
            Some(copy) => copy,
            None => {
                let Filters { main, compact } = reader.read_filters(&generation, &table.key.folding).await?;
                let snapshots = [main].into_iter().chain(compact.map(|(snapshot, _)| snapshot)).collect();
                guard.insert(FilterCopy { snapshots, used_at: Instant::now() })
            }
        };
        copy.used_at = Instant::now();
        let is_missing = |key: &&Key| !copy.snapshots.iter().all(|snapshot| snapshot.filter.contains(key));
        Ok(keys.iter().filter(is_missing).cloned().collect())
    }
}
