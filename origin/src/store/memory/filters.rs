//! The state, journals and snapshots in memory.

use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::data::{MemoryStore, Records, StoredGeneration};
use crate::model::generation::{Generation, Slot};
use crate::model::state::State;
use crate::store::commit::{Conflict, Operation, Target, Upload, UploadedParts};
use crate::store::contract::{CommitRequest, FilterStore, Journal, PREVIOUS_JOURNAL_TTL, UploadContent};

const NO_NATIVE_FILTERS: &str = "the in-memory store has no native filters";

#[async_trait]
impl FilterStore for MemoryStore {
    async fn read_state(&self) -> Result<Option<Arc<State>>> {
        Ok(self.0.committed.load().as_deref().map(|(state, _)| state.clone()))
    }

    /// If an operation fails, the committed state is cleared, since earlier operations are not rolled back.
    async fn commit(&self, request: CommitRequest<'_>) -> Result<Result<(), Conflict>> {
        let mut records = self.0.records.lock();
        if records.get_lock_holder() != Some(request.leader) {
            return Ok(Err(Conflict::LockLost));
        }
        if self.0.committed.load().as_deref().map(|(state, _)| state.revision) != request.expected_revision {
            return Ok(Err(Conflict::RevisionMismatch));
        }
        if let Some(resource) = find_missing_generation(&records, &request.commit.operations) {
            return Ok(Err(Conflict::Missing(format!("the filter of `{resource}`"))));
        }
        let outcome = request
            .commit
            .operations
            .into_iter()
            .try_for_each(|operation| apply_operation(&mut records, operation));
        let committed =
            outcome.is_ok().then(|| Arc::new((Arc::new(request.state.clone()), request.progress)));
        self.0.committed.store(committed);
        records.previous_journals.retain(|_, (_, expires_at)| Instant::now() < *expires_at);
        outcome.map(Ok)
    }

    async fn has_native_filters(&self) -> Result<bool> {
        Ok(false)
    }

    async fn upload(self: Arc<Self>, content: UploadContent<'_>) -> Result<UploadedParts> {
        ensure!(content.native.is_none(), NO_NATIVE_FILTERS);
        let [main_part_count, compact_part_count] =
            [&content.main, &content.compact].map(|snapshot| usize::from(snapshot.is_some()));
        let [main, compact] =
            [content.main, content.compact].map(|snapshot| snapshot.map_or_default(Bytes::from));
        let handle = Arc::new(Mutex::new(StoredGeneration { main, compact, ..StoredGeneration::default() }));
        Ok(UploadedParts { main_part_count, compact_part_count, handle })
    }

    async fn has_generation(&self, resource: &str, _: &Generation) -> Result<bool> {
        Ok(self.0.records.lock().generations.contains_key(resource))
    }

    async fn read_snapshot(&self, resource: &str, slot: Slot) -> Result<Vec<u8>> {
        let select = |stored: &StoredGeneration| match slot {
            Slot::Main => stored.main.clone(),
            Slot::Compact => stored.compact.clone(),
        };
        // The copy is made after the lock is released.
        let snapshot = self.0.records.lock().generations.get(resource).map_or_default(select);
        Ok(snapshot.to_vec())
    }

    async fn dump_native_filter(&self, _: &str) -> Result<Vec<u8>> {
        bail!(NO_NATIVE_FILTERS)
    }

    async fn read_journal(
        &self,
        resource: &str,
        journal: Journal,
        sequences: RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<Bytes>> {
        let records = self.0.records.lock();
        let journal = match journal {
            Journal::Current => records.generations.get(resource).map(|stored| &stored.journal),
            Journal::Previous => records.previous_journals.get(resource).map(|(journal, _)| journal),
        };
        // `BTreeMap::range` panics on an inverted range.
        Ok(journal.filter(|_| !sequences.is_empty()).map_or_default(|journal| {
            journal.range(sequences).take(limit).map(|(_, entry)| entry.clone()).collect()
        }))
    }
}

/// The first resource whose generation `operations` need, but neither find nor install.
fn find_missing_generation<'a>(records: &Records, operations: &'a [Operation]) -> Option<&'a String> {
    let mut installed = Vec::new();
    for operation in operations {
        match operation {
            Operation::InstallGeneration { resource, .. } => installed.push(resource),
            Operation::RequireGeneration { resource, .. }
            | Operation::AppendEntry { target: Target::Resource(resource), .. }
            | Operation::RetireJournal { resource }
                if !records.generations.contains_key(resource) && !installed.contains(&resource) =>
            {
                return Some(resource);
            }
            _ => {}
        }
    }
    None
}

fn apply_operation(records: &mut Records, operation: Operation) -> Result<()> {
    let Records { generations, previous_journals, jobs, .. } = records;
    match operation {
        Operation::RequireGeneration { .. } | Operation::RenewUpload(_) => {}
        Operation::AppendEntry { target: Target::Resource(resource), sequence, encoded, .. } => {
            generations.entry(resource).or_default().journal.insert(sequence, encoded);
        }
        Operation::AppendEntry { target: Target::Upload(upload), sequence, encoded, .. } => {
            get_uploaded(&upload)?.lock().journal.insert(sequence, encoded);
        }
        Operation::InstallGeneration { resource, upload } => {
            let uploaded = std::mem::take(&mut *get_uploaded(&upload)?.lock());
            generations.insert(resource, uploaded);
        }
        Operation::ReplaceSnapshots { resource, replaced, upload } => {
            let uploaded = std::mem::take(&mut *get_uploaded(&upload)?.lock());
            let stored = generations.entry(resource).or_default();
            let journal = stored.journal.split_off(&(replaced.snapshot.position.sequence + 1));
            *stored = StoredGeneration { journal, ..uploaded };
        }
        Operation::RetireJournal { resource } => {
            let journal = std::mem::take(&mut generations.entry(resource.clone()).or_default().journal);
            previous_journals.insert(resource, (journal, Instant::now() + PREVIOUS_JOURNAL_TTL));
        }
        Operation::DeleteGeneration { resource, .. } => {
            generations.remove(&resource);
        }
        Operation::FinishJob { job, resource } => {
            jobs.remove(&(job, resource));
        }
    }
    Ok(())
}

fn get_uploaded(upload: &Upload) -> Result<&Mutex<StoredGeneration>> {
    upload.get_handle()
}
