//! Whether a load balancer should send this origin requests, and why a resource has no filter replica.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;

use super::registry::{Registration, Registry};
use crate::model::state::{ResourceState, State};
use crate::replica::ReadBarrier;
use crate::store::StoreClient;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum MissingReplica {
    #[error("its table can't be served")]
    Unservable,
    #[error("no leader replicates it yet")]
    NotReplicated,
    #[error("the leader can't read its table; the leader's log says why")]
    UnreadableByLeader,
    #[error("the leader's configuration has another table or key under this name")]
    KeyMismatch,
    #[error("its filter is being built")]
    Building,
    #[error("the build of its filter has failed, and will be retried")]
    BuildFailed,
    #[error("its filter is being loaded")]
    Loading,
}

impl MissingReplica {
    /// Why the resource `name` has no filter replica. `None` if it has one.
    pub fn diagnose(name: &str, registration: &Registration, state: Option<&State>) -> Option<Self> {
        let Ok(resource) = registration.get_resource() else { return Some(Self::Unservable) };
        if resource.replica.lock_filter().get_position().is_some() {
            return None;
        }
        Some(match state.and_then(|state| state.resources.get(name)) {
            None => Self::NotReplicated,
            Some(stored) if stored.key_id.is_none() => Self::UnreadableByLeader,
            Some(stored) if stored.key_id != Some(resource.replica.key_id) => Self::KeyMismatch,
            Some(stored) if stored.generation.is_some() => Self::Loading,
            Some(ResourceState { build: Some(build), .. })
                if build.failure.is_some() && !build.is_delayed =>
            {
                Self::BuildFailed
            }
            Some(_) => Self::Building,
        })
    }
}

/// Readiness is latched: an invalidated filter is missing on every origin, and rows are served without it.
pub struct Readiness {
    registry: Arc<ArcSwap<Registry>>,
    barrier: Arc<ReadBarrier>,
    client: Arc<StoreClient>,
    has_been_ready: AtomicBool,
    is_stopping: AtomicBool,
}

impl Readiness {
    pub fn new(
        registry: Arc<ArcSwap<Registry>>,
        barrier: Arc<ReadBarrier>,
        client: Arc<StoreClient>,
    ) -> Self {
        Self {
            registry,
            barrier,
            client,
            has_been_ready: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
        }
    }

    /// Fails with the reason if the origin is stopping or has never been ready.
    pub fn ensure_ready(&self) -> Result<(), String> {
        if self.is_stopping.load(Ordering::Relaxed) {
            return Err("the origin is stopping".to_owned());
        }
        self.update_latch();
        if self.has_been_ready.load(Ordering::Relaxed) { Ok(()) } else { self.ensure_replicas_loaded() }
    }

    /// Sets `has_been_ready` if the origin is ready now.
    pub(super) fn update_latch(&self) {
        if !self.has_been_ready.load(Ordering::Relaxed) && self.ensure_replicas_loaded().is_ok() {
            self.has_been_ready.store(true, Ordering::Relaxed);
        }
    }

    fn ensure_replicas_loaded(&self) -> Result<(), String> {
        // No filter will come soon, and the rows can be served without one.
        if self.client.get_connection().is_err() {
            return Ok(());
        }
        let state = self.barrier.get_state();
        for (name, registration) in self.registry.load().iter() {
            match MissingReplica::diagnose(name, registration, state.as_deref()) {
                // A mismatch lasts until a rollout reaches the leader, so it must not block the rollout.
                None | Some(MissingReplica::KeyMismatch) => {}
                // One resource's fault must not keep traffic from the others.
                Some(
                    MissingReplica::Unservable
                    | MissingReplica::UnreadableByLeader
                    | MissingReplica::BuildFailed,
                ) => {}
                Some(reason) => return Err(format!("`{name}` has no filter yet: {reason}")),
            }
        }
        Ok(())
    }

    pub fn mark_stopping(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }
}
