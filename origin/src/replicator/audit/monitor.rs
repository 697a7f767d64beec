//! Detects, within seconds, changes to a table's stats that no binlog event accounts for.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, timeout_at};

use super::auditor::{Auditor, Mismatch, Sample};
use super::budget::TimeBudget;
use super::cache_check::CacheChecker;
use super::filter_check::FilterChecker;
use super::handle::Repair;
use crate::model::audit::{Baseline, LoggedChanges};
use crate::model::table_stats::TableStats;
use crate::mysql::sql::scan::{KEYS_PER_PAGE, ScanCursor};

/// What can't be compared in this time is invalidated, so that the repair takes under 5 s in all.
const COMPARISON_TIMEOUT: Duration = Duration::from_millis(2_500);
/// The estimated costs of invalidating the filter and the cache, which the budgets are charged.
const REBUILD_TIME_PER_KEY: Duration = Duration::from_micros(5);
const COLD_CACHE_COST: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum UnloggedChange {
    Definition,
    /// An unlogged write, or a partial rollback, which changes the stats in the same way.
    Rows,
}

/// The outcome of comparing a filter or the cache with the whole table.
enum ComparisonOutcome {
    Match,
    Mismatch(Mismatch),
    Unknown,
    /// The budget is exhausted.
    Skipped,
}

pub(super) struct Monitor {
    auditor: Arc<Auditor>,
    filters: Arc<FilterChecker>,
    filter_budget: TimeBudget,
    cache_budget: TimeBudget,
    /// Whether a comparison of the cache was skipped. A pass only samples the cache, so it is no substitute.
    is_cache_check_pending: bool,
    /// Whether unlogged DDL may have changed the columns, and the schema is yet to be read.
    is_schema_stale: bool,
}

impl Monitor {
    pub fn new(auditor: Arc<Auditor>, filters: Arc<FilterChecker>) -> Self {
        let [filter_budget, cache_budget] = [Instant::now(); 2].map(TimeBudget::new);
        Self {
            auditor,
            filters,
            filter_budget,
            cache_budget,
            is_cache_check_pending: false,
            is_schema_stale: false,
        }
    }

    /// Compares `sample` with the baseline, repairs any unlogged change, and makes `sample` the new baseline.
    pub async fn check_sample(&mut self, sample: Sample) -> Result<()> {
        let auditor = self.auditor.clone();
        if auditor.get_epoch().is_none() {
            return Ok(());
        }
        let baseline = auditor.handle.lock_state().baseline;
        let find_change =
            || find_unlogged_change(baseline.as_ref()?, &sample.stats, auditor.handle.lock_state().logged);
        if find_change().is_some() {
            auditor.context.wait_for_barrier().await?;
        }
        let change = find_change();
        match (change, baseline) {
            (Some(UnloggedChange::Definition), _) => {
                auditor.report_mismatch(Mismatch::Table).await?;
                self.is_schema_stale = true;
            }
            (Some(UnloggedChange::Rows), Some(baseline)) => {
                let stats = &sample.stats;
                let may_have_new_keys =
                    baseline.is_suspect || stats.version.updated_at != baseline.stats.version.updated_at;
                let has_grown = stats.row_estimate > baseline.stats.row_estimate;
                self.check_rows(&sample, may_have_new_keys, has_grown).await?;
            }
            _ if self.is_cache_check_pending => self.check_rows(&sample, false, false).await?,
            _ => {}
        }
        let is_suspect = change.is_some() && sample.stats.is_recent;
        auditor.handle.lock_state().baseline =
            Some(Baseline { stats: sample.stats, logged: sample.logged, is_suspect });
        if self.is_schema_stale {
            auditor.get_table(&sample).await?;
            self.is_schema_stale = false;
        }
        Ok(())
    }

    /// Compares the filters and the cache with the table, and waits for a repair after a `Mismatch` or `Unknown`.
    /// A rollback never raises the row estimate, so with `has_grown` the budgets don't apply.
    async fn check_rows(&mut self, sample: &Sample, may_have_new_keys: bool, has_grown: bool) -> Result<()> {
        let started_at = Instant::now();
        let is_allowed = |budget: &TimeBudget| has_grown || budget.is_available(started_at);
        let ((filter, filter_time), (cache, cache_time)) = tokio::join!(
            run_comparison(
                may_have_new_keys && is_allowed(&self.filter_budget),
                self.compare_filters(sample)
            ),
            run_comparison(is_allowed(&self.cache_budget), self.compare_cache(sample)),
        );
        let is_confirmed =
            [&filter, &cache].iter().any(|finding| matches!(finding, ComparisonOutcome::Mismatch(_)));
        if !is_confirmed && !has_grown {
            let get_cost = |finding, time, invalidation| {
                if let &ComparisonOutcome::Unknown = finding { invalidation } else { time }
            };
            let rebuild_time = REBUILD_TIME_PER_KEY.mul_f64(sample.stats.row_estimate as f64);
            self.filter_budget.charge_time(get_cost(&filter, filter_time, rebuild_time), started_at);
            self.cache_budget.charge_time(get_cost(&cache, cache_time, COLD_CACHE_COST), started_at);
        }
        self.is_cache_check_pending = matches!(cache, ComparisonOutcome::Skipped);
        let mismatch = match (filter, cache) {
            (ComparisonOutcome::Mismatch(mismatch), _) => mismatch,
            // This also restarts a scan that is under way, which may have passed the rows.
            (ComparisonOutcome::Unknown, _) => Mismatch::Unconfirmed(Repair::FilterAndCache),
            (_, ComparisonOutcome::Mismatch(mismatch)) => mismatch,
            (_, ComparisonOutcome::Unknown) => Mismatch::Unconfirmed(Repair::Cache),
            _ => return Ok(()),
        };
        self.auditor.report_mismatch(mismatch).await
    }

