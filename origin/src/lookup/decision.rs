//! The origin's whole decision for a read.

use std::time::Duration;

use nullgate_shared::key::Key;
use nullgate_shared::layer::Layer;
use nullgate_shared::problem::{Problem, ProblemKind};
use nullgate_shared::replica::{Arrival, Membership};

use super::answer::{Answer, KeyResult};
use super::fetch::FetchOptions;
use super::resource::Resource;
use crate::model::cache::LookupKind;
use crate::replica::{Priority, ReadBarrier};

/// Which commits a read must reflect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// A cached row may briefly lag another program's update or delete.
    Default,
    /// The read reflects every commit that was acknowledged before the request arrived.
    Latest,
}

/// A key that the filter could not rule out.
struct PendingKey {
    /// Its index in the request's keys.
    index: usize,
    membership: Membership,
    /// Such a key bypasses the cache, since a change to its row would invalidate the entry of another spelling.
    is_ambiguous: bool,
    /// Whether the leader has invalidated every sentinel that is too stale for this request.
    is_sentinel_fresh: bool,
}

/// One request's lookups in one resource.
pub struct Lookup<'a> {
    pub barrier: &'a ReadBarrier,
    pub resource: &'a Resource,
    pub arrival: Arrival,
    pub freshness: Freshness,
    /// Whether its read barrier bypasses the rate limit.
    pub is_urgent: bool,
}

