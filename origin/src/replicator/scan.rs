//! Reading a table's keys into filters in memory.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use nullgate_shared::filter::{CompactBuilder, Filter, FilterKind, compute_capacity};
use nullgate_shared::journal::{Change, Position};
use nullgate_shared::key::Key;
use nullgate_shared::protocol::EDGE_BUDGET_BYTES;
use nullgate_shared::snapshot::Snapshot;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::backlog::Backlog;
use super::context::ReplicatorContext;
use super::schedule;
use crate::base::id;
use crate::base::task::run_blocking;
use crate::model::state::BuildProgress;
use crate::model::table_stats::{TableStats, TableVersion};
use crate::mysql::schema::table::Table;
use crate::mysql::sql::scan::{KEYS_PER_PAGE, ScanCursor};
use crate::mysql::{Source, Workload};
use crate::store::filters::Filters;

const STATS_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The filters with the scanned keys, and with the part of the backlog that has been applied.
pub(super) struct ScanResult {
    /// The compact filter has every key that was added to the main one, even if it was removed since.
    pub filters: Filters,
    pub capacity: u64,
    pub key_count: u64,
    pub added_count: u64,
    pub removed_count: u64,
    /// The table's version before the scan.
    pub table_version: Option<TableVersion>,
}

impl ScanResult {
    /// Keeps the compact filter unless the main one, which supports deletion, serves the edge better.
    fn choose_edge_filter(&mut self, builder: CompactBuilder, table: &Table) {
        let main = &mut self.filters.main;
        main.filter.shrink();
        let (filter, capacity) = builder.finish();
        let is_compact_better = match main.filter.get_kind() {
            FilterKind::Bloom => true,
            FilterKind::Cuckoo if filter.get_kind() == FilterKind::Exact => true,
            FilterKind::Cuckoo | FilterKind::Exact => main.get_footprint() > EDGE_BUDGET_BYTES,
        };
        self.filters.compact =
            is_compact_better.then(|| (Snapshot::new(main.position, filter, &table.key.folding), capacity));
    }
}

/// One pass over the table.
struct Scan {
    result: ScanResult,
    compact: CompactBuilder,
    cursor: ScanCursor,
}

/// What a scan shares with the session while it runs.
pub(super) struct Scanner {
    pub kind: FilterKind,
    pub error_rate: f64,
    pub backlog: Mutex<Backlog>,
    /// Whether the cache entries of the previous generation stay valid.
    pub inherits_cache: bool,
    /// Why the last attempt at the build failed, until a page is read or the step succeeds.
    pub failure: Mutex<Option<String>>,
    interrupted_scan: Mutex<Option<Scan>>,
    scanned_count: AtomicU64,
    expected_count: AtomicU64,
}

impl Scanner {
    /// `last_key_count` is the number of keys in the previous generation.
    pub fn new(kind: FilterKind, error_rate: f64, last_key_count: u64, inherits_cache: bool) -> Self {
        Self {
            kind,
            error_rate,
            backlog: Mutex::new(Backlog::new_closed(kind)),
            inherits_cache,
            failure: Mutex::default(),
            interrupted_scan: Mutex::default(),
            scanned_count: AtomicU64::new(0),
            expected_count: AtomicU64::new(last_key_count),
        }
    }

    pub fn report_progress(&self, progress: &mut BuildProgress) {
        progress.scanned = self.scanned_count.load(Ordering::Relaxed);
        progress.expected = self.expected_count.load(Ordering::Relaxed);
    }

    /// Scans the table, and again with the exact count if the estimate gave the filter an unsuitable capacity.
    /// After a failure, the next call resumes at the last key that was read.
    pub async fn scan_until_sized(
        &self,
        replicator: &ReplicatorContext,
        table: &Table,
    ) -> Result<ScanResult> {
        let (_slot, source) = (replicator.build_slots.acquire().await?, &*replicator.source);
        let interrupted = self.interrupted_scan.lock().take();
        let mut scan = match interrupted {
            Some(scan) => scan,
            None => {
                let stats = self.read_stats(source, table).await?;
                let last_count = self.expected_count.load(Ordering::Relaxed);
                let expected_count = schedule::estimate_key_count(stats.row_estimate, last_count);
                self.start_scan(table, expected_count, stats.get_final_version())
            }
        };
        loop {
            if let Err(error) = self.read_remaining_pages(source, table, &mut scan).await {
                *self.interrupted_scan.lock() = Some(scan);
                return Err(error);
            }
            let Scan { mut result, compact, .. } = scan;
            let sizing_count = schedule::apply_min_key_count(self.kind, result.key_count);
            if !self.kind.has_capacity_limit()
                || schedule::is_capacity_suitable(result.capacity, sizing_count)
            {
                run_blocking(|| result.choose_edge_filter(compact, table));
                return Ok(result);
            }
            let ScanResult { key_count, table_version, .. } = result;
            // Freed first, so that two filters are never in memory together.
            drop((result, compact));
            scan = self.start_scan(table, key_count, table_version);
        }
    }

