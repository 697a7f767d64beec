//! A pass: comparing every key of a changed table with the filters, and cache entries with MySQL.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use nullgate_shared::key::Key;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::auditor::{Auditor, Mismatch, Sample};
use super::cache_check::{CacheChecker, CacheComparison};
use super::filter_check::{FilterChecker, FilterComparison};
use super::handle::{Inconclusive, Verification};
use crate::base::clock;
use crate::model::audit::PassReport;
use crate::model::cache::CacheCursor;
use crate::mysql::schema::table::Table;
use crate::mysql::sql::scan::{KEYS_PER_PAGE, ScanCursor};

const PACED_PAGE_KEYS: usize = 1_000;
/// Just under 5 minutes for a million keys.
const TIME_PER_KEY: Duration = Duration::from_micros(280);
/// The minimum interval per page, so that many small tables cost no more than one large one.
const MIN_PAGE_TIME: Duration = Duration::from_millis(100);
/// The minimum time between the starts of two passes, while the table is being written.
const BUSY_TABLE_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// The keys that are sampled with each page: from the page, and from the store, which also has deleted rows.
const SAMPLE_SIZE: usize = 50;
/// For the first page, so that a small cache is compared whole.
const FIRST_SAMPLE_SIZE: usize = 250;

pub(super) struct PassRunner {
    auditor: Arc<Auditor>,
    filters: Arc<FilterChecker>,
    samples: watch::Receiver<Sample>,
    /// Persists from one pass to the next, so that each samples other entries.
    cache_cursor: CacheCursor,
    /// Starting a listing scans the store, so a pass doesn't start another after one has ended.
    has_listing_ended: bool,
    last_started_at: Option<Instant>,
}

impl PassRunner {
    pub fn new(auditor: Arc<Auditor>, filters: Arc<FilterChecker>, samples: watch::Receiver<Sample>) -> Self {
        Self {
            auditor,
            filters,
            samples,
            cache_cursor: CacheCursor::default(),
            has_listing_ended: false,
            last_started_at: None,
        }
    }

    /// Runs a pass if one is requested or due, which can take minutes, and repairs the mismatches that it finds.
    pub async fn check_sample(&mut self, sample: Sample) -> Result<()> {
        self.filters.free_if_idle();
        let Some(generation) = self.auditor.get_generation() else { return Ok(()) };
        let is_requested = self.is_requested();
        let is_paced = !is_requested && !self.auditor.handle.lock_state().needs_full_pass;
        let is_too_soon = sample.stats.is_recent
            && self.last_started_at.is_some_and(|at| at.elapsed() < BUSY_TABLE_INTERVAL);
        if is_paced && (is_too_soon || self.auditor.is_verified(sample.stats.version)) {
            return Ok(());
        }
        self.last_started_at = Some(Instant::now());
        let table = self.auditor.get_table(&sample).await?;
        let mut report = self.run_pass(&table, is_paced).await?;
        report.finished_at = clock::get_wall_time().as_secs();

        let mut state = self.auditor.handle.lock_state();
        state.report.last_pass = Some(report);
        state.needs_full_pass = false;
        if report.mismatch_count == 0 {
            state.verified =
                sample.stats.get_final_version().map(|version| (generation.head.generation, version));
        }
        if is_requested {
            *self.auditor.handle.verification.lock() = Verification::Finished;
        }
        Ok(())
    }

    fn is_requested(&self) -> bool {
        *self.auditor.handle.verification.lock() == Verification::Requested
    }

    /// A paced pass samples the cache, and yields to a requested one. Any other compares all of the cache.
    async fn run_pass(&mut self, table: &Arc<Table>, is_paced: bool) -> Result<PassReport> {
        self.has_listing_ended = false;
        let auditor = self.auditor.clone();
        let (cache, mut report) = (CacheChecker::new(&auditor, table), PassReport::default());
        let mut cursor = ScanCursor::new(if is_paced { PACED_PAGE_KEYS } else { KEYS_PER_PAGE });
        while !cursor.is_finished() {
            ensure!(!(is_paced && self.is_requested()), Inconclusive);
            let started_at = Instant::now();
            let FilterComparison { keys, missing_count } =
                self.compare_page_with_retries(table, &mut cursor).await?;
            let sample_size = if report.checked.filter == 0 { FIRST_SAMPLE_SIZE } else { SAMPLE_SIZE };
            report.checked.filter += keys.len() as u64;
            if missing_count > 0 {
                report.mismatch_count += missing_count;
                auditor.report_mismatch(Mismatch::Filter(missing_count)).await?;
                return Ok(report);
            }
            if is_paced {
                match self.sample_cache(&cache, &keys, sample_size).await {
                    Ok(comparison) => self.record_cache_comparison(comparison, &mut report).await?,
                    Err(error) => auditor.log_failure(&error),
                }
                auditor
                    .context
                    .wait_for_page_interval(MIN_PAGE_TIME.max(TIME_PER_KEY * keys.len() as u32))
                    .await;
            } else {
                // As during a build, the delay is half of the page's duration.
                sleep(started_at.elapsed() / 2).await;
            }
        }
        if !is_paced {
            self.record_cache_comparison(cache.compare_all().await?, &mut report).await?;
        }
        Ok(report)
    }

    /// Repeats the next page at `cursor` until it is conclusive. Fails if the schema changes or
    /// the generation is invalidated.
    async fn compare_page_with_retries(
        &self,
        table: &Table,
        cursor: &mut ScanCursor,
    ) -> Result<FilterComparison> {
        loop {
            let mut attempt = cursor.clone();
            match self.filters.compare_page(table, &mut attempt).await {
                Ok(comparison) => {
                    *cursor = attempt;
                    return Ok(comparison);
                }
                Err(error) => self.auditor.log_failure(&error),
            }
            sleep(RETRY_DELAY).await;
            let sample = *self.samples.borrow();
            let is_same_schema =
                self.auditor.get_table(&sample).await.map_or(true, |now| now.layout_id == table.layout_id);
            ensure!(is_same_schema && self.auditor.get_generation().is_some(), Inconclusive);
        }
    }

    async fn sample_cache(
        &mut self,
        cache: &CacheChecker<'_>,
        page: &[Key],
        size: usize,
    ) -> Result<CacheComparison> {
        let size = size.min(cache.chunk_size);
        let mut keys = Vec::new();
        if !self.has_listing_ended {
            keys = cache.list_keys(&mut self.cache_cursor, size).await?;
            self.has_listing_ended = self.cache_cursor.is_at_start();
        }
        keys.extend(fastrand::choose_multiple(page.iter().cloned(), size));
        keys.sort_unstable();
        keys.dedup();
        let mut comparison = CacheComparison::default();
        cache.compare_keys(&keys, &mut comparison).await?;
        Ok(comparison)
    }

    /// Adds `comparison` to `report`. If it has mismatches, also requests a repair and waits for it.
    async fn record_cache_comparison(
        &self,
        comparison: CacheComparison,
        report: &mut PassReport,
    ) -> Result<()> {
        report.checked.cache += comparison.entry_count;
        report.mismatch_count += comparison.mismatch_count;
        match comparison.mismatch_count {
            0 => Ok(()),
            count => self.auditor.report_mismatch(Mismatch::Cache(count)).await,
        }
    }
}
