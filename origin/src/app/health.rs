//! Gathering the origin's status from its parts.

use std::sync::Arc;

use nullgate_shared::guard::Guards;
use nullgate_shared::layer::{Hop, Layer};

use super::faults::ServerFaults;
use super::gauges::build_status_metrics;
use super::readiness::{MissingReplica, Readiness};
use super::registry::{Registration, Registry};
use super::status::{
    AnswerCounts, EdgeAvailability, Fault, FilterStatus, GuardStatus, ResourceStatus, Status,
};
use crate::base::clock;
use crate::model::generation::Generation;
use crate::model::state::{ResourceState, State};
use crate::replica::{ReadBarrier, select_edge_snapshots};
use crate::telemetry::metrics::{AnswerCounters, Metrics};

pub struct Health {
    pub(super) registry: Arc<Registry>,
    pub(super) barrier: Arc<ReadBarrier>,
    pub server_faults: Arc<ServerFaults>,
    pub(super) guards: Arc<Guards>,
    pub(super) metrics: Arc<Metrics>,
    pub readiness: Arc<Readiness>,
}

impl Health {
    /// Returns all metrics in the OpenMetrics text format.
    pub fn render_metrics(&self) -> Result<String, std::fmt::Error> {
        self.metrics.render(&build_status_metrics(&self.get_status()))
    }

    /// The server faults, and at most one fault for each resource.
    pub fn list_faults(&self) -> Vec<Fault> {
        let (mut faults, state) = (self.server_faults.list_faults(), self.barrier.get_state());
        let resources = self.registry.iter();
        faults.extend(
            resources.filter_map(|(name, registration)| find_fault(name, registration, state.as_deref())),
        );
        faults
    }

    pub fn get_status(&self) -> Status {
        self.readiness.update_latch();
        let state = self.barrier.get_state();
        let edge_snapshots =
            state.as_ref().map_or_default(|state| select_edge_snapshots(&*self.registry, state));
        let build_resource_status = |(name, registration): (&String, &Registration)| {
            let stored =
                state.as_ref().and_then(|state| state.resources.get(name)).cloned().unwrap_or_default();
            let edge =
                match (registration.config.is_served_at_edge(), edge_snapshots.contains_key(name.as_str())) {
                    (false, _) => EdgeAvailability::Private,
                    (true, false) => EdgeAvailability::TooLarge,
                    (true, true) => EdgeAvailability::Fits,
                };
            let missing_replica = MissingReplica::diagnose(name, registration, state.as_deref());
            ResourceStatus {
                name: name.clone(),
                protected: self.barrier.health.get_failure().is_none() && missing_replica.is_none(),
                why_no_filter: missing_replica.map(|reason| reason.to_string()),
                refusal: registration.get_unservable_reason(),
                filter: stored.generation.map(|generation| build_filter_status(&generation, edge)),
                build: stored.build,
                builds_finished: stored.builds_finished,
                audit: stored.audit.report,
                answers: read_answer_counts(&registration.metrics.answers),
                table_reads: registration.metrics.table_reads.get(),
                false_positives: registration.metrics.false_positives.get(),
            }
        };
        let resources: Vec<_> = self.registry.iter().map(build_resource_status).collect();
        let faults = self.list_faults();
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uptime_seconds: clock::get_monotonic_time().as_secs_f64(),
            healthy: faults.is_empty() && resources.iter().all(|resource| resource.protected),
            faults,
            store: self.server_faults.followed.client.store.kind,
            is_leader: self.server_faults.followed.replicator.is_leader(),
            leader: self.server_faults.locate_leader(),
            lag_seconds: self.barrier.health.get_lag().as_secs_f64(),
            unrouted: read_answer_counts(&self.metrics.unrouted),
            resources,
            guards: GuardStatus::list_all(&self.guards, &self.metrics),
            ignored_checks: self.metrics.ignored_checks.get(),
        }
    }
}

/// The fault of the resource `name` that costs the most protection.
fn find_fault(name: &str, registration: &Registration, state: Option<&State>) -> Option<Fault> {
    let stored = state.and_then(|state| state.resources.get(name));
    let build_failure = stored.and_then(ResourceState::get_build_failure);
    if let Some(reason) = MissingReplica::diagnose(name, registration, state) {
        let detail = registration.get_unservable_reason().or(build_failure.map(str::to_owned));
        return Some(Fault::new(
            format!("`{name}` has no filter"),
            detail.unwrap_or_else(|| reason.to_string()),
        ));
    }
    let rebuild_fault =
        build_failure.map(|failure| Fault::new(format!("`{name}` can't be rebuilt"), failure));
    let snapshot_failure = stored.and_then(|stored| stored.snapshot_failure.as_ref());
    rebuild_fault
        .or(snapshot_failure.map(|failure| Fault::new(format!("`{name}` can't be published"), failure)))
}

fn read_answer_counts(answers: &AnswerCounters) -> AnswerCounts {
    let count_by_layer = |hop| Layer::ALL.map(|layer| (layer, answers.get_counter(hop, layer).get())).into();
    Hop::ALL.map(|hop| (hop.name().to_owned(), count_by_layer(hop))).into()
}

fn build_filter_status(generation: &Generation, edge: EdgeAvailability) -> FilterStatus {
    FilterStatus {
        kind: generation.kind,
        store: generation.backing,
        generation: generation.head.generation,
        keys: generation.count_keys(),
        fill: generation.get_fill_ratio(),
        snapshot_bytes: generation.snapshot.bytes,
        snapshot_age_seconds: clock::get_wall_time().as_secs().saturating_sub(generation.published_at),
        edge,
        edge_bytes: generation.get_edge_snapshot().map(|offer| offer.info.bytes),
    }
}
