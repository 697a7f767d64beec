//! Rate limits: a sliding window per client, counted locally and exchanged in the background.
//!
//! Each request enters the fleet's count once. The origin counts one that an isolate forwards at once, so the limit
//! holds however many isolates a client reaches. The isolate counts any other, and reports it with its next sync or
//! exchange. The origin replies with its totals for the heavy clients, so the store sees only origins.

mod client;
mod exceeded;
mod table;
mod window;

use std::num::NonZeroU32;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::client::{Client, Network, Scope, Subject};
pub use self::exceeded::LimitExceeded;
use self::table::Table;
pub use self::window::TICKS_PER_WINDOW;
use self::window::Window;
use crate::problem::{Problem, ProblemKind};

/// The maximum number of subjects in one exchange.
pub const MAX_EXCHANGE_SUBJECTS: usize = 1024;
/// How many subjects far below their limit are queued for an exchange per tick. This bounds the Redis writes
/// from a flood of addresses, and leaves capacity for the heavy clients.
const LIGHT_SUBJECTS_PER_TICK: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Per address and window.
    pub requests: NonZeroU32,
    pub window: Duration,
    pub per_user: Option<UserLimit>,
    /// Keys without a row, per address and window.
    pub misses: Option<NonZeroU32>,
    /// Addresses that no limit applies to.
    pub allow: Vec<IpNet>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UserLimit {
    pub header: String,
    pub requests: NonZeroU32,
}

impl Limits {
    /// How often counts are exchanged while some client nears its limit. A client at ten times its
    /// rate overshoots by a tenth of its limit in this time.
    pub fn get_exchange_interval(&self) -> Duration {
        (self.window / 100).clamp(Duration::from_millis(25), Duration::from_millis(500))
    }

    /// Returns the tick that contains `now`, which is measured from the Unix epoch so that all nodes agree.
    pub fn get_tick(&self, now: Duration) -> u64 {
        now.as_millis() as u64 / self.get_tick_millis()
    }

    fn get_tick_millis(&self) -> u64 {
        (self.window.as_millis() as u64 / TICKS_PER_WINDOW).max(1)
    }

    fn get_quota(&self, scope: Scope) -> u32 {
        let quota = match scope {
            Scope::Address => Some(self.requests),
            Scope::User => self.per_user.as_ref().map(|limit| limit.requests),
            Scope::Misses => self.misses,
        };
        quota.map_or(u32::MAX, NonZeroU32::get)
    }
}

/// One subject's counts by tick: increments in a report, cluster-wide totals in a reply.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubjectCounts {
    pub subject: Subject,
    pub counts: Vec<(u64, u32)>,
    /// In a report, the total known to the sending node, including `counts`.
    pub known_total: u64,
}

#[derive(Debug)]
pub struct Limiter {
    limits: Limits,
    windows: Table,
    /// The subjects for the next exchange.
    queue: Vec<Subject>,
    /// A tick, and the number of light subjects queued in it.
    light_queued: (u64, usize),
    is_urgent: bool,
}

impl Limiter {
    /// `seed` must be secret, so that a client can't choose which subjects share its bucket.
    pub fn new(limits: Limits, seed: u64) -> Self {
        Self { limits, windows: Table::new(seed), queue: Vec::new(), light_queued: (0, 0), is_urgent: false }
    }

    /// Counts `cost` against the client, or refuses and counts nothing. A `cost` above the quota is refused as an
    /// invalid batch, and counts as 1.
    pub fn admit(&mut self, client: &Client, cost: u32, now: Duration) -> Result<(), Problem> {
        let tick = self.limits.get_tick(now);
        let smallest_quota = client.get_subjects().map(|subject| self.limits.get_quota(subject.scope)).min();
        if let Some(quota) = smallest_quota.filter(|quota| cost > *quota) {
            // The request can never be admitted, so no `Retry-After` would be correct.
            self.admit(client, 1, now)?;
            return Err(Problem::new(
                ProblemKind::InvalidBatch,
                format!("the rate limit allows batches of at most {quota} keys"),
            ));
        }
        let Some(exceeded) = self.find_exceeded_subject(client, cost, tick) else {
            for subject in client.get_subjects() {
                self.add_count(subject, cost, tick);
            }
            return Ok(());
        };
        // Adding 0 still queues the subject for the next exchange, which keeps its totals fresh.
        self.add_count(exceeded, 0, tick);
        let retry_tick = (tick + 1..tick + TICKS_PER_WINDOW)
            .find(|&later| self.find_exceeded_subject(client, cost, later).is_none());
        let retry_at = Duration::from_millis(
            retry_tick.unwrap_or(tick + TICKS_PER_WINDOW) * self.limits.get_tick_millis(),
        );
        Err(Problem::rate_limited(LimitExceeded {
            scope: exceeded.scope,
            retry_after_seconds: to_seconds_ceil(retry_at - now),
            policy: Some((self.limits.get_quota(exceeded.scope), to_seconds_ceil(self.limits.window))),
        }))
    }

    /// Leaves the reporting of a request admitted at `arrived_at` to the node that it is forwarded to.
    pub fn delegate_report(&mut self, client: &Client, cost: u32, arrived_at: Duration) {
        self.update_windows(client, arrived_at, |window, tick| window.mark_reported(cost, tick));
    }

    /// Subtracts the `cost` of a forwarded request that the other node refused.
    pub fn refund(&mut self, client: &Client, cost: u32, arrived_at: Duration) {
        self.update_windows(client, arrived_at, |window, tick| window.subtract(cost, tick));
    }

