//! What the session and the audit of one resource share.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use nullgate_shared::journal::Change;
use nullgate_shared::key::Key;
use parking_lot::{Mutex, MutexGuard};

use crate::config::ResourceConfig;
use crate::model::audit::AuditState;
use crate::mysql::binlog::{Effect, InvalidationScope};

/// With more changes than this during one comparison, the comparison is repeated.
const MAX_RECORDED_KEYS: usize = 200_000;

/// What the session must invalidate, from least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Repair {
    Cache,
    FilterAndCache,
}

/// The progress of `nullgate verify`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Verification {
    #[default]
    Idle,
    Requested,
    Finished,
}

/// The comparison can't tell a mismatch from a logged change, and must be repeated.
#[derive(Debug, thiserror::Error)]
#[error("the resource changed during the comparison")]
pub(super) struct Inconclusive;

pub struct AuditHandle {
    pub(super) resource: String,
    /// The resource's configuration on each origin. The first determines the table and the key.
    pub(super) configs: Vec<ResourceConfig>,
    state: Mutex<AuditState>,
    pub(super) repair: Mutex<Option<Repair>>,
    pub(super) verification: Mutex<Verification>,
    recorders: Mutex<Vec<Weak<ChangeRecorder>>>,
}

/// The keys that logged transactions change while it exists. `None` once there were too many.
pub(super) struct ChangeRecorder(Mutex<Option<Vec<Key>>>);

impl ChangeRecorder {
    /// Those of `keys` that no logged transaction has changed.
    /// Fails with [`Inconclusive`] if there were too many changes to record.
    pub fn exclude_changed(&self, keys: Vec<Key>) -> Result<HashSet<Key>> {
        let mut unchanged = HashSet::from_iter(keys);
        for key in self.0.lock().as_ref().context(Inconclusive)? {
            unchanged.remove(key);
        }
        Ok(unchanged)
    }

    fn record(&self, effect: &Effect) {
        let mut keys = self.0.lock();
        keys.take_if(|keys| keys.len() > MAX_RECORDED_KEYS);
        if let Some(keys) = &mut *keys {
            // A large transaction's removals come after the pieces that touched their keys.
            let removed = effect.changes.iter().filter(|change| !change.is_add()).map(Change::key);
            keys.extend(effect.invalidated_keys.iter().chain(removed).cloned());
        }
    }
}

impl AuditHandle {
    pub fn new(resource: &str, configs: Vec<ResourceConfig>, state: AuditState) -> Self {
        Self {
            resource: resource.to_owned(),
            configs,
            state: Mutex::new(state),
            repair: Mutex::default(),
            verification: Mutex::default(),
            recorders: Mutex::default(),
        }
    }

    pub fn lock_state(&self) -> MutexGuard<'_, AuditState> {
        self.state.lock()
    }

    /// Records `effect`. Its cache entries must already have been deleted.
    pub fn record_effect(&self, effect: &Effect) {
        let logged = &mut self.state.lock().logged;
        let changes_definition =
            effect.invalidates_filter() || effect.alteration.is_some() || effect.is_recreated;
        logged.definitions += u64::from(changes_definition);
        // A cascade has no row events, and shows only as an invalidation scope.
        logged.writes += u64::from(
            changes_definition || effect.has_rows || effect.invalidation != InvalidationScope::None,
        );
        for recorder in self.recorders.lock().iter().filter_map(Weak::upgrade) {
            recorder.record(effect);
        }
    }

    pub fn take_repair(&self) -> Option<Repair> {
        self.repair.lock().take()
    }

    /// Asks for a pass at full speed. Returns `true` once, when that pass has finished.
    pub fn poll_verification(&self) -> bool {
        let mut verification = self.verification.lock();
        let is_finished = *verification == Verification::Finished;
        *verification = if is_finished { Verification::Idle } else { Verification::Requested };
        is_finished
    }

    pub(super) fn start_recording(&self) -> Arc<ChangeRecorder> {
        let recorder = Arc::new(ChangeRecorder(Mutex::new(Some(Vec::new()))));
        let mut recorders = self.recorders.lock();
        recorders.retain(|recorder| recorder.strong_count() > 0);
        recorders.push(Arc::downgrade(&recorder));
        recorder
    }
}