impl Lookup<'_> {
    /// Like [`Self::look_up_each_key`], but fails if any key does.
    pub async fn look_up_keys(&self, kind: LookupKind, keys: &[Key]) -> Result<Vec<Answer>, Problem> {
        self.look_up_each_key(kind, keys).await.into_iter().collect()
    }

    /// Returns the result for each of `keys`, in order. A key is reported absent only by a filter replica or a
    /// sentinel that is fresh for the arrival, or by a SELECT that was sent after it.
    pub async fn look_up_each_key(&self, kind: LookupKind, keys: &[Key]) -> Vec<KeyResult> {
        let is_source_down = self.barrier.is_source_down();
        let results = self.decide(kind, keys, is_source_down).await;
        // An outage that is not confirmed yet has failed both this request's barrier and its table read.
        let is_new_outage = !is_source_down
            && !self.resource.replica.stale_if_error.is_zero()
            && results
                .iter()
                .any(|result| result.as_ref().is_err_and(|problem| problem.kind == ProblemKind::Unavailable))
            && self.barrier.has_position_read_failed();
        if !is_new_outage {
            return results;
        }
        let stale_results = Box::pin(self.decide(kind, keys, true)).await;
        results.into_iter().zip(stale_results).map(|(result, stale_result)| result.or(stale_result)).collect()
    }

    /// Whether each of `keys` may have a row, by the filter alone. `false` only if it has none.
    pub async fn check_filter(&self, keys: &[Key]) -> Vec<bool> {
        let replica = &self.resource.replica;
        let max_staleness = self.get_max_staleness(self.barrier.is_source_down());
        let needs_barrier = {
            let filter = replica.lock_filter();
            let is_unknown =
                |key| filter.check_membership(key, self.arrival, max_staleness) == Membership::Unknown;
            !filter.is_fresh(self.arrival, max_staleness) && keys.iter().any(is_unknown)
        };
        if needs_barrier {
            self.wait_until_fresh(keys.len()).await;
        }
        let filter = replica.lock_filter();
        let may_exist = |key| filter.check_membership(key, self.arrival, max_staleness) != Membership::Absent;
        keys.iter().map(may_exist).collect()
    }

    /// With `is_source_down`, it neither waits for the read barrier nor reads the table.
    async fn decide(&self, kind: LookupKind, keys: &[Key], is_source_down: bool) -> Vec<KeyResult> {
        let Self { barrier, resource, arrival, .. } = *self;
        let max_staleness = self.get_max_staleness(is_source_down);
        let mut may_use_cache = true;
        // A request waits for the read barrier at most once.
        let mut has_waited = is_source_down;

        // 1. `Latest` waits first, and bypasses the cache if the barrier fails.
        if self.freshness == Freshness::Latest {
            may_use_cache = !is_source_down && Box::pin(barrier.wait_for_urgent_round(arrival)).await;
            has_waited = true;
        }

        // 2. The filter answers for the keys that it rules out. The others are pending.
        let mut results = vec![Ok(Answer { row: None, layer: Layer::Filter }); keys.len()];
        let mut pending = self.query_replica(keys, 0..keys.len(), max_staleness);
        let mut needs_barrier = pending.iter().any(|key| key.membership == Membership::Unknown);

        while !pending.is_empty() {
            // 3. A stale replica can't rule a key out, so wait until it is fresh and query it again.
            if needs_barrier && !has_waited {
                // Boxed, or this future would enlarge that of every request.
                Box::pin(self.wait_until_fresh(pending.len())).await;
                has_waited = true;
                pending = self.query_replica(keys, pending.iter().map(|key| key.index), max_staleness);
                continue;
            }

            // 4. Fetch the pending keys from the cache, or else from MySQL.
            let min_cache_progress =
                barrier.get_min_cache_progress(arrival.at, max_staleness).filter(|_| may_use_cache);
            let mut fetched = Vec::with_capacity(pending.len());
            pending.sort_by_key(|key| key.is_ambiguous);
            for group in pending.chunk_by(|left, right| left.is_ambiguous == right.is_ambiguous) {
                let is_unambiguous = !group[0].is_ambiguous;
                let options = FetchOptions {
                    min_cache_progress: min_cache_progress.filter(|_| is_unambiguous),
                    is_in_filter: is_unambiguous
                        && group.iter().all(|key| key.membership == Membership::Maybe),
                    is_source_down: is_source_down || barrier.is_source_down(),
                };
                let group_keys: Vec<_> = group.iter().map(|key| keys[key.index].clone()).collect();
                fetched.extend(resource.get_fetcher(kind).fetch_answers(&group_keys, options).await);
            }

            // 5. Accept each result, except a sentinel that may predate an insert.
            let mut unconfirmed = Vec::new();
            for (key, result) in pending.into_iter().zip(fetched) {
                if let Ok(Answer { row: None, layer }) = result {
                    if layer == Layer::Sentinel && !key.is_sentinel_fresh {
                        unconfirmed.push(key);
                        continue;
                    }
                    self.count_absent_key(&key, layer);
                }
                results[key.index] = result;
            }

            // 6. Retry those keys after the read barrier, or without the cache if the request has already waited.
            pending = unconfirmed;
            needs_barrier = true;
            may_use_cache = !has_waited;
        }
        results
    }

    fn get_max_staleness(&self, is_source_down: bool) -> Duration {
        let replica = &self.resource.replica;
        match self.freshness {
            Freshness::Latest => Duration::ZERO,
            Freshness::Default if is_source_down => replica.policy.max_staleness.max(replica.stale_if_error),
            Freshness::Default => replica.policy.max_staleness,
        }
    }

    async fn wait_until_fresh(&self, key_count: usize) {
        let priority = if self.is_urgent {
            Priority::Urgent
        } else {
            Priority::RateLimited { key_count: key_count as u32 }
        };
        self.barrier.wait_until_fresh(&[&self.resource.replica], self.arrival, priority).await;
    }

    /// Returns those of `keys` at `indexes` that the filter replica does not report absent.
    fn query_replica(
        &self,
        keys: &[Key],
        indexes: impl Iterator<Item = usize>,
        max_staleness: Duration,
    ) -> Vec<PendingKey> {
        let filter = self.resource.replica.lock_filter();
        let is_sentinel_fresh = filter.is_fresh(self.arrival, max_staleness);
        let check_key = |index: usize| {
            let membership = filter.check_membership(&keys[index], self.arrival, max_staleness);
            (membership != Membership::Absent).then(|| {
                let is_ambiguous = self.resource.get_table().key.folding.is_ambiguous(&keys[index]);
                PendingKey { index, membership, is_ambiguous, is_sentinel_fresh }
            })
        };
        indexes.filter_map(check_key).collect()
    }

    /// Counts a key that `layer`, behind the filter, found no row for.
    fn count_absent_key(&self, key: &PendingKey, layer: Layer) {
        if key.membership == Membership::Maybe {
            self.resource.metrics.false_positives.inc();
        }
        if layer == Layer::Mysql {
            self.resource.metrics.table_misses.inc();
        }
    }
}
