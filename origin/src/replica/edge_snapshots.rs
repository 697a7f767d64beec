//! Caches the snapshot of one resource that the edge loads, so that many isolates cost the store one read.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use nullgate_shared::journal::Id;
use tokio::sync::Mutex;

use super::runner::STATE_TTL;
use crate::base::clock;
use crate::model::state::State;
use crate::store::StoreClient;
use crate::store::filters::FilterReader;

const REPLACED_MESSAGE: &str = "that snapshot has been replaced";

#[derive(Default)]
pub(super) struct SnapshotCache(Arc<Mutex<CacheEntry>>);

#[derive(Default)]
struct CacheEntry {
    last: Option<(Id, Bytes)>,
    /// On the monotonic clock.
    may_read_state_at: Duration,
}

impl SnapshotCache {
    /// Returns the encoded snapshot at the journal entry `id`, if it is cached or is the leader's current one.
    /// `state` is the replicator's state as this origin last read it.
    pub async fn get_or_read(
        &self,
        client: &StoreClient,
        state: Option<&State>,
        resource: String,
        id: Id,
    ) -> Result<Bytes> {
        let mut cached = self.0.clone().lock_owned().await;
        if let Some((_, bytes)) = cached.last.as_ref().filter(|(cached_id, _)| *cached_id == id) {
            return Ok(bytes.clone());
        }
        let find_slot = |state: &State| {
            let snapshot = state.get_generation(&resource)?.get_edge_snapshot()?;
            (snapshot.info.position.entry == id).then_some(snapshot.slot)
        };
        let mut slot = state.and_then(find_slot);
        // The edge may have got `id` from an origin that has read a later state.
        if slot.is_none() && clock::get_monotonic_time() >= cached.may_read_state_at {
            cached.may_read_state_at = clock::get_monotonic_time() + STATE_TTL;
            slot = client.get_connection()?.read_state().await?.as_deref().and_then(find_slot);
        }
        // Isolates that are still downloading a replaced snapshot must not each cause a full read from the store.
        let slot = slot.context(REPLACED_MESSAGE)?;
        let connection = client.get_connection()?;
        // Spawned, so that the read finishes even if the edge times out, and its retry finds the snapshot cached.
        tokio::spawn(async move {
            let snapshot = FilterReader::new(&*connection, &resource).read_snapshot(slot).await?;
            ensure!(snapshot.position.entry == id, REPLACED_MESSAGE);
            let bytes = Bytes::from(snapshot.encode());
            cached.last = Some((id, bytes.clone()));
            Ok(bytes)
        })
        .await?
    }
}
