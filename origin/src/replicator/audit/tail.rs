//! Checking a changed table's newest rows, where logged writes hide an unlogged one from the monitor.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use nullgate_shared::journal::Id;

use super::auditor::{Auditor, Mismatch, Sample};
use super::cache_check::{CacheChecker, CacheComparison};
use super::filter_check::{FilterChecker, FilterComparison};
use crate::model::table_stats::TableVersion;

const MIN_ROW_COUNT: u64 = 200;
const MAX_ROW_COUNT: u64 = 20_000;
/// Bounds what one check reads from the cache.
const MAX_SENTINEL_CHECKS: usize = 1_000;
/// A row is read again in this many checks, since its transaction may commit after later rows.
const OVERLAPPING_CHECKS: usize = 3;

pub(super) struct TailChecker {
    auditor: Arc<Auditor>,
    filters: Arc<FilterChecker>,
    /// The generation and the table's version at the last check.
    checked: Option<(Id, TableVersion)>,
    /// The generation's count of added keys at each of the last checks.
    added_counts: VecDeque<u64>,
}

impl TailChecker {
    pub fn new(auditor: Arc<Auditor>, filters: Arc<FilterChecker>) -> Self {
        Self { auditor, filters, checked: None, added_counts: VecDeque::new() }
    }

    /// Compares the newest rows with the filters and the sentinels, unless the table is unchanged or verified.
    /// On a mismatch, requests a repair and waits for it.
    pub async fn check_sample(&mut self, sample: Sample) -> Result<()> {
        let Some(generation) = self.auditor.get_generation() else { return Ok(()) };
        let (generation_id, version) = (generation.head.generation, sample.stats.version);
        if self.checked != Some((generation_id, version)) && !self.auditor.is_verified(version) {
            // The newest unlogged row is followed only by logged ones.
            let earlier_count = self.added_counts.front().filter(|count| **count <= generation.added);
            let logged_count = generation.added - earlier_count.unwrap_or(&0);
            self.compare_latest_rows(&sample, MAX_ROW_COUNT.min(MIN_ROW_COUNT + 2 * logged_count)).await?;
            self.checked = sample.stats.get_final_version().map(|version| (generation_id, version));
        }
        if self.added_counts.len() == OVERLAPPING_CHECKS {
            self.added_counts.pop_front();
        }
        self.added_counts.push_back(generation.added);
        Ok(())
    }

    /// On a mismatch, requests a repair and waits for it.
    async fn compare_latest_rows(&self, sample: &Sample, row_count: u64) -> Result<()> {
        let table = self.auditor.get_table(sample).await?;
        let read_keys = self.auditor.get_source().read_latest_keys(&table, row_count as usize);
        let FilterComparison { mut keys, missing_count } =
            self.filters.compare_keys(&table, read_keys).await?;
        if missing_count > 0 {
            return self.auditor.report_mismatch(Mismatch::Filter(missing_count)).await;
        }
        // A Bloom filter still has the key of a deleted row that is restored, and a sentinel hides it.
        keys.truncate(MAX_SENTINEL_CHECKS);
        let mut sentinels = CacheComparison::default();
        CacheChecker::new(&self.auditor, &table).skip_rows().compare_keys(&keys, &mut sentinels).await?;
        match sentinels.mismatch_count {
            0 => Ok(()),
            count => self.auditor.report_mismatch(Mismatch::Cache(count)).await,
        }
    }
}