    /// Waits for the second of the last write to end if that saves a large, idle table a pass of the audit.
    async fn read_stats(&self, source: &dyn Source, table: &Table) -> Result<TableStats> {
        let name = &table.name.table;
        let first = source.read_table_stats(Workload::Build, &[name]).await?[name];
        let mut stats = first;
        while stats.is_recent
            && stats == first
            && stats.row_estimate > KEYS_PER_PAGE as u64
            && !self.inherits_cache
        {
            sleep(STATS_POLL_INTERVAL).await;
            stats = source.read_table_stats(Workload::Build, &[name]).await?[name];
        }
        Ok(stats)
    }

    /// Opens a new backlog, and returns a scan at the table's start with empty filters.
    fn start_scan(&self, table: &Table, expected_count: u64, table_version: Option<TableVersion>) -> Scan {
        *self.backlog.lock() = Backlog::new_open(self.kind);
        self.expected_count.store(expected_count, Ordering::Relaxed);
        let capacity = compute_capacity(schedule::apply_min_key_count(self.kind, expected_count));
        let filter = Filter::new(self.kind, capacity, self.error_rate);
        let main = Snapshot::new(Position::start(id::generate_random()), filter, &table.key.folding);
        let filters = Filters { main, compact: None };
        Scan {
            result: ScanResult {
                filters,
                capacity,
                key_count: 0,
                added_count: 0,
                removed_count: 0,
                table_version,
            },
            compact: CompactBuilder::new(expected_count, table.key.is_integer()),
            cursor: ScanCursor::new(KEYS_PER_PAGE),
        }
    }

    async fn read_remaining_pages(&self, source: &dyn Source, table: &Table, scan: &mut Scan) -> Result<()> {
        while !scan.cursor.is_finished() {
            let started_at = Instant::now();
            let page = source.scan_keys(Workload::Build, table, &mut scan.cursor).await;
            // The delay is half of the page's time, so a busy server is queried less often.
            let delay = sleep(started_at.elapsed() / 2);
            // Even a failure applies the backlog, which would otherwise grow until the scan resumes.
            run_blocking(|| self.add_page(scan, page.as_deref().unwrap_or_default()));
            page?;
            *self.failure.lock() = None;
            delay.await;
        }
        Ok(())
    }

    fn add_page(&self, Scan { result, compact, .. }: &mut Scan, keys: &[Key]) {
        result.key_count += keys.len() as u64;
        self.scanned_count.store(result.key_count, Ordering::Relaxed);
        // Past the capacity only the count matters, for the scan that follows.
        if result.key_count <= result.capacity || !self.kind.has_capacity_limit() {
            let added = self.insert_keys(result, keys);
            compact.extend(keys.iter().chain(&added));
        } else {
            *self.backlog.lock() = Backlog::new_closed(self.kind);
        }
    }

    /// Applies the backlog to both filters after the scan, so that it stays short.
    pub fn apply_backlog(&self, result: &mut ScanResult) {
        let added = self.insert_keys(result, &[]);
        result.filters.main.filter.shrink();
        if let Some((compact, _)) = &mut result.filters.compact {
            for key in &added {
                compact.filter.insert(key);
            }
        }
    }

    /// Inserts `keys` into the main filter and applies the backlog. Returns the keys that the backlog added.
    fn insert_keys(&self, result: &mut ScanResult, keys: &[Key]) -> Vec<Key> {
        let changes = self.backlog.lock().take_changes();
        let (filter, mut added) = (&mut result.filters.main.filter, Vec::new());
        for key in keys {
            filter.insert(key);
        }
        for change in changes {
            filter.apply(&change);
            match change {
                Change::Add(key) => added.push(key),
                Change::Remove(_) => result.removed_count += 1,
            }
        }
        result.added_count += added.len() as u64;
        added
    }
}
