//! The two sources of one resource's answers: a read of the cache, and a load from the table, which takes
//! leases, runs one SELECT and fills the cache.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use nullgate_shared::journal::Id;
use nullgate_shared::key::Key;
use nullgate_shared::layer::Layer;
use nullgate_shared::problem::Problem;

use super::answer::{Answer, KeyResult};
use super::budget::{LARGE_BYTES, build_exhausted_problem};
use super::context::LookupContext;
use super::read_limiter::Permit;
use crate::model::cache::{CacheSpec, Cached, Fill, MAX_ROW_BYTES, Tag};
use crate::mysql::sql::projection::Projection;
use crate::mysql::{Workload, is_timeout};
use crate::replica::ResourceReplica;
use crate::store::Connection;
use crate::telemetry::logging::warn_throttled;
use crate::telemetry::metrics::ResourceMetrics;

/// A row that doesn't decode, or exceeds the byte budget, fails only its own key.
pub(super) type Loaded = HashMap<Key, KeyResult>;

pub(super) struct RowReader {
    pub cache: CacheSpec,
    pub context: Arc<LookupContext>,
    pub projection: Arc<Projection>,
    pub replica: Arc<ResourceReplica>,
    pub metrics: Arc<ResourceMetrics>,
}

impl RowReader {
    /// The maximum size of the cache's reply for `key_count` keys.
    fn get_max_cached_bytes(&self, key_count: usize) -> usize {
        key_count * self.projection.shape.max_row_bytes.min(MAX_ROW_BYTES as u64) as usize
    }

    /// The number of keys whose cached rows could fill a quarter of the reply budget.
    pub fn get_reply_key_capacity(&self) -> usize {
        (self.context.reply_budget.capacity_bytes / 4).div_ceil(self.get_max_cached_bytes(1).max(1))
    }

    /// The current tag and the entries of `keys`, or `None` if the cache can't be used.
    /// May wait for the reply budget. A timeout or a store error is logged, and also gives `None`.
    pub async fn read_cache(&self, keys: &[&Key], min_progress: u64) -> Option<(Tag, Vec<Cached>)> {
        let epoch = self.replica.get_epoch()?;
        let read = async {
            let _permit =
                self.context.reply_budget.reserve_bytes(self.get_max_cached_bytes(keys.len())).await?;
            self.context.client.get_connection()?.read_entries(&self.cache, keys, epoch, min_progress).await
        };
        read.await.inspect_err(|error| warn_throttled!("bypassing the cache: {error:#}")).ok()?
    }

    /// The answer that `entry` gives, or `None` if the table must be read.
    /// A row is reserved in the byte budget, and is an error if it doesn't fit.
    pub fn convert_entry(&self, entry: Cached) -> Option<KeyResult> {
        match entry {
            Cached::Row(row) => Some(
                self.context.budget.track_row(row).map(|row| Answer { row: Some(row), layer: Layer::Cache }),
            ),
            Cached::Sentinel => Some(Ok(Answer { row: None, layer: Layer::Sentinel })),
            Cached::Lease(_) | Cached::Miss => None,
        }
    }

