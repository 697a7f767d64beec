//! The connections and the limits that all resources read rows through.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::budget::ByteBudget;
use super::read_limiter::ReadLimiter;
use super::reply_budget::ReplyBudget;
use crate::config::Config;
use crate::mysql::Source;
use crate::store::{Store, StoreClient};

const CACHE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RowLimits {
    pub table_reads: usize,
    has_several_tables: bool,
    bytes_in_flight: usize,
}

impl RowLimits {
    pub fn from_config(config: &Config) -> Self {
        let tables: HashSet<_> = config.resources.values().map(|resource| &resource.table).collect();
        Self {
            table_reads: config.max_table_reads.get(),
            has_several_tables: tables.len() > 1,
            bytes_in_flight: config.max_bytes_in_flight.0 as usize,
        }
    }
}

pub struct LookupContext {
    pub limits: RowLimits,
    pub(super) client: StoreClient,
    pub(super) source: Arc<dyn Source>,
    pub(super) read_limiter: ReadLimiter,
    pub(super) budget: ByteBudget,
    pub(super) reply_budget: ReplyBudget,
}

impl LookupContext {
    /// Rows that were read through `previous` count against this context's byte budget too.
    pub async fn connect(
        source: Arc<dyn Source>,
        store: &Arc<Store>,
        limits: RowLimits,
        previous: Option<&Self>,
    ) -> Self {
        Self {
            limits,
            client: StoreClient::connect(store, CACHE_TIMEOUT).await,
            source,
            read_limiter: ReadLimiter::new(limits.table_reads, limits.has_several_tables),
            budget: ByteBudget::new(limits.bytes_in_flight, previous.map(|previous| &previous.budget)),
            reply_budget: ReplyBudget::new(limits.bytes_in_flight / 2),
        }
    }

    /// Whether there is a connection and the namespace is claimed. It sends nothing to the store.
    pub fn is_store_reachable(&self) -> bool {
        self.client.get_connection().is_ok()
    }
}
