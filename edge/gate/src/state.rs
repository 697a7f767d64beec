//! An isolate's policy, filter replicas and counters, and how a sync updates them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use nullgate_shared::guard::{Guards, Outcome};
use nullgate_shared::journal::Id;
use nullgate_shared::key::Key;
use nullgate_shared::layer::Layer;
use nullgate_shared::limit::{Client, Limiter};
use nullgate_shared::pacer::REFRESH_INTERVAL;
use nullgate_shared::protocol::{EDGE_BUDGET_BYTES, Policy, ReplicaUpdate, SyncReply, SyncRequest};
use nullgate_shared::replica::{Arrival, BarrierRound, Membership};
use nullgate_shared::top::TopTracker;

use crate::request::Request;
use crate::resource::EdgeResource;
use crate::schedule::SyncSchedule;
use crate::snapshot_download::Claim;

/// An older policy may have a narrower key range than the origin's, so it is not used to refuse keys.
pub(crate) const POLICY_TTL: Duration = Duration::from_secs(10);

/// The number of top clients, and of most-missed keys, in one sync request.
const REPORTED_TOP_COUNT: usize = 8;

/// The result of looking up a request's keys in a filter replica.
pub(crate) enum LookupResult {
    /// At least one key may have a row.
    Maybe,
    AllAbsent,
    /// Retry the lookup after this delay, with the same `Arrival`.
    Wait(Duration, Arrival),
    /// There is no filter, or no sync will finish in time.
    Unknown,
}

pub(crate) struct PolicyState {
    version: Id,
    policy: Policy,
    pub(crate) limiter: Limiter,
    confirmed_at: Duration,
}

pub struct Gate {
    seed: u64,
    /// `None` until the first successful sync.
    pub(crate) policy_state: Option<PolicyState>,
    pub(crate) resources: BTreeMap<String, EdgeResource>,
    unrouted_answers: [u64; Layer::ALL.len()],
    pub guards: Arc<Guards>,
    /// Each guard's request counts by outcome since the last sync.
    pub(crate) guard_counts: Vec<[u64; Outcome::ALL.len()]>,
    pub(crate) top: TopTracker,
    pub schedule: SyncSchedule,
}

