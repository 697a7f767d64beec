//! Diagnosing which of MySQL, the store and the leader is at fault.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::exclusion::Exclusion;
use super::followed_source::FollowedSource;
use super::registry::Registry;
use super::status::{Fault, LeaderLocation};
use crate::replica::Stage;

pub struct ServerFaults {
    pub(super) registry: Arc<ArcSwap<Registry>>,
    pub(super) followed: FollowedSource,
    pub(super) exclusion: Option<Arc<Exclusion>>,
}

impl ServerFaults {
    /// A leader needs both MySQL and the store, so it is reported only while they are available.
    pub fn list_faults(&self) -> Vec<Fault> {
        let FollowedSource { replicator, barrier, client, .. } = &self.followed;
        if let Err(conflict) = client.store.ensure_namespace_owned() {
            return vec![Fault::new("Another deployment owns this `redis_namespace`", conflict.to_string())];
        }
        if let Some(Err(conflict)) = self.exclusion.as_deref().map(Exclusion::ensure_no_conflict) {
            return vec![Fault::new("Another origin conflicts, so writes are refused", conflict.to_string())];
        }
        let mut faults = Vec::new();
        if client.get_connection().is_err() || !self.registry.load().context.is_store_reachable() {
            faults.push(Fault::new("Redis is down", "it does not answer, so every row is read from MySQL"));
        }
        let failure = barrier.health.get_failure();
        if let Some(failure) = failure.as_ref().filter(|failure| failure.stage == Stage::Mysql) {
            faults.push(Fault::new("MySQL is down or can't be followed", &failure.detail));
        }
        if !faults.is_empty() {
            return faults;
        }
        if !barrier.health.is_leader_alive() {
            let detail = replicator.get_last_failure().map_or_else(
                || "the log of the origin that holds the lock says why".to_owned(),
                |failure| format!("this origin tried: {failure}"),
            );
            return vec![Fault::new("No leader is active", detail)];
        }
        Vec::from_iter(failure.map(|failure| match failure.stage {
            Stage::Leader => Fault::new("The leader is behind MySQL", &failure.detail),
            Stage::Mysql | Stage::Journal => Fault::new("This origin is behind the leader", &failure.detail),
        }))
    }

    pub fn locate_leader(&self) -> LeaderLocation {
        match (self.followed.barrier.health.is_leader_alive(), self.followed.replicator.is_leader()) {
            (false, _) => LeaderLocation::Nowhere,
            (true, true) => LeaderLocation::Here,
            (true, false) => LeaderLocation::Elsewhere,
        }
    }
}