    fn update_windows(&mut self, client: &Client, time: Duration, change: impl Fn(&mut Window, u64)) {
        for subject in client.get_subjects() {
            if let Some(window) = self.windows.get_mut(subject) {
                change(window, self.limits.get_tick(time));
            }
        }
    }

    /// Adds another node's `reports` to the local counts, and returns the totals of the heavy subjects that
    /// it has undercounted. Redis sees only the origin's exchanges, however many isolates report to it.
    pub fn merge_reports(&mut self, reports: &[SubjectCounts], now: Duration) -> Vec<SubjectCounts> {
        let (tick, mut reply_subjects) = (self.limits.get_tick(now), Vec::new());
        for SubjectCounts { subject, counts, known_total: known } in
            reports.iter().take(MAX_EXCHANGE_SUBJECTS)
        {
            let window = self.windows.entry(*subject, tick);
            window.add_by_tick(counts, tick);
            let is_undercounted = window.get_total(tick) > *known;
            let is_heavy = self.add_count(*subject, 0, tick);
            if is_heavy && subject.scope == Scope::Misses {
                // Cluster-wide misses must be compared with cluster-wide requests.
                let requests = Subject { scope: Scope::Address, ..*subject };
                self.watch_subject(requests, tick);
                reply_subjects.push(requests);
            }
            if is_heavy && is_undercounted {
                reply_subjects.push(*subject);
            }
        }
        let build_totals = |subject| {
            Some(SubjectCounts { subject, counts: self.windows.get(subject)?.get_counts(), known_total: 0 })
        };
        reply_subjects.into_iter().filter_map(build_totals).collect()
    }

    /// Counts keys that turned out to have no row.
    pub fn record_misses(&mut self, client: &Client, misses: u32, now: Duration) {
        if let Some(subject) =
            client.get_miss_subject().filter(|_| misses > 0 && self.limits.misses.is_some())
        {
            let tick = self.limits.get_tick(now);
            // Cluster-wide misses must be compared with cluster-wide requests, not this node's.
            let is_heavy = self.add_count(subject, misses, tick);
            if is_heavy && let Some(address) = client.get_address_subject() {
                self.watch_subject(address, tick);
            }
        }
    }

    /// Whether a client near its limit has sent a request since the last exchange.
    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    /// Takes the unreported counts. If the report is lost, they still apply locally until the cluster-wide
    /// total exceeds the local one.
    ///
    /// A heavy client stays queued for one window after its last request. Otherwise a client that sends a
    /// batch to each node in turn would always be checked against counts from its previous request to that
    /// node.
    pub fn take_report(&mut self, now: Duration) -> Vec<SubjectCounts> {
        let (tick, mut reports) = (self.limits.get_tick(now), Vec::new());
        self.is_urgent = false;
        for subject in std::mem::take(&mut self.queue) {
            let Some(window) = self.windows.get_mut(subject) else { continue };
            reports.push(SubjectCounts {
                subject,
                counts: window.take_unreported(),
                known_total: window.get_total(tick),
            });
            window.is_queued = tick < window.watched_until && reports.len() <= MAX_EXCHANGE_SUBJECTS / 2;
            if window.is_queued {
                self.queue.push(subject);
            }
        }
        reports
    }

    /// Merges the cluster-wide `totals`, which include everything this node has reported.
    pub fn merge(&mut self, totals: &[SubjectCounts], now: Duration) {
        let tick = self.limits.get_tick(now);
        for tally in totals {
            if let Some(window) = self.windows.get_mut(tally.subject) {
                window.merge(&tally.counts, tick);
            }
        }
    }

    fn find_exceeded_subject(&self, client: &Client, cost: u32, tick: u64) -> Option<Subject> {
        let used = |subject| self.windows.get(subject).map_or(0, |window: &Window| window.get_total(tick));
        let quota = |subject: Subject| u64::from(self.limits.get_quota(subject.scope));
        let over_quota =
            client.get_subjects().find(|&subject| used(subject) + u64::from(cost) > quota(subject));
        over_quota.or_else(|| {
            self.limits.misses?;
            let (misses, address) = (client.get_miss_subject()?, client.get_address_subject()?);
            // A busy client may have many misses and still mostly hits. An enumerating client has mostly
            // misses.
            (used(misses) >= quota(misses) && used(misses) * 2 > used(address)).then_some(misses)
        })
    }

    /// Adds `amount`, and returns whether the subject is heavy: at a sixteenth of its quota or more.
    fn add_count(&mut self, subject: Subject, amount: u32, tick: u64) -> bool {
        let window = self.windows.entry(subject, tick);
        window.add(amount, tick);
        if window.get_total(tick) * 16 >= self.limits.get_quota(subject.scope).into() {
            self.watch_subject(subject, tick);
            return true;
        }
        let queued_count = if self.light_queued.0 == tick { self.light_queued.1 } else { 0 };
        if !window.is_queued
            && queued_count < LIGHT_SUBJECTS_PER_TICK
            && self.queue.len() < MAX_EXCHANGE_SUBJECTS * 3 / 4
        {
            window.is_queued = true;
            self.light_queued = (tick, queued_count + 1);
            self.queue.push(subject);
        }
        false
    }

    fn watch_subject(&mut self, subject: Subject, tick: u64) {
        let window = self.windows.entry(subject, tick);
        window.watched_until = tick + TICKS_PER_WINDOW;
        self.is_urgent = true;
        if !window.is_queued && self.queue.len() < MAX_EXCHANGE_SUBJECTS {
            window.is_queued = true;
            self.queue.push(subject);
        }
    }
}

fn to_seconds_ceil(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000_000) as u64
}
