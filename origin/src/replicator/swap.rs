//! Putting an uploaded generation in service. The changes since its scan are appended first, over as many
//! commits as that takes.

use std::collections::VecDeque;

use anyhow::Result;
use nullgate_shared::journal::Change;

use crate::model::generation::Generation;
use crate::store::{Commit, Target, Upload};

pub(super) struct Swap {
    pub generation: Generation,
    pub upload: Upload,
    pending_changes: VecDeque<Change>,
}

impl Swap {
    pub fn new(generation: Generation, upload: Upload) -> Self {
        Self { generation, upload, pending_changes: VecDeque::new() }
    }

    pub fn record_changes(&mut self, changes: &[Change]) {
        self.pending_changes.extend(changes.iter().cloned());
    }

    /// Appends entries until `commit` is full, and returns whether no change is left. It appends at least one,
    /// even an empty one, which creates the journal.
    pub fn append_pending_changes(&mut self, commit: &mut Commit) -> Result<bool> {
        commit.renew_upload(&self.upload);
        loop {
            let count = Commit::MAX_ENTRY_CHANGES.min(self.pending_changes.len());
            let changes: Vec<_> = self.pending_changes.drain(..count).collect();
            commit.append_entry(Target::Upload(self.upload.clone()), &mut self.generation, &changes)?;
            if self.pending_changes.is_empty() || commit.is_full() {
                return Ok(self.pending_changes.is_empty());
            }
        }
    }

    /// Returns the generation as it is once `commit` has succeeded.
    pub fn install(mut self, resource: &str, commit: &mut Commit) -> Generation {
        commit.install_generation(resource, &mut self.generation, self.upload);
        self.generation
    }
}
