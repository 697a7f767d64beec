//! The origin's decision on a guarded request to the user's application.

use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderMap;
use nullgate_shared::guard::{GuardMatch, Guards, Outcome};
use nullgate_shared::layer::{Hop, Layer};
use nullgate_shared::limit::Client;
use nullgate_shared::problem::Problem;

use super::reads::{Caller, ReadService};
use super::registry::{Registration, Registry};
use crate::model::cache::LookupKind;
use crate::telemetry::metrics::{GuardCounters, Metrics};

pub struct GuardService {
    pub guards: Arc<Guards>,
    /// The counters of each guard, by its index.
    requests: Vec<GuardCounters>,
    registry: Arc<Registry>,
    reads: Arc<ReadService>,
}

impl GuardService {
    pub fn new(
        guards: Arc<Guards>,
        registry: Arc<Registry>,
        reads: Arc<ReadService>,
        metrics: &Metrics,
    ) -> Self {
        let requests = guards.policy().guards.iter().map(|guard| metrics.get_guard_counters(guard)).collect();
        Self { guards, requests, registry, reads }
    }

    /// Returns the refusal, or `None` to forward the request. `get_client_address` is called only if a guard
    /// matches.
    pub async fn check_request(
        &self,
        method: &str,
        target: &str,
        get_client_address: impl FnOnce() -> IpAddr,
        headers: &HeaderMap,
    ) -> Option<Problem> {
        let guard_match = self.guards.find(method, target)?;
        let settings = self.guards.get_settings();
        let address = get_client_address();
        let caller = Caller::Public(if settings.rate_limit {
            self.reads.identify_client(address, headers)
        } else {
            Client::unlimited(address)
        });
        let registration = self.registry.get(&self.guards.get_guard(&guard_match).resource)?;
        let decision = self.decide_outcome(&guard_match, registration, caller).await;

        let outcome = decision.as_ref().copied().unwrap_or(settings.get_refusal_outcome());
        self.count_outcome(guard_match.index, Hop::Origin, outcome, 1);
        let refusal = decision.err().filter(|_| !settings.observe);
        self.reads
            .count_request(caller, refusal.as_ref().is_some_and(|refusal| refusal.layer == Layer::Limit));
        refusal
    }

    /// Returns the outcome of a request to forward, or its refusal as the error. A failed lookup never refuses.
    async fn decide_outcome(
        &self,
        guard_match: &GuardMatch<'_>,
        registration: &Registration,
        caller: Caller,
    ) -> Result<Outcome, Problem> {
        let arrival = self.reads.get_arrival();
        // In observe mode nothing is refused, so nothing counts as a layer's answer.
        let count_answer = |layer| {
            if !self.guards.get_settings().observe {
                self.reads.count_answers(Some(registration), [layer], arrival);
            }
        };
        let resource = registration.get_resource().ok();
        let rule = resource.as_ref().map(|resource| resource.get_rule());
        let admitted = self.guards.admit(guard_match, || self.reads.charge_rate_limit(caller, 1), rule);
        let keys = admitted.inspect_err(|refusal| count_answer(refusal.layer))?;
        let (Some(resource), Some(keys)) = (resource, keys) else { return Ok(Outcome::Unsure) };

        let lookup = self.reads.build_lookup(&resource, caller, arrival);
        let Ok(answers) = lookup.look_up_keys(LookupKind::Existence, &keys).await else {
            return Ok(Outcome::Unsure);
        };
        // The request counts once: by a candidate key that has a row, or else by the deepest layer queried.
        let deciding_answer = answers.iter().max_by_key(|answer| (answer.row.is_some(), answer.layer));
        let Some(answer) = deciding_answer else { return Ok(Outcome::Unsure) };
        count_answer(answer.layer);
        if answer.row.is_some() {
            return Ok(Outcome::Passed);
        }
        self.reads.record_misses(caller, resource.get_name(), &keys[..1]);
        Err(Problem::row_not_found(answer.layer))
    }

    /// Adds the edge's `requests` to the guard `template`. An unknown one is ignored, since the edge may have got
    /// its guards from another origin.
    pub fn record_edge_count(&self, template: &str, outcome: Outcome, requests: u64) {
        if let Some(index) = self.guards.find_index(template) {
            self.count_outcome(index, Hop::Edge, outcome, requests);
        }
    }

    fn count_outcome(&self, guard_index: usize, hop: Hop, outcome: Outcome, requests: u64) {
        self.requests[guard_index].get_counter(hop, outcome).inc_by(requests);
        let is_passed_on = match outcome {
            Outcome::Passed => hop == Hop::Edge || self.guards.get_settings().observe,
            Outcome::Unsure | Outcome::WouldRefuse => true,
            Outcome::Refused | Outcome::Disagreed => false,
        };
        if is_passed_on
            && let Some(Registration { metrics, .. }) =
                self.registry.get(&self.guards.policy().guards[guard_index].resource)
        {
            metrics.passed_on.inc_by(requests);
            if outcome == Outcome::WouldRefuse {
                metrics.would_refuse.inc_by(requests);
            }
        }
    }
}
