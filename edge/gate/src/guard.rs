//! The edge's decision on a request for a guarded application.

use std::time::Duration;

use nullgate_shared::guard::{GuardMatch, Guards, Outcome};
use nullgate_shared::layer::Layer;
use nullgate_shared::limit::Client;
use nullgate_shared::problem::Problem;
use nullgate_shared::replica::Arrival;

use crate::request::Request;
use crate::state::{Gate, LookupResult};

#[derive(Debug)]
pub enum GuardDecision {
    Pass,
    /// Forward the request, and count a disagreement for this template if the application serves it.
    Observe(String),
    Refuse(Problem),
    /// Retry the decision after this delay, with the same `Arrival`.
    Wait(Duration, Arrival),
}

impl Gate {
    /// `waited` is `Some` when the request is retried after a `Wait`, and so has been charged already.
    /// Counts the outcome, and may request a sync.
    pub fn decide_guarded(
        &mut self,
        request: &Request,
        waited: Option<Arrival>,
        now: Duration,
    ) -> GuardDecision {
        if waited.is_none() {
            self.schedule.count_request();
        }
        // Forwarded requests bypass the origin, so nothing is checked until the first sync fetches the
        // policy.
        if self.schedule.get_started_count() == 0 {
            self.schedule_report(false);
        }
        let guards = self.guards.clone();
        let Some(guarded) = guards.find(request.method, request.target) else { return GuardDecision::Pass };
        let (guard, settings) = (guards.get_guard(&guarded), guards.get_settings());
        let client = if settings.rate_limit {
            self.identify_client(request)
        } else {
            Client::unlimited(request.parse_address())
        };

        let (outcome, decision) = match self.look_up_keys(&guards, &guarded, &client, waited, now) {
            Ok(LookupResult::Wait(delay, arrival)) => return GuardDecision::Wait(delay, arrival),
            Ok(LookupResult::Maybe) => (Outcome::Passed, GuardDecision::Pass),
            Ok(_) => (Outcome::Unsure, GuardDecision::Pass),
            Err(_) if self.is_policy_expired(now) => (Outcome::Unsure, GuardDecision::Pass),
            Err(_) if settings.observe => {
                (Outcome::WouldRefuse, GuardDecision::Observe(guard.template.clone()))
            }
            Err(refusal) => {
                self.count_answers(&guard.resource, refusal.layer, 1);
                (Outcome::Refused, GuardDecision::Refuse(refusal))
            }
        };
        self.guard_counts[guarded.index][outcome as usize] += 1;
        let is_limited = matches!(&decision, GuardDecision::Refuse(problem) if problem.layer == Layer::Limit);
        self.top.count_request(client.network, is_limited);
        if waited.is_none() && (settings.rate_limit || outcome == Outcome::Refused) {
            self.schedule_report(!is_limited);
        }
        decision
    }

    /// Returns `Err` with the refusal if the request is rate-limited, malformed or has only absent keys.
    /// Charges the rate limit unless `waited` is `Some`, counts misses, and may request a sync.
    fn look_up_keys(
        &mut self,
        guards: &Guards,
        guarded: &GuardMatch,
        client: &Client,
        waited: Option<Arrival>,
        now: Duration,
    ) -> Result<LookupResult, Problem> {
        let name = &guards.get_guard(guarded).resource;
        let limiter = self
            .policy_state
            .as_mut()
            .map(|policy_state| &mut policy_state.limiter)
            .filter(|_| waited.is_none());
        let charge = || limiter.map_or(Ok(()), |limiter| limiter.admit(client, 1, now));
        let keys =
            guards.admit(guarded, charge, self.resources.get(name).map(|resource| &resource.policy.rule))?;
        let Some(keys) = keys else { return Ok(LookupResult::Unknown) };
        let result = self.query_replica(name, &keys, waited, now);
        // The application's response need not reveal an absent key, so `Unknown` also counts as a miss.
        if matches!(result, LookupResult::AllAbsent | LookupResult::Unknown) {
            self.count_miss(name, now);
        }
        if let LookupResult::AllAbsent = result {
            self.record_misses(client, name, &keys[..1], now);
            return Err(Problem::row_not_found(Layer::Filter));
        }
        Ok(result)
    }

    pub fn count_disagreement(&mut self, template: &str) {
        if let Some(index) = self.guards.find_index(template) {
            self.guard_counts[index][Outcome::Disagreed as usize] += 1;
            self.schedule_report(false);
        }
    }
}
