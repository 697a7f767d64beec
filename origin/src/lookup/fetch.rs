//! The layers behind the filter: the cache, then MySQL. Concurrent reads share their round trips to both.

use std::sync::Arc;

use nullgate_shared::key::Key;
use nullgate_shared::problem::Problem;

use super::answer::KeyResult;
use super::cache_reader::CacheReader;
use super::loader::{BatchKind, Loader};
use super::row_reader::RowReader;
use crate::model::cache::CacheSpec;
use crate::mysql::sql::select::MAX_KEYS;

/// Redis serves other clients between two reads of this many keys, which take it a few milliseconds.
const MAX_KEYS_PER_CACHE_READ: usize = 10_000;

#[derive(Debug, Clone, Copy)]
pub(super) struct FetchOptions {
    /// The progress that the store must have for its cache to be used. `None` bypasses the cache.
    pub min_cache_progress: Option<u64>,
    /// Whether the filter has the keys. Other reads may use only half of `max_table_reads`.
    pub is_in_filter: bool,
    /// Whether keys that aren't cached fail at once.
    pub is_source_down: bool,
}

pub(super) struct Fetcher {
    rows: Arc<RowReader>,
    cache: CacheReader,
    loader: Arc<Loader>,
    keys_per_cache_read: usize,
}

pub(super) fn build_source_down_problem() -> Problem {
    Problem::unavailable("the database is not answering")
}

impl Fetcher {
    pub fn new(rows: RowReader) -> Self {
        let rows = Arc::new(rows);
        Self {
            cache: CacheReader::start(rows.clone()),
            loader: Arc::new(Loader::new(rows.clone())),
            keys_per_cache_read: rows.get_reply_key_capacity().clamp(MAX_KEYS, MAX_KEYS_PER_CACHE_READ),
            rows,
        }
    }

    pub fn get_cache_spec(&self) -> &CacheSpec {
        &self.rows.cache
    }

    /// Each key's result, from a read of the cache or of MySQL that started after this call.
    /// Unless the cache is bypassed, the answers from MySQL also fill it.
    pub async fn fetch_answers(&self, keys: &[Key], options: FetchOptions) -> Vec<KeyResult> {
        let FetchOptions { min_cache_progress, is_in_filter, is_source_down } = options;
        let mut table_failure = is_source_down.then(build_source_down_problem);
        let mut results = Vec::with_capacity(keys.len());
        for keys in keys.chunks(self.keys_per_cache_read) {
            let cached = match min_cache_progress {
                Some(progress) => self.cache.read_answers(keys, progress).await,
                None => None,
            };
            let (tag, mut entries) =
                cached.map_or_else(|| (None, vec![None; keys.len()]), |(tag, entries)| (Some(tag), entries));
            if entries.iter().any(Option::is_none) {
                let kind = BatchKind { tag, is_in_filter };
                Box::pin(self.load_uncached(keys, &mut entries, kind, &mut table_failure)).await;
            }
            results.extend(entries.into_iter().flatten());
        }
        results
    }

    /// Sets each of `entries` that is `None` from the table, one SELECT at a time. Once a whole SELECT has failed,
    /// `table_failure` is the result of the remaining keys, so that a request waits for at most one timeout.
    async fn load_uncached(
        &self,
        keys: &[Key],
        entries: &mut [Option<KeyResult>],
        kind: BatchKind,
        table_failure: &mut Option<Problem>,
    ) {
        let indexes: Vec<_> = (0..keys.len()).filter(|index| entries[*index].is_none()).collect();
        for indexes in indexes.chunks(MAX_KEYS) {
            let uncached: Vec<_> = indexes.iter().map(|index| keys[*index].clone()).collect();
            let outcome = match table_failure.take() {
                Some(problem) => Err(problem),
                None => self.loader.load_answers(&uncached, kind).await,
            };
            *table_failure = outcome.as_ref().err().cloned();
            let loaded = outcome.unwrap_or_else(|problem| vec![Err(problem); uncached.len()]);
            for (index, result) in indexes.iter().zip(loaded) {
                entries[*index] = Some(result);
            }
        }
    }
}
