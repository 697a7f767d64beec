//! A read from admission to its answers, including its metrics.

use std::net::IpAddr;
use std::sync::Arc;

use http::{HeaderMap, HeaderValue};
use nullgate_shared::admission::{AdmissionError, ReadRequest};
use nullgate_shared::key::Key;
use nullgate_shared::layer::{Hop, Layer};
use nullgate_shared::limit::Client;
use nullgate_shared::problem::Problem;
use nullgate_shared::replica::Arrival;
use nullgate_shared::target::Keys;
use nullgate_shared::top::TopLists;

use super::limiter::FleetLimiter;
use super::registry::{Registration, Registry};
use super::traffic::TopCounter;
use crate::base::clock;
use crate::lookup::{Answer, Freshness, Lookup, Reservation, Resource};
use crate::model::cache::LookupKind;
use crate::replica::ReadBarrier;
use crate::telemetry::metrics::{AnswerCounters, Metrics};

#[derive(Clone, Copy)]
pub enum Caller {
    Public(Client),
    /// The edge has already counted this request, but not its misses.
    Counted(Client),
    Internal(Client, Freshness),
}

impl Caller {
    fn get_client(&self) -> &Client {
        let (Self::Public(client) | Self::Counted(client) | Self::Internal(client, _)) = self;
        client
    }
}

/// A request's keys, and the answer to each.
pub struct ReadResult {
    pub keys: Keys,
    pub answers: Vec<Answer>,
    /// The byte budget reserved for the body of a batch, which copies the rows.
    pub reservation: Reservation,
    /// The resource's `cache_control`. `None` if a key has no row, since an HTTP cache would hide that row once it
    /// exists.
    pub cache_control: Option<HeaderValue>,
}

pub struct ReadService {
    pub(super) registry: Arc<Registry>,
    barrier: Arc<ReadBarrier>,
    limiter: Arc<FleetLimiter>,
    top: Arc<TopCounter>,
    metrics: Arc<Metrics>,
}

impl ReadService {
    pub fn new(
        registry: Arc<Registry>,
        barrier: Arc<ReadBarrier>,
        limiter: Arc<FleetLimiter>,
        top: Arc<TopCounter>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self { registry, barrier, limiter, top, metrics }
    }

    /// The client that a request from `address` is rate limited as.
    pub fn identify_client(&self, address: IpAddr, headers: &HeaderMap) -> Client {
        let limits = &self.limiter.limits;
        let user = limits.per_user.as_ref().and_then(|limit| headers.get(&limit.header));
        Client::new(&limits.allow, address, user.map(HeaderValue::as_bytes))
    }

    /// Charges `cost` to a public caller's rate limit. Other callers are not charged.
    pub fn charge_rate_limit(&self, caller: Caller, cost: u32) -> Result<(), Problem> {
        if let Caller::Public(client) = &caller { self.limiter.admit(client, cost) } else { Ok(()) }
    }

    pub fn count_request(&self, caller: Caller, was_limited: bool) {
        self.top.lock_thread_tracker().count_request(caller.get_client().network, was_limited);
    }

    /// Adds `request_count` requests of an internal caller to the top lists.
    pub fn count_requests(&self, peer: IpAddr, request_count: u64) {
        self.top.lock_thread_tracker().count_requests(peer.into(), request_count);
    }

