//! Reads of the cache. With a remote store, those that queue during one round trip share the next.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nullgate_shared::key::Key;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::answer::KeyResult;
use super::row_reader::RowReader;
use crate::model::cache::{Cached, Tag};
use crate::store::StoreKind;

/// A round trip takes no more requests at this many keys, or at [`RowReader::get_reply_key_capacity`].
const ROUND_TRIP_KEYS: usize = 256;
/// A round trip that takes longer than this no longer delays the next.
const OVERLAP_AFTER: Duration = Duration::from_millis(1);

/// The current tag and each key's result, if it is cached.
type Reply = (Tag, Vec<Option<KeyResult>>);

pub(super) struct Request {
    keys: Vec<Key>,
    min_progress: u64,
    reply: oneshot::Sender<Reply>,
}

pub(super) enum CacheReader {
    Direct(Arc<RowReader>),
    Batched(mpsc::UnboundedSender<Request>),
}

impl CacheReader {
    pub fn start(rows: Arc<RowReader>) -> Self {
        if rows.context.client.store.kind == StoreKind::Memory {
            return Self::Direct(rows);
        }
        let (sender, requests) = mpsc::unbounded_channel();
        tokio::spawn(dispatch_requests(requests, rows));
        Self::Batched(sender)
    }

    /// `None` if the cache can't be used, even on a store error. A key fails only if its row exceeds the byte budget.
    pub async fn read_answers(&self, keys: &[Key], min_progress: u64) -> Option<Reply> {
        match self {
            Self::Direct(rows) => {
                let (tag, entries) = rows.read_cache(&Vec::from_iter(keys), min_progress).await?;
                Some(build_reply(rows, tag, entries))
            }
            Self::Batched(requests) => {
                let (sender, reply) = oneshot::channel();
                requests.send(Request { keys: keys.to_vec(), min_progress, reply: sender }).ok();
                // A request whose sender is dropped bypasses the cache.
                reply.await.ok()
            }
        }
    }
}

fn build_reply(rows: &RowReader, tag: Tag, entries: Vec<Cached>) -> Reply {
    (tag, entries.into_iter().map(|entry| rows.convert_entry(entry)).collect())
}

async fn dispatch_requests(mut requests: mpsc::UnboundedReceiver<Request>, rows: Arc<RowReader>) {
    let max_key_count = rows.get_reply_key_capacity().min(ROUND_TRIP_KEYS);
    let mut round_trips = FuturesUnordered::new();
    loop {
        let first = tokio::select! {
            Some(()) = round_trips.next() => continue,
            request = requests.recv() => request,
        };
        let Some(first) = first else { return };
        let mut key_count = first.keys.len();
        let mut batch = vec![first];
        while key_count < max_key_count
            && let Ok(next) = requests.try_recv()
        {
            key_count += next.keys.len();
            batch.push(next);
        }
        round_trips.push(read_batch(&rows, batch));
        if key_count < max_key_count {
            tokio::select! {
                _ = round_trips.next() => {}
                () = sleep(OVERLAP_AFTER) => {}
            }
        }
    }
}

async fn read_batch(rows: &RowReader, batch: Vec<Request>) {
    let keys: Vec<_> = batch.iter().flat_map(|request| &request.keys).collect();
    let min_progress = batch.iter().map(|request| request.min_progress).max().unwrap_or_default();
    let Some((tag, entries)) = rows.read_cache(&keys, min_progress).await else { return };
    let mut entries = entries.into_iter();
    for Request { keys, reply, .. } in batch {
        let own_entries = entries.by_ref().take(keys.len()).collect();
        reply.send(build_reply(rows, tag, own_entries)).ok();
    }
}
