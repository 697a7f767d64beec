//! A commit: the typed operations that the leader applies atomically with a new state.

use std::any::Any;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use nullgate_shared::filter::FilterKind;
use nullgate_shared::journal::{Change, Entry};
use nullgate_shared::snapshot::SnapshotInfo;

use crate::base::id;
use crate::model::generation::{Compact, Generation};
use crate::model::job::Job;

/// Some thousands of keys, which block Redis for about 10 ms.
const FULL_BYTES: usize = 128 << 10;
/// A native filter takes one command for each removed key.
const NATIVE_REMOVAL_BYTES: usize = 64;

/// Why a commit changed nothing.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error("another origin holds the leader's lock")]
    LockLost,
    #[error("the stored state has another revision than this leader last wrote")]
    RevisionMismatch,
    #[error("the store lost {0}")]
    Missing(String),
}

/// What a store returns for an upload.
#[derive(Clone)]
pub struct UploadedParts {
    pub(super) main_part_count: usize,
    pub(super) compact_part_count: usize,
    /// Only the store that made it reads it.
    pub(super) handle: Arc<dyn Any + Send + Sync>,
}

/// Snapshots, and for a new generation also its filter and journal, that no commit has installed yet.
#[derive(Clone)]
pub struct Upload {
    pub main: SnapshotInfo,
    pub(super) compact: Option<Compact>,
    pub(super) parts: UploadedParts,
}

impl Upload {
    pub(super) fn get_handle<T: Any>(&self) -> Result<&T> {
        self.parts.handle.downcast_ref().context("the upload belongs to another kind of store")
    }

    fn record_in(&self, generation: &mut Generation) {
        generation.snapshot = self.main;
        generation.later_snapshot_parts = self.parts.main_part_count.saturating_sub(1);
        generation.compact = self.compact;
    }
}

/// The generation that a journal entry is for.
#[derive(Clone)]
pub enum Target {
    /// The one in service for this resource.
    Resource(String),
    Upload(Upload),
}

/// Each variant is described at the method of [`Commit`] that adds it.
pub(super) enum Operation {
    RequireGeneration { resource: String, generation: Generation },
    AppendEntry { target: Target, sequence: u64, encoded: Bytes, native: Option<(FilterKind, Vec<Change>)> },
    RenewUpload(Upload),
    InstallGeneration { resource: String, upload: Upload },
    ReplaceSnapshots { resource: String, replaced: Generation, upload: Upload },
    RetireJournal { resource: String },
    DeleteGeneration { resource: String, generation: Option<Generation> },
    FinishJob { job: Job, resource: String },
}

#[derive(Default)]
pub struct Commit {
    pub(super) operations: Vec<Operation>,
    byte_count: usize,
}

impl Commit {
    /// The most changes to pass to [`Self::append_entry`]. It bounds the memory of a journal's readers.
    pub const MAX_ENTRY_CHANGES: usize = 250;

    /// Whether further entries belong in another commit, since Redis serves no other client during one.
    pub fn is_full(&self) -> bool {
        self.byte_count >= FULL_BYTES
    }

    /// Adds the operations of `later`.
    pub fn extend(&mut self, later: Self) {
        self.operations.extend(later.operations);
        self.byte_count += later.byte_count;
    }

    /// Makes the commit fail with [`Conflict::Missing`] unless the store has every part of `generation`.
    pub fn require_generation(&mut self, resource: &str, generation: &Generation) {
        let (resource, generation) = (resource.to_owned(), generation.clone());
        self.operations.push(Operation::RequireGeneration { resource, generation });
    }

    /// Appends `changes` to the journal of `target` as one entry, applies them to its native filter, and
    /// advances `generation`. The first entry creates the journal; any other fails if the journal is lost.
    pub fn append_entry(
        &mut self,
        target: Target,
        generation: &mut Generation,
        changes: &[Change],
    ) -> Result<()> {
        let entry = Entry { after: generation.head, id: id::generate_random(), changes: changes.to_vec() };
        let encoded = Bytes::from(serde_json::to_vec(&entry)?);
        let added_count = changes.iter().filter(|change| change.is_add()).count();
        generation.head = entry.get_position();
        generation.journal_bytes += encoded.len() as u64;
        generation.added += added_count as u64;
        generation.removed += (changes.len() - added_count) as u64;

        let native = generation.backing.is_native().then_some((generation.kind, entry.changes));
        self.byte_count += encoded.len() * if native.is_some() { 2 } else { 1 };
        if native.is_some() && generation.kind.supports_deletion() {
            self.byte_count += (changes.len() - added_count) * NATIVE_REMOVAL_BYTES;
        }
        self.operations.push(Operation::AppendEntry {
            target,
            sequence: generation.head.sequence,
            encoded,
            native,
        });
        Ok(())
    }

    /// Keeps `upload` from expiring. The commit fails if the store has lost it.
    pub fn renew_upload(&mut self, upload: &Upload) {
        self.operations.push(Operation::RenewUpload(upload.clone()));
    }

    /// Puts `upload`, which must have a journal entry, in service, and records its snapshots in `generation`.
    pub fn install_generation(&mut self, resource: &str, generation: &mut Generation, upload: Upload) {
        upload.record_in(generation);
        self.operations.push(Operation::InstallGeneration { resource: resource.to_owned(), upload });
    }

    /// Replaces the snapshots of `generation` with those of `upload`, and trims the journal up to the old ones.
    pub fn replace_snapshots(&mut self, resource: &str, generation: &mut Generation, upload: Upload) {
        let replaced = generation.clone();
        upload.record_in(generation);
        self.operations.push(Operation::ReplaceSnapshots { resource: resource.to_owned(), replaced, upload });
    }

    /// Makes the current journal of `resource` the previous one, which expires after a few seconds.
    pub fn retire_journal(&mut self, resource: &str) {
        self.operations.push(Operation::RetireJournal { resource: resource.to_owned() });
    }

    /// Deletes the filter and the journal of `resource`, and the snapshots of `generation`.
    pub fn delete_generation(&mut self, resource: &str, generation: Option<Generation>) {
        self.operations.push(Operation::DeleteGeneration { resource: resource.to_owned(), generation });
    }

    /// Removes a pending job.
    pub fn finish_job(&mut self, job: Job, resource: &str) {
        self.operations.push(Operation::FinishJob { job, resource: resource.to_owned() });
    }
}