    /// Records `absent_keys` in the top lists and the limiter, and returns their number.
    pub(super) fn record_misses<'a>(
        &self,
        caller: Caller,
        resource: &str,
        absent_keys: impl IntoIterator<Item = &'a Key>,
    ) -> u32 {
        let client = caller.get_client();
        let misses = self.top.lock_thread_tracker().count_misses(client.network, resource, absent_keys);
        self.limiter.record_misses(client, misses);
        misses
    }

    pub fn get_arrival(&self) -> Arrival {
        self.barrier.get_arrival()
    }

    /// Returns whether the cache reflects every commit that was acknowledged before `arrival`.
    pub async fn wait_for_barrier(&self, arrival: Arrival) -> bool {
        self.barrier.wait_for_urgent_round(arrival).await
    }

    pub(super) fn build_lookup<'a>(
        &'a self,
        resource: &'a Resource,
        caller: Caller,
        arrival: Arrival,
    ) -> Lookup<'a> {
        let (freshness, is_urgent) = match caller {
            Caller::Internal(_, freshness) => (freshness, true),
            Caller::Public(_) | Caller::Counted(_) => (Freshness::Default, false),
        };
        Lookup { barrier: &self.barrier, resource, arrival, freshness, is_urgent }
    }

    /// Admits and answers `request`. Also returns the deepest layer among the answers.
    pub async fn read_rows(
        &self,
        request: ReadRequest<'_>,
        caller: Caller,
    ) -> Result<(ReadResult, Layer), Problem> {
        let arrival = self.get_arrival();
        let is_internal = matches!(caller, Caller::Internal(..));
        let registration = self
            .registry
            .get(request.get_resource_name())
            .filter(|registration| is_internal || registration.config.serves_rows_publicly());
        let outcome = self.resolve_read(request, registration, caller, arrival).await;
        let layer = match &outcome {
            Ok(found) => {
                self.count_answers(registration, found.answers.iter().map(|answer| answer.layer), arrival)
            }
            Err(problem) => self.count_answers(registration, [problem.layer], arrival),
        };
        self.count_request(caller, layer == Layer::Limit);
        outcome.map(|found| (found, layer))
    }

    async fn resolve_read(
        &self,
        request: ReadRequest<'_>,
        registration: Option<&Registration>,
        caller: Caller,
        arrival: Arrival,
    ) -> Result<ReadResult, Problem> {
        if registration.is_some_and(|registration| !registration.config.serves_rows()) {
            return Err(Problem::rows_not_served(request.get_resource_name()));
        }
        let resource = registration.ok_or(Problem::NO_ROUTE).and_then(Registration::get_resource);
        let rule = resource.as_ref().ok().map(|resource| resource.get_rule());
        let (keys, resource) = match request.admit(|cost| self.charge_rate_limit(caller, cost), rule) {
            Ok(keys) => (keys, resource?),
            Err(AdmissionError::UnknownResource) => return Err(resource.err().unwrap_or(Problem::NO_ROUTE)),
            Err(other) => return Err(other.into()),
        };
        let lookup = self.build_lookup(&resource, caller, arrival);
        let mut answers = lookup.look_up_keys(LookupKind::Row, keys.get_candidates()).await?;
        let absent_keys =
            keys.get_requested().iter().zip(&answers).filter(|(_, answer)| answer.row.is_none());
        let misses = self.record_misses(caller, resource.get_name(), absent_keys.map(|(key, _)| key));
        keys.check_missing(resource.get_rule(), |index| answers[index].row.is_none())?;
        answers.truncate(keys.get_requested().len());
        let reservation = match keys {
            Keys::One(_) => Reservation::default(),
            Keys::Batch(_) => {
                resource.reserve(answers.iter().flat_map(|answer| &answer.row).map(|row| row.len()).sum())?
            }
        };
        let cache_control = registration
            .filter(|_| misses == 0)
            .and_then(|registration| registration.config.cache_control.clone());
        Ok(ReadResult { keys, answers, reservation, cache_control })
    }

    /// Counts an answer for each of `layers`, and returns the deepest of them.
    pub(super) fn count_answers(
        &self,
        registration: Option<&Registration>,
        layers: impl IntoIterator<Item = Layer>,
        arrival: Arrival,
    ) -> Layer {
        // Summed first, since every thread shares the counters.
        let mut counts = [0; Layer::ALL.len()];
        for layer in layers {
            counts[layer as usize] += 1;
        }
        let (counters, mut deepest) = (self.get_counters(registration), Layer::Filter);
        for (layer, count) in Layer::ALL.into_iter().zip(counts).filter(|(_, count)| *count > 0) {
            counters.get_counter(Hop::Origin, layer).inc_by(count);
            deepest = layer;
        }
        self.metrics.observe_read(deepest, clock::get_monotonic_time() - arrival.at);
        deepest
    }

    /// Adds `answers` that the edge gave from `layer` to the metrics of `resource`.
    pub fn record_edge_count(&self, resource: &str, layer: Layer, answers: u64) {
        self.get_counters(self.registry.get(resource)).get_counter(Hop::Edge, layer).inc_by(answers);
    }

    pub fn merge_edge_top_lists(&self, lists: &TopLists) {
        self.top.lock_thread_tracker().merge(lists);
    }

    fn get_counters<'a>(&'a self, registration: Option<&'a Registration>) -> &'a AnswerCounters {
        registration.map_or(&self.metrics.unrouted, |registration| &registration.metrics.answers)
    }
}
