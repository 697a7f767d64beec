//! Uploading a generation's filters to any store, and reading them back while commits continue.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nullgate_shared::filter::{BloomShape, Filter, FilterKind};
use nullgate_shared::folding::KeyFolding;
use nullgate_shared::journal::{Entry, Id, Position};
use nullgate_shared::replica::JournalGap;
use nullgate_shared::snapshot::{Snapshot, SnapshotInfo};

use super::commit::Upload;
use super::contract::{Connection, Journal, UploadContent};
use crate::base::task::run_blocking;
use crate::model::generation::{Compact, Generation, Slot};
use crate::model::job::Job;

/// With the limit on an entry's changes, this bounds a reader's memory.
const PAGE_ENTRIES: usize = 400;

/// A generation's filters at one journal position.
pub struct Filters {
    pub main: Snapshot,
    /// With its capacity.
    pub compact: Option<(Snapshot, u64)>,
}

/// The forms in which to store the main filter.
#[derive(Debug, Clone, Copy)]
pub struct MainForms {
    pub snapshot: bool,
    pub native: bool,
}

pub async fn upload_filters(
    connection: &Arc<dyn Connection>,
    filters: &Filters,
    forms: MainForms,
) -> Result<Upload> {
    let (main, main_bytes) = encode_snapshot(&filters.main);
    let native = forms.native.then_some(&filters.main.filter);
    let mut content = UploadContent { main: forms.snapshot.then_some(main_bytes), compact: None, native };
    let mut compact = None;
    if let Some((snapshot, capacity)) = &filters.compact {
        let digest = snapshot.filter.get_digest_kind().context("the compact filter has no digest kind")?;
        let (snapshot, bytes) = encode_snapshot(snapshot);
        content.compact = Some(bytes);
        compact = Some(Compact { digest, capacity: *capacity, snapshot, parts: 0 });
    }
    let parts = connection.clone().upload(content).await?;
    let compact = compact.map(|compact| Compact { parts: parts.compact_part_count, ..compact });
    Ok(Upload { main, compact, parts })
}

fn encode_snapshot(snapshot: &Snapshot) -> (SnapshotInfo, Vec<u8>) {
    let bytes = run_blocking(|| snapshot.encode());
    let (position, footprint) = (snapshot.position, snapshot.get_footprint());
    (SnapshotInfo { position, bytes: bytes.len() as u64, footprint }, bytes)
}

/// Reads one resource's filters.
#[derive(Clone, Copy)]
pub struct FilterReader<'a> {
    connection: &'a dyn Connection,
    resource: &'a str,
}

impl<'a> FilterReader<'a> {
    pub fn new(connection: &'a dyn Connection, resource: &'a str) -> Self {
        Self { connection, resource }
    }

    /// The main filter at the journal's current head. Fails with [`JournalGap`] if no generation with the
    /// key form `key_id` is in service, or if the journal doesn't lead to the head.
    pub async fn read_current_filter(self, key_id: Id, folding: &KeyFolding) -> Result<Snapshot> {
        let read_generation = async || {
            let state = self.connection.read_state().await?.ok_or(JournalGap)?;
            let resource =
                state.resources.get(self.resource).filter(|resource| resource.key_id == Some(key_id));
            anyhow::Ok(resource.and_then(|resource| resource.generation.clone()).ok_or(JournalGap)?)
        };
        let stored = self.read_main_filter(&read_generation().await?, folding).await?;
        // Read after the filter, so that this head is never behind it, and shows whether it was replaced.
        let head = read_generation().await?.head;
        self.advance_snapshot(stored, head, true).await
    }

    /// Both filters at the head of `generation`.
    pub async fn read_filters(self, generation: &Generation, folding: &KeyFolding) -> Result<Filters> {
        let advance =
            |stored| self.advance_snapshot(stored, generation.head, generation.kind.supports_deletion());
        let main = advance(self.read_main_filter(generation, folding).await?).await?;
        let Some(Compact { capacity, .. }) = generation.compact else {
            return Ok(Filters { main, compact: None });
        };
        let compact = advance(self.read_snapshot(Slot::Compact).await?).await?;
        Ok(Filters { main, compact: Some((compact, capacity)) })
    }

    /// The stored snapshot. If it is corrupt, this asks the leader to publish another, and fails.
    pub async fn read_snapshot(self, slot: Slot) -> Result<Snapshot> {
        let bytes = self.connection.read_snapshot(self.resource, slot).await?;
        ensure!(!bytes.is_empty(), "the store has no snapshot of `{}`", self.resource);
        let snapshot = run_blocking(|| Snapshot::decode(bytes));
        if snapshot.is_err() {
            self.connection.request_job(Job::Publish, self.resource).await?;
        }
        Ok(snapshot?)
    }

    /// The main filter as stored, at the head of `generation` or before it.
    async fn read_main_filter(self, generation: &Generation, folding: &KeyFolding) -> Result<Snapshot> {
        if generation.stores_main_snapshot() {
            return self.read_snapshot(Slot::Main).await;
        }
        let dump = self.connection.dump_native_filter(self.resource).await?;
        // Another program's `BF.ADD` turns a lost filter into a small, empty one.
        let expected_bytes = BloomShape::new(generation.capacity, generation.error_rate).get_size_bytes();
        let has_expected_size =
            |filter: &Filter| filter.split_dump().get(1).is_some_and(|layer| layer.len() == expected_bytes);
        let filter = Filter::from_dump(FilterKind::Bloom, dump).ok().filter(has_expected_size);
        if filter.is_none() {
            // The leader then fails to read it too, and rebuilds.
            self.connection.request_job(Job::Publish, self.resource).await?;
        }
        let filter = filter.context("the stored filter is not the one that was built")?;
        Ok(Snapshot::new(generation.head, filter, folding))
    }

    async fn advance_snapshot(
        self,
        mut snapshot: Snapshot,
        head: Position,
        applies_removals: bool,
    ) -> Result<Snapshot> {
        self.apply_journal(&mut [&mut snapshot], head, applies_removals).await?;
        snapshot.filter.shrink();
        Ok(snapshot)
    }

    /// Advances `snapshots`, which are all at one position, to `head`.
    pub async fn apply_journal(
        self,
        snapshots: &mut [&mut Snapshot],
        head: Position,
        applies_removals: bool,
    ) -> Result<()> {
        let from = snapshots.first().map_or(head, |first| first.position);
        self.replay_journal(Journal::Current, from, head, |entry| {
            for snapshot in snapshots.iter_mut() {
                for change in entry.changes.iter().filter(|change| applies_removals || change.is_add()) {
                    snapshot.filter.apply(change);
                }
                snapshot.position = entry.get_position();
            }
            Ok(())
        })
        .await
    }

    /// Calls `apply` with each entry after `from`, up to `to`. Fails with [`JournalGap`] at a gap.
    pub async fn replay_journal(
        self,
        journal: Journal,
        mut from: Position,
        to: Position,
        mut apply: impl FnMut(&Entry) -> Result<(), JournalGap>,
    ) -> Result<()> {
        while from != to {
            ensure!(from.generation == to.generation && from.sequence < to.sequence, JournalGap);
            let sequences = from.sequence + 1..=to.sequence;
            let page = self.connection.read_journal(self.resource, journal, sequences, PAGE_ENTRIES).await?;
            ensure!(!page.is_empty(), JournalGap);
            for encoded in page {
                let entry: Entry = serde_json::from_slice(&encoded).map_err(|_| JournalGap)?;
                ensure!(entry.after == from, JournalGap);
                apply(&entry)?;
                from = entry.get_position();
            }
        }
        Ok(())
    }
}
