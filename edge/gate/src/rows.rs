//! The edge's decision on a request for rows.

use std::time::Duration;

use nullgate_shared::admission::{AdmissionError, ReadRequest};
use nullgate_shared::layer::Layer;
use nullgate_shared::limit::Client;
use nullgate_shared::problem::Problem;
use nullgate_shared::replica::Arrival;
use nullgate_shared::target::Keys;

use crate::request::Request;
use crate::state::{Gate, LookupResult};

#[derive(Debug)]
pub enum Decision {
    Refuse(Problem),
    /// No key of the batch has a row. Contains the key count.
    AllAbsent(usize),
    /// Retry the decision after this delay, with the same `Arrival`.
    Wait(Duration, Arrival),
    Forward,
}

impl Gate {
    /// `waited` is `Some` when the request is retried after a `Wait`, and so has been charged already.
    pub fn decide_and_count(
        &mut self,
        request: &Request,
        waited: Option<Arrival>,
        now: Duration,
    ) -> Decision {
        let client = self.identify_client(request);
        let request = ReadRequest::new(request.method, request.target);
        let (resource, cost) = (request.get_resource_name(), request.get_cost());
        let decision = self.decide(request, &client, waited, now).unwrap_or_else(Decision::Refuse);
        if waited.is_none() {
            self.schedule.count_request();
        }
        let (layer, answers) = match &decision {
            Decision::AllAbsent(keys) => (Layer::Filter, *keys as u32),
            Decision::Refuse(problem) => (problem.layer, 1),
            Decision::Wait(..) => return decision,
            Decision::Forward => {
                if let (None, Some(policy_state)) = (waited, &mut self.policy_state) {
                    policy_state.limiter.delegate_report(&client, cost, now);
                }
                return decision;
            }
        };
        self.count_answers(resource, layer, answers);
        self.top.count_request(client.network, layer == Layer::Limit);
        if waited.is_none() {
            self.schedule_report(layer != Layer::Limit);
        }
        decision
    }

    /// Counts a refusal that was decided outside the gate.
    pub fn count_refusal(&mut self, request: &Request, layer: Layer) {
        self.count_answers(ReadRequest::new(request.method, request.target).get_resource_name(), layer, 1);
        self.top.count_request(request.parse_address().into(), layer == Layer::Limit);
    }

    /// Whether [`Self::record_response`] uses responses from `layer`. If not, the request need not be
    /// re-read.
    pub fn uses_responses_from(layer: Layer) -> bool {
        matches!(layer, Layer::Filter | Layer::Limit)
    }

    /// Updates the miss and rate-limit counts from the origin's response to a forwarded request.
    pub fn record_response(&mut self, request: &Request, layer: Layer, arrived_at: Duration, now: Duration) {
        let (client, request) =
            (self.identify_client(request), ReadRequest::new(request.method, request.target));
        match (layer, &mut self.policy_state) {
            (Layer::Filter, _) => self.count_miss(request.get_resource_name(), now),
            (Layer::Limit, Some(policy_state)) => {
                policy_state.limiter.refund(&client, request.get_cost(), arrived_at)
            }
            _ => {}
        }
    }

    fn decide(
        &mut self,
        request: ReadRequest,
        client: &Client,
        waited: Option<Arrival>,
        now: Duration,
    ) -> Result<Decision, Problem> {
        let name = request.get_resource_name();
        let may_have_cors = self.get_policy().is_none_or(|policy| policy.cors.is_enabled());
        let policy =
            self.resources.get(name).map(|resource| &resource.policy).filter(|policy| policy.is_public);
        let limiter = self
            .policy_state
            .as_mut()
            .map(|policy_state| &mut policy_state.limiter)
            .filter(|_| waited.is_none());
        let charge = |cost| limiter.map_or(Ok(()), |limiter| limiter.admit(client, cost, now));
        let keys = match request.admit(charge, policy.map(|policy| &policy.rule)) {
            Ok(keys) => keys,
            // The origin may have gained a resource since the policy was fetched.
            Err(AdmissionError::UnknownResource) => return Ok(Decision::Forward),
            Err(AdmissionError::WrongMethod { may_be_preflight: true }) if may_have_cors => {
                return Ok(Decision::Forward);
            }
            Err(AdmissionError::BadKey(_)) if self.is_policy_expired(now) => return Ok(Decision::Forward),
            Err(failure) => return Err(failure.into()),
        };
        match self.query_replica(name, keys.get_candidates(), waited, now) {
            // The origin filters a batch again, so its absent keys need not be removed.
            LookupResult::Maybe | LookupResult::Unknown => Ok(Decision::Forward),
            LookupResult::Wait(delay, arrival) => Ok(Decision::Wait(delay, arrival)),
            LookupResult::AllAbsent => {
                self.count_miss(name, now);
                self.record_misses(client, name, keys.get_requested(), now);
                keys.check_missing(&self.resources[name].policy.rule, |_| true)?;
                match keys {
                    Keys::One(_) => Err(Problem::row_not_found(Layer::Filter)),
                    Keys::Batch(_) => Ok(Decision::AllAbsent(keys.get_requested().len())),
                }
            }
        }
    }
}
