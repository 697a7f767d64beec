//! The replicator's state, which each commit replaces. Its JSON is part of the Redis layout.

use std::collections::BTreeMap;

use nullgate_shared::journal::Id;
use serde::{Deserialize, Serialize};

use super::audit::AuditState;
use super::checkpoint::Checkpoint;
use super::generation::Generation;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// New with each commit. The next commit succeeds only if the store still has this revision.
    pub revision: Id,
    /// The filters, journals and caches reflect every transaction up to here.
    #[serde(flatten)]
    pub checkpoint: Checkpoint,
    /// The run of the store to which the epochs are bound. Another run may have invalidated entries.
    #[serde(rename = "redis")]
    pub store_id: Id,
    pub resources: BTreeMap<String, ResourceState>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ResourceState {
    /// `None` while the table can't be replicated.
    pub key_id: Option<Id>,
    /// Also `None` from an `ALTER` of the columns until the checkpoint has reached the new schema.
    pub layout_id: Option<Id>,
    /// The row shapes that origins serve. A shape that is cached apart from the first has an id, which is new
    /// whenever the replicator starts to invalidate that shape's entries.
    pub shapes: BTreeMap<Id, Option<Id>>,
    /// Cache entries are valid only under the epoch in which they were written. `None` disables the cache.
    pub epoch: Option<Id>,
    pub generation: Option<Generation>,
    /// The build that is scheduled or running.
    pub build: Option<BuildProgress>,
    pub builds_finished: u64,
    /// Why the last attempt to store a snapshot of the generation failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot_failure: Option<String>,
    #[serde(default)]
    pub audit: AuditState,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BuildProgress {
    pub reason: String,
    pub scanned: u64,
    pub expected: u64,
    /// Why the last attempt failed, or why the build can't start.
    pub failure: Option<String>,
    /// Whether `failure` is the latter.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_delayed: bool,
}

impl ResourceState {
    /// Why the pending build has failed or can't start. `None` if there is none, or it is running.
    pub fn get_build_failure(&self) -> Option<&str> {
        self.build.as_ref()?.failure.as_deref()
    }
}

impl State {
    /// The generation that is in service for `resource`.
    pub fn get_generation(&self, resource: &str) -> Option<&Generation> {
        self.resources.get(resource)?.generation.as_ref()
    }
}