impl Gate {
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            policy_state: None,
            resources: BTreeMap::new(),
            unrouted_answers: Default::default(),
            guards: Arc::default(),
            guard_counts: Vec::new(),
            top: TopTracker::new(seed),
            schedule: SyncSchedule::new(),
        }
    }

    /// `waited` is `Some` when the request is retried after a `Wait`.
    /// Requests a sync the first time that it returns `Wait` for a request.
    pub(crate) fn query_replica(
        &mut self,
        resource: &str,
        keys: &[Key],
        waited: Option<Arrival>,
        now: Duration,
    ) -> LookupResult {
        let Some(resource) = self.resources.get_mut(resource) else { return LookupResult::Unknown };
        let arrival =
            waited.unwrap_or(Arrival { rounds_started: self.schedule.get_started_count(), at: now });
        let mut is_fresh = true;
        for key in keys {
            match resource.replica.check_membership(key, arrival, resource.policy.max_staleness) {
                Membership::Maybe => return LookupResult::Maybe,
                Membership::Unknown => is_fresh = false,
                Membership::Absent => {}
            }
        }
        if is_fresh {
            return LookupResult::AllAbsent;
        }
        if !resource.can_become_fresh(now) {
            return LookupResult::Unknown;
        }
        let Some(delay) = self.schedule.get_wait_delay(arrival, now) else { return LookupResult::Unknown };
        if waited.is_none() {
            self.schedule.request_sync(keys.len() as u32);
        }
        LookupResult::Wait(delay, arrival)
    }

    /// Counts a request that a filter refused, or might have refused.
    /// During a flood, this also enables the filter and may request a sync.
    pub(crate) fn count_miss(&mut self, resource: &str, now: Duration) {
        let Some(resource) = self.resources.get_mut(resource) else { return };
        let was_disabled = !resource.flood_detector.is_filter_enabled(now);
        resource.flood_detector.count_miss(now);
        if !resource.flood_detector.is_flood(now) {
            return;
        }
        if let Some(download) = &mut resource.download {
            download.count_flood_miss();
        }
        if was_disabled {
            resource.is_at_head = false;
            self.schedule.mark_behind();
        } else if !resource.is_at_head && resource.replica.get_position().is_some() {
            self.schedule.request_sync(1);
        }
    }

    /// Schedules a report of a request that was not forwarded to the origin and triggered no sync.
    pub(crate) fn schedule_report(&mut self, was_charged: bool) {
        let urgent =
            self.policy_state.as_ref().filter(|policy_state| was_charged && policy_state.limiter.is_urgent());
        let delay = urgent
            .map_or(REFRESH_INTERVAL, |policy_state| policy_state.policy.limits.get_exchange_interval());
        self.schedule.request_report(delay);
    }

    /// Returns the policy, unless it is older than `POLICY_TTL`.
    pub fn get_unexpired_policy(&self, now: Duration) -> Option<&Policy> {
        self.get_policy().filter(|_| !self.is_policy_expired(now))
    }

    /// `false` while there is no policy, before the first successful sync.
    pub(crate) fn is_policy_expired(&self, now: Duration) -> bool {
        self.policy_state.as_ref().is_some_and(|policy_state| now > policy_state.confirmed_at + POLICY_TTL)
    }

    pub fn get_policy_version(&self) -> Option<Id> {
        self.policy_state.as_ref().map(|policy_state| policy_state.version)
    }

    pub fn get_policy(&self) -> Option<&Policy> {
        self.policy_state.as_ref().map(|policy_state| &policy_state.policy)
    }

    pub fn identify_client(&self, request: &Request) -> Client {
        let limits = self.get_policy().map(|policy| &policy.limits);
        let user = limits.and_then(|limits| (request.header)(&limits.per_user.as_ref()?.header));
        let allow = limits.map_or(&[][..], |limits| &limits.allow);
        Client::new(allow, request.parse_address(), user.as_ref().map(String::as_bytes))
    }

    pub(crate) fn record_misses(&mut self, client: &Client, resource: &str, keys: &[Key], now: Duration) {
        let misses = self.top.count_misses(client.network, resource, keys);
        if let Some(policy_state) = &mut self.policy_state {
            policy_state.limiter.record_misses(client, misses, now);
        }
    }

    pub(crate) fn count_answers(&mut self, resource: &str, layer: Layer, answers: u32) {
        let counts = self
            .resources
            .get_mut(resource)
            .map_or(&mut self.unrouted_answers, |resource| &mut resource.answers);
        counts[layer as usize] += u64::from(answers);
    }

    /// Starts the sync planned for `start`, unless an earlier one has replaced it.
    pub fn begin_sync(&mut self, start: Duration, now: Duration) -> Option<(BarrierRound, SyncRequest)> {
        let round = self.schedule.begin_sync(start, now)?;
        let request = self.take_sync_request(now);
        Some((round, request))
    }

    /// `reply` is `None` if the sync failed.
    pub fn finish_sync(&mut self, round: BarrierRound, reply: Option<SyncReply>, now: Duration) {
        let is_current = self.schedule.finish_sync(round, reply.is_some(), now);
        if let Some(reply) = reply.filter(|_| is_current) {
            self.apply_reply(round, reply, now);
        }
    }

    /// Builds a sync request from the replicas' positions and the counters, which it resets.
    pub(crate) fn take_sync_request(&mut self, now: Duration) -> SyncRequest {
        let mut request = SyncRequest { top: self.top.take(REPORTED_TOP_COUNT), ..SyncRequest::default() };
        let mut counts = vec![("", std::mem::take(&mut self.unrouted_answers))];
        for (name, resource) in &mut self.resources {
            if resource.flood_detector.is_filter_enabled(now) {
                let position = resource.report_position();
                request.replicas.insert(name.clone(), position);
            }
            counts.push((name, resource.answers));
            resource.answers = Default::default();
        }
        for (name, counts) in counts {
            let nonzero = Layer::ALL.into_iter().zip(counts).filter(|(_, count)| *count > 0);
            request.answers.extend(nonzero.map(|(layer, count)| (name.to_owned(), layer, count)));
        }
        for (guard, counts) in self.guards.policy().guards.iter().zip(&mut self.guard_counts) {
            let nonzero = Outcome::ALL.into_iter().zip(*counts).filter(|(_, count)| *count > 0);
            request.guarded.extend(nonzero.map(|(outcome, count)| (guard.template.clone(), outcome, count)));
            *counts = Default::default();
        }
        if let Some(policy_state) = &mut self.policy_state {
            request.policy = Some(policy_state.version);
            request.subject_counts = policy_state.limiter.take_report(now);
        }
        request
    }

    pub(crate) fn apply_reply(&mut self, round: BarrierRound, reply: SyncReply, now: Duration) {
        if let Some(policy) = reply.policy {
            self.set_policy(reply.policy_version, policy);
        }
        let Some(policy_state) = &mut self.policy_state else { return };
        policy_state.confirmed_at = round.started_at;
        policy_state.limiter.merge(&reply.subject_counts, now);

        let (mut updates, mut offers) = (reply.replicas, Vec::new());
        for (name, resource) in &mut self.resources {
            let Some(update) = updates.remove(name) else {
                resource.is_at_head = false;
                continue;
            };
            if matches!(update, ReplicaUpdate::Apply { reaches_head: false, .. })
                && resource.flood_detector.is_flood(now)
            {
                self.schedule.mark_behind();
            }
            let offer = resource.apply_update(round, update);
            offers.extend(offer.map(|offer| (name.clone(), offer)));
        }
        // The free memory is known only now that the replaced filters have been discarded.
        for (name, offer) in offers {
            if offer.get_required_memory() > self.get_free_bytes() {
                // The origin sends no updates for disabled filters, not even a `Discard` when they no longer
                // fit.
                for unused in self
                    .resources
                    .values_mut()
                    .filter(|resource| !resource.flood_detector.is_filter_enabled(now))
                {
                    unused.release_memory();
                }
            }
            let free_bytes = self.get_free_bytes();
            if let Some(resource) = self.resources.get_mut(&name) {
                resource.accept_offer(offer, free_bytes);
            }
        }
    }

    fn get_free_bytes(&self) -> u64 {
        EDGE_BUDGET_BYTES.saturating_sub(self.resources.values().map(EdgeResource::get_footprint).sum())
    }

    /// Returns the work that a request must run after its decision, unless another request has taken it: the
    /// start time of the next sync, and the next snapshot part.
    pub fn take_background_work(
        &mut self,
        has_waited: bool,
        is_still_waiting: bool,
        now: Duration,
    ) -> (Option<Duration>, Option<(String, Claim)>) {
        let has_synced = has_waited && !is_still_waiting;
        let start = if has_synced { self.schedule.plan_next_sync(now) } else { self.schedule.plan_sync(now) };
        let part = if has_waited { None } else { self.claim_part(now) };
        (start, part)
    }

    /// Claims a part of the download with the fewest missing bytes.
    fn claim_part(&mut self, now: Duration) -> Option<(String, Claim)> {
        let loading = self
            .resources
            .iter_mut()
            .filter(|(_, resource)| resource.flood_detector.is_filter_enabled(now))
            .filter_map(|(name, resource)| Some((name, resource.download.as_mut()?)));
        let claimable = loading.filter(|(_, download)| download.can_be_claimed(now));
        let (name, download) = claimable.min_by_key(|(_, download)| download.get_missing_bytes())?;
        let claim = download.claim(now);
        Some((name.clone(), claim))
    }

    /// Returns `None` if `claim` has been superseded or its download was aborted.
    pub fn get_claimed_resource(&mut self, resource: &str, claim: Claim) -> Option<&mut EdgeResource> {
        let resource = self.resources.get_mut(resource)?;
        resource.download.as_ref()?.is_claimed_by(claim).then_some(resource)
    }

    fn set_policy(&mut self, version: Id, policy: Policy) {
        let mut previous = std::mem::take(&mut self.resources);
        for (name, resource_policy) in &policy.resources {
            let reusable = previous.remove(name).filter(|resource| resource.policy == *resource_policy);
            self.resources
                .insert(name.clone(), reusable.unwrap_or_else(|| EdgeResource::new(resource_policy.clone())));
        }
        if policy.guards != *self.guards.policy() {
            // A newer origin may accept templates that this Worker can't parse. The Worker then guards
            // nothing.
            self.guards = Arc::new(Guards::new(policy.guards.clone()).unwrap_or_default());
            self.guard_counts = vec![Default::default(); self.guards.policy().guards.len()];
        }
        let reusable =
            self.policy_state.take().filter(|policy_state| policy_state.policy.limits == policy.limits);
        let limiter = reusable.map_or_else(
            || Limiter::new(policy.limits.clone(), self.seed),
            |policy_state| policy_state.limiter,
        );
        self.policy_state = Some(PolicyState { version, policy, limiter, confirmed_at: Duration::ZERO });
    }
}