    /// Calls `deliver` before it fills the cache, so that no request waits for that. Large rows do wait, or
    /// they would still count against the byte budget when their client sends its next request.
    pub async fn load_rows(
        &self,
        keys: &[Key],
        tag: Option<Tag>,
        permit: Permit<'_>,
        deliver: impl FnOnce(Result<Loaded, Problem>),
    ) {
        let connection = self.context.client.get_connection().ok();
        let cache = tag.zip(connection).filter(|(tag, connection)| tag.store_id == connection.get_store_id());
        let (mut loaded, mut leases) = (Loaded::with_capacity(keys.len()), Vec::new());
        if let Some((tag, connection)) = &cache {
            for (key, entry) in keys.iter().zip(self.lease_entries(&**connection, *tag, keys).await) {
                if let Cached::Lease(lease) = entry {
                    leases.push((key, lease));
                } else if let Some(answer) = self.convert_entry(entry) {
                    loaded.insert(key.clone(), answer);
                }
            }
        }
        let uncached: Vec<_> = keys.iter().filter(|key| !loaded.contains_key(key)).cloned().collect();
        if uncached.is_empty() {
            return deliver(Ok(loaded));
        }

        let (mut rows, server_id) = match self.select_rows(&uncached).await {
            Ok(selected) => selected,
            Err(problem) => return deliver(Err(problem)),
        };
        drop(permit);
        let build_fill = |(key, lease)| match rows.get(key) {
            None => Some(Fill { key, lease, row: None }),
            Some(Ok(row)) if row.len() <= MAX_ROW_BYTES => Some(Fill { key, lease, row: Some(row.clone()) }),
            Some(_) => None,
        };
        let fills: Vec<_> = leases.into_iter().filter_map(build_fill).collect();
        for key in uncached {
            let answer = rows.remove(&key).transpose().map(|row| Answer { row, layer: Layer::Mysql });
            loaded.insert(key, answer);
        }
        let fill_cache = async move {
            // The URL may resolve to another server than when the cache was read.
            if let Some((tag, connection)) = cache.filter(|(tag, _)| tag.server_id == server_id)
                && let Err(error) = connection.fill_entries(&self.cache, tag, &fills).await
            {
                warn_throttled!("can't fill the cache: {error:#}");
            }
        };
        let byte_count: usize =
            loaded.values().flatten().flat_map(|answer| &answer.row).map(Bytes::len).sum();
        if byte_count > LARGE_BYTES {
            fill_cache.await;
            deliver(Ok(loaded));
        } else {
            deliver(Ok(loaded));
            fill_cache.await;
        }
    }

    /// Empty if the store fails, so that nothing is filled.
    async fn lease_entries(&self, connection: &dyn Connection, tag: Tag, keys: &[Key]) -> Vec<Cached> {
        let lease = async {
            let _permit =
                self.context.reply_budget.reserve_bytes(self.get_max_cached_bytes(keys.len())).await?;
            connection.lease_entries(&self.cache, tag, keys).await
        };
        lease
            .await
            .inspect_err(|error| warn_throttled!("can't lease cache entries: {error:#}"))
            .unwrap_or_default()
    }

    /// Returns the rows, and the id of the server that sent them.
    /// Marks the schema stale if a row doesn't decode, or if the SELECT fails other than by a timeout.
    async fn select_rows(&self, keys: &[Key]) -> Result<(HashMap<Key, Result<Bytes, Problem>>, Id), Problem> {
        self.metrics.table_reads.inc();
        self.metrics.table_keys.inc_by(keys.len() as u64);
        let (mut rows, mut is_over_budget) = (HashMap::new(), false);
        let mut collect_row = |key, row: anyhow::Result<Bytes>| {
            let row = match row {
                Ok(row) if is_over_budget && row.len() > LARGE_BYTES => Err(build_exhausted_problem()),
                Ok(row) => {
                    let counted = self.context.budget.track_row(row);
                    if counted.is_err() {
                        is_over_budget = true;
                        drop_large_rows(&mut rows);
                    }
                    counted
                }
                Err(error) => {
                    warn_throttled!(resource = self.replica.name, "a row does not decode: {error:#}");
                    self.replica.mark_schema_stale();
                    Err(Problem::unavailable("a value in the row does not fit its column"))
                }
            };
            rows.insert(key, row);
        };
        let source = &self.context.source;
        match source
            .select_rows(Workload::Rows, &self.projection, self.cache.kind, keys, &mut collect_row)
            .await
        {
            Ok(server_id) => Ok((rows, server_id)),
            Err(error) => {
                warn_throttled!(resource = self.replica.name, "a table read failed: {error:#}");
                if !is_timeout(&error) {
                    self.replica.mark_schema_stale();
                }
                Err(Problem::unavailable("the database could not answer"))
            }
        }
    }
}

/// A load that exceeds the budget fails all its large rows at once, so that other loads can finish.
fn drop_large_rows(rows: &mut HashMap<Key, Result<Bytes, Problem>>) {
    for row in rows.values_mut().filter(|row| row.as_ref().is_ok_and(|row| row.len() > LARGE_BYTES)) {
        *row = Err(build_exhausted_problem());
    }
}
