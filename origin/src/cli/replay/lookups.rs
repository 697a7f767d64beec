//! One resource's logged requests, batched so that a SELECT decides many of them.

use std::collections::HashSet;

use anyhow::Result;
use nullgate_shared::guard::Outcome;
use nullgate_shared::key::Key;

use super::report::Report;
use crate::lookup::ResourceDefinition;
use crate::model::cache::LookupKind;
use crate::mysql::sql::select::MAX_KEYS;
use crate::mysql::{Source, Workload};

/// Enough that the hot keys of a log cost few SELECTs.
const BATCH_SIZE: usize = 10_000;

pub struct Request {
    pub guard_index: usize,
    pub keys: Vec<Key>,
    pub target: String,
    pub status: u16,
}

pub struct LookupBatch {
    pub definition: ResourceDefinition,
    pub pending: Vec<Request>,
}

impl LookupBatch {
    pub fn is_full(&self) -> bool {
        self.pending.len() >= BATCH_SIZE
    }

    /// Looks up the keys of the pending requests in MySQL, and counts each request's outcome in `report`.
    pub async fn resolve_pending(&mut self, source: &dyn Source, report: &mut Report<'_>) -> Result<()> {
        let keys: HashSet<_> = self.pending.iter().flat_map(|request| request.keys.clone()).collect();
        let (projection, mut found) = (&self.definition.projection, HashSet::new());
        for keys in Vec::from_iter(keys).chunks(MAX_KEYS) {
            let mut record_key = |key, _| found.extend([key]);
            source
                .select_rows(Workload::Admin, projection, LookupKind::Existence, keys, &mut record_key)
                .await?;
        }
        for Request { guard_index, keys, target, status } in self.pending.drain(..) {
            if keys.iter().any(|key| found.contains(key)) {
                report.count_outcome(guard_index, Outcome::Passed);
            } else {
                report.count_refusal(guard_index, target, status);
            }
        }
        Ok(())
    }
}
