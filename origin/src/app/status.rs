//! The origin's status, for `/status`, the status page, the gauges and `nullgate status`.

use std::collections::BTreeMap;
use std::fmt;

use nullgate_shared::filter::FilterKind;
use nullgate_shared::guard::{Guard, Guards, Outcome};
use nullgate_shared::journal::Id;
use nullgate_shared::layer::{Hop, Layer};
use serde::{Deserialize, Serialize};

use crate::model::audit::AuditReport;
use crate::model::backing::Backing;
use crate::model::state::BuildProgress;
use crate::store::StoreKind;
use crate::telemetry::metrics::Metrics;

/// Answers since the origin started, by hop and layer.
pub type AnswerCounts = BTreeMap<String, BTreeMap<Layer, u64>>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub uptime_seconds: f64,
    /// Whether there are no faults.
    pub healthy: bool,
    pub faults: Vec<Fault>,
    #[serde(default)]
    pub store: StoreKind,
    #[serde(rename = "is_keeper")]
    pub is_leader: bool,
    #[serde(rename = "keeper")]
    pub leader: LeaderLocation,
    pub lag_seconds: f64,
    pub unrouted: AnswerCounts,
    pub resources: Vec<ResourceStatus>,
    pub guards: Vec<GuardStatus>,
    /// Checks that were skipped because the proxy is misconfigured.
    pub ignored_checks: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Fault {
    /// It contains no host name, so it is safe to show without a token.
    pub cause: String,
    pub detail: String,
}

impl Fault {
    pub fn new(cause: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { cause: cause.into(), detail: detail.into() }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.cause, self.detail)
    }
}

/// Where the active leader is, as observed by this origin.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeaderLocation {
    Here,
    Elsewhere,
    Nowhere,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GuardStatus {
    pub template: String,
    pub resource: String,
    pub is_observing: bool,
    /// Since the origin started, by hop and outcome.
    pub requests: BTreeMap<String, BTreeMap<Outcome, u64>>,
}

impl GuardStatus {
    pub fn list_all(guards: &Guards, metrics: &Metrics) -> Vec<Self> {
        let build_status = |guard: &Guard| {
            let requests = metrics.get_guard_counters(guard);
            let count_by_outcome =
                |hop| Outcome::ALL.map(|outcome| (outcome, requests.get_counter(hop, outcome).get())).into();
            Self {
                template: guard.template.clone(),
                resource: guard.resource.clone(),
                is_observing: guards.get_settings().observe,
                requests: Hop::ALL.map(|hop| (hop.name().to_owned(), count_by_outcome(hop))).into(),
            }
        };
        guards.policy().guards.iter().map(build_status).collect()
    }

    /// Adds the requests that another origin has counted for the same guard.
    pub fn merge_counts(&mut self, other: &Self) {
        for (hop, outcomes) in &other.requests {
            for (outcome, requests) in outcomes {
                *self.requests.entry(hop.clone()).or_default().entry(*outcome).or_default() += requests;
            }
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ResourceStatus {
    pub name: String,
    pub protected: bool,
    /// Why this origin has no replica of the resource's filter.
    pub why_no_filter: Option<String>,
    /// Why the table can't be served.
    pub refusal: Option<String>,
    pub filter: Option<FilterStatus>,
    pub build: Option<BuildProgress>,
    pub builds_finished: u64,
    #[serde(default)]
    pub audit: AuditReport,
    pub answers: AnswerCounts,
    pub table_reads: u64,
    pub false_positives: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FilterStatus {
    pub kind: FilterKind,
    pub store: Backing,
    pub generation: Id,
    pub keys: u64,
    pub fill: f64,
    pub snapshot_bytes: u64,
    pub snapshot_age_seconds: u64,
    pub edge: EdgeAvailability,
    /// The size of the snapshot that an isolate loads.
    pub edge_bytes: Option<u64>,
}

/// Whether the edge loads a resource's snapshot, or why not.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EdgeAvailability {
    Fits,
    TooLarge,
    Private,
}
