//! The state of one key in each layer. An inspection fills no cache and is not counted as a read.

use std::time::Duration;

use bytes::Bytes;
use nullgate_shared::key::Key;
use nullgate_shared::replica::Membership;
use serde::{Deserialize, Serialize};

use super::resource::Resource;
use crate::model::cache::{Cached, LookupKind};
use crate::mysql::Workload;
use crate::replica::ReadBarrier;
use crate::telemetry::logging::describe_error;

#[derive(Debug, Serialize, Deserialize)]
pub struct Inspection {
    /// The folded key, which the filter hashes and the cache entry is named after.
    pub canonical: Key,
    pub filter: FilterState,
    pub cache: CacheState,
    pub mysql: MysqlState,
    /// Whether the read barrier succeeded. If not, the cache may validly lag MySQL by up to 10 s.
    #[serde(rename = "has_caught_up")]
    pub is_fresh: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FilterState {
    Absent,
    Maybe,
    /// Only MySQL can determine which row this spelling matches.
    #[serde(rename = "unsure")]
    Ambiguous,
    /// The replica lacks the key, but is not fresh.
    #[serde(rename = "behind")]
    Stale,
    NoFilter,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheState {
    /// `row` is empty if the entry only records that the row exists.
    Row {
        row: String,
        expires_in: Duration,
    },
    Sentinel {
        expires_in: Duration,
    },
    BeingFilled,
    Nothing,
    Bypassed(String),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MysqlState {
    /// Empty if the resource serves no rows.
    Row(String),
    /// The row exists, but `soft_delete` or `where` excludes it.
    Hidden,
    NoRow,
    Failed(String),
}

fn decode_lossy(row: &Bytes) -> String {
    String::from_utf8_lossy(row).into_owned()
}

impl Resource {
    /// Reads `key` from each layer. MySQL is first, so that the read barrier covers every commit in its answer.
    pub async fn inspect_key(&self, barrier: &ReadBarrier, key: &Key) -> Inspection {
        let mysql =
            self.inspect_mysql(key).await.unwrap_or_else(|error| MysqlState::Failed(describe_error(&error)));
        let (arrival, folding) = (barrier.get_arrival(), &self.get_table().key.folding);
        let is_fresh = barrier.wait_for_urgent_round(arrival).await;
        let filter = match self.replica.lock_filter() {
            replica if replica.get_position().is_none() => FilterState::NoFilter,
            _ if folding.is_ambiguous(key) => FilterState::Ambiguous,
            replica => match replica.check_membership(key, arrival, Duration::ZERO) {
                Membership::Absent => FilterState::Absent,
                Membership::Maybe => FilterState::Maybe,
                Membership::Unknown => FilterState::Stale,
            },
        };
        let cache = match barrier.get_min_cache_progress(arrival.at, Duration::ZERO) {
            _ if folding.is_ambiguous(key) => {
                CacheState::Bypassed("such a spelling is never cached".to_owned())
            }
            None => CacheState::Bypassed("read barriers are failing".to_owned()),
            Some(progress) => self
                .inspect_cache(key, progress)
                .await
                .unwrap_or_else(|error| CacheState::Bypassed(describe_error(&error))),
        };
        Inspection { canonical: folding.canonicalize(key).into_owned(), filter, cache, mysql, is_fresh }
    }

    async fn inspect_mysql(&self, key: &Key) -> anyhow::Result<MysqlState> {
        let (projection, source) = (&self.projection, &self.context.source);
        let kind = if projection.fields.is_empty() { LookupKind::Existence } else { LookupKind::Row };
        let permit = self.context.read_limiter.acquire_permit(&self.get_table().name.table, false).await;
        let _permit = permit.map_err(|problem| anyhow::anyhow!(problem.detail))?;
        let mut selected = None;
        source
            .select_rows(Workload::Rows, projection, kind, std::slice::from_ref(key), &mut |_, row| {
                selected = Some(row)
            })
            .await?;
        Ok(match selected.transpose()? {
            Some(row) => MysqlState::Row(decode_lossy(&row)),
            None if !projection.conditions.is_empty() && source.has_any_row(projection, key).await? => {
                MysqlState::Hidden
            }
            None => MysqlState::NoRow,
        })
    }

    async fn inspect_cache(&self, key: &Key, min_progress: u64) -> anyhow::Result<CacheState> {
        let connection = self.context.client.get_connection()?;
        let bypassed = CacheState::Bypassed("the leader is not replicating this table".to_owned());
        let Some(epoch) = self.replica.get_epoch() else { return Ok(bypassed) };
        for kind in [LookupKind::Row, LookupKind::Existence] {
            let spec = self.get_fetcher(kind).get_cache_spec();
            let Some((tag, entries)) = connection.read_entries(spec, &[key], epoch, min_progress).await?
            else {
                return Ok(bypassed);
            };
            let expires_in = connection.read_entry_ttl(spec, tag, key).await?;
            return Ok(match entries.first() {
                Some(Cached::Row(row)) => CacheState::Row { row: decode_lossy(row), expires_in },
                Some(Cached::Sentinel) => CacheState::Sentinel { expires_in },
                Some(Cached::Lease(_)) => CacheState::BeingFilled,
                Some(Cached::Miss) | None => continue,
            });
        }
        Ok(CacheState::Nothing)
    }
}