    async fn compare_filters(&self, sample: &Sample) -> Result<ComparisonOutcome> {
        if self.auditor.is_verified(sample.stats.version) {
            return Ok(ComparisonOutcome::Match);
        }
        let table = self.auditor.get_table(sample).await?;
        let mut cursor = ScanCursor::new(KEYS_PER_PAGE);
        while !cursor.is_finished() {
            match self.filters.compare_page(&table, &mut cursor).await?.missing_count {
                0 => {}
                count => return Ok(ComparisonOutcome::Mismatch(Mismatch::Filter(count))),
            }
        }
        Ok(ComparisonOutcome::Match)
    }

    async fn compare_cache(&self, sample: &Sample) -> Result<ComparisonOutcome> {
        let table = self.auditor.get_table(sample).await?;
        let comparison = CacheChecker::new(&self.auditor, &table).compare_all().await?;
        Ok(match comparison.mismatch_count {
            0 if comparison.is_partial => ComparisonOutcome::Unknown,
            0 => ComparisonOutcome::Match,
            count => ComparisonOutcome::Mismatch(Mismatch::Cache(count)),
        })
    }
}

/// Returns the finding, and the time that it took.
/// A `comparison` that fails or exceeds `COMPARISON_TIMEOUT` gives `Unknown`, and is logged at debug level.
async fn run_comparison(
    is_allowed: bool,
    comparison: impl Future<Output = Result<ComparisonOutcome>>,
) -> (ComparisonOutcome, Duration) {
    if !is_allowed {
        return (ComparisonOutcome::Skipped, Duration::ZERO);
    }
    let started_at = Instant::now();
    let outcome = timeout_at(started_at + COMPARISON_TIMEOUT, comparison).await;
    let outcome = outcome.unwrap_or_else(|elapsed| Err(elapsed.into()));
    if let Err(error) = &outcome {
        tracing::debug!("an audit comparison failed: {error:#}");
    }
    (outcome.unwrap_or(ComparisonOutcome::Unknown), started_at.elapsed())
}

/// The change from `baseline` to `stats` that the binlog, up to `logged`, doesn't account for.
fn find_unlogged_change(
    baseline: &Baseline,
    stats: &TableStats,
    logged: LoggedChanges,
) -> Option<UnloggedChange> {
    let (old, new) = (baseline.stats.version, stats.version);
    if new.created_at != old.created_at && logged.definitions == baseline.logged.definitions {
        return Some(UnloggedChange::Definition);
    }
    // A restart clears the time, as does the table's eviction from InnoDB's cache.
    let was_written =
        (new.updated_at.is_some() && new.updated_at != old.updated_at) || (new.is_empty && !old.is_empty);
    (baseline.is_suspect || (was_written && logged.writes == baseline.logged.writes))
        .then_some(UnloggedChange::Rows)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::table_stats::TableVersion;

    #[test]
    fn only_a_change_that_the_binlog_lacks_is_reported() {
        use UnloggedChange::{Definition, Rows};
        let build_stats = |created_at, updated_at, is_empty| TableStats {
            version: TableVersion { created_at, updated_at, is_empty, partitioned_row_estimate: None },
            ..TableStats::default()
        };
        let old = build_stats(Some(1), Some(5), false);
        let baseline = Baseline { stats: old, logged: LoggedChanges::default(), is_suspect: false };
        for (stats, writes, definitions, expected) in [
            (old, 0, 0, None),
            (build_stats(Some(1), Some(6), false), 0, 0, Some(Rows)),
            (build_stats(Some(1), Some(4), false), 0, 0, Some(Rows)),
            (build_stats(Some(1), Some(6), false), 1, 0, None),
            (build_stats(Some(1), None, false), 0, 0, None),
            (build_stats(Some(1), Some(5), true), 0, 0, Some(Rows)),
            (build_stats(Some(6), None, false), 1, 0, Some(Definition)),
            (build_stats(Some(6), None, false), 1, 1, None),
            (TableStats::default(), 0, 0, Some(Definition)),
        ] {
            let change = find_unlogged_change(&baseline, &stats, LoggedChanges { writes, definitions });
            assert_eq!(change, expected, "{stats:?} after {writes} writes");
        }
        let suspect = Baseline { is_suspect: true, ..baseline };
        assert_eq!(find_unlogged_change(&suspect, &old, LoggedChanges::default()), Some(Rows));
    }
}
