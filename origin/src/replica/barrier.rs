//! The read barrier, as in Raft's ReadIndex. A round reads MySQL's position, and ends once this origin's replicas
//! have reached it. Every request that is waiting when a round starts shares that round.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use nullgate_shared::replica::{Arrival, BarrierRound};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use super::health::{BarrierHealth, Stage};
use super::resource::ResourceReplica;
use crate::base::clock;
use crate::model::state::State;

/// How long one round may take, and how long a read waits for one.
pub const BARRIER_TIMEOUT: Duration = Duration::from_secs(1);
/// Cached rows are served only this long after the start of the last successful round.
pub(super) const MAX_CACHE_LAG: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Succeeded,
    /// The next round is worth waiting for: the leader is catching up with an import, or MySQL refused this one
    /// at once, so that a table read would be no faster.
    FailedTransiently,
    Failed,
}

#[derive(Debug, Clone, Copy)]
pub enum Priority {
    /// The round starts within the rate limit, which weighs the wait by `key_count`.
    RateLimited { key_count: u32 },
    /// The round starts as soon as none is in flight. For callers who would otherwise send MySQL a SELECT.
    Urgent,
}

#[derive(Debug, Clone, Copy)]
struct FinishedRound {
    number: u64,
    outcome: Outcome,
}

impl FinishedRound {
    fn has_succeeded(&self) -> bool {
        self.outcome == Outcome::Succeeded
    }
}

/// The highest round number that was requested, and a notification of each increase.
#[derive(Default)]
struct RoundRequests {
    max_number: AtomicU64,
    increased: Notify,
}

impl RoundRequests {
    fn request(&self, number: u64) {
        let previous_number = self.max_number.fetch_max(number, Ordering::SeqCst);
        if previous_number < number {
            self.increased.notify_one();
        }
    }

    async fn wait_for_request_after(&self, last: BarrierRound) {
        while self.max_number.load(Ordering::SeqCst) <= last.number {
            self.increased.notified().await;
        }
    }
}

pub struct ReadBarrier {
    started_count: AtomicU64,
    /// The number of keys that wait for the next round.
    waiting_key_count: AtomicU32,
    requests: RoundRequests,
    /// Those of `requests` that the rate limit must not delay.
    urgent_requests: RoundRequests,
    finished: watch::Sender<FinishedRound>,
    /// When the last successful round started, in microseconds on the monotonic clock. `u64::MAX` if none has.
    last_success_micros: AtomicU64,
    is_source_down: AtomicBool,
    /// The progress of the last MySQL position that the leader was seen to have reached.
    progress: AtomicU64,
    state: ArcSwapOption<State>,
    pub health: BarrierHealth,
}

/// For requests.
impl ReadBarrier {
    pub fn new() -> Self {
        Self {
            started_count: AtomicU64::new(0),
            waiting_key_count: AtomicU32::new(0),
            requests: RoundRequests::default(),
            urgent_requests: RoundRequests::default(),
            finished: watch::Sender::new(FinishedRound { number: 0, outcome: Outcome::Succeeded }),
            last_success_micros: AtomicU64::new(u64::MAX),
            is_source_down: AtomicBool::new(false),
            progress: AtomicU64::new(0),
            state: ArcSwapOption::empty(),
            health: BarrierHealth::new(),
        }
    }

    /// Orders a request that arrives now against the rounds.
    pub fn get_arrival(&self) -> Arrival {
        Arrival { rounds_started: self.started_count.load(Ordering::SeqCst), at: clock::get_monotonic_time() }
    }

    /// Waits until `replicas` are fresh for `arrival`, or for [`BARRIER_TIMEOUT`]. After a round that
    /// [failed](Outcome::Failed), or while MySQL is down, it returns at once.
    pub async fn wait_until_fresh(
        &self,
        replicas: &[&ResourceReplica],
        arrival: Arrival,
        priority: Priority,
    ) {
        let deadline = Instant::now() + BARRIER_TIMEOUT;
        let mut round_count = 0;
        while replicas.iter().any(|replica| {
            !replica.lock_filter().is_fresh(arrival, Duration::ZERO)
                && (round_count < 2 || replica.is_loading())
        }) {
            // A replica that was loading during one round needs the next.
            round_count =
                if replicas.iter().any(|replica| replica.is_loading()) { 0 } else { round_count + 1 };
            if !self.wait_for_next_round(arrival, priority, deadline).await {
                return;
            }
        }
    }

    /// Returns whether a round that started after `arrival` has succeeded, or does so within [`BARRIER_TIMEOUT`].
    pub async fn wait_for_urgent_round(&self, arrival: Arrival) -> bool {
        let last = *self.finished.borrow();
        if last.has_succeeded() && last.number > arrival.rounds_started {
            return true;
        }
        self.wait_for_next_round(arrival, Priority::Urgent, Instant::now() + BARRIER_TIMEOUT).await
    }

    /// Waits, with no timeout, until every origin of the store serves what was committed before this call. It
    /// isn't rate limited, because a write has already cost MySQL more than a position read.
    pub async fn wait_for_commit(&self) {
        let number = self.started_count.load(Ordering::SeqCst) + 1;
        self.request_round(number, Priority::Urgent);
        self.finished.subscribe().wait_for(|last| last.number >= number && last.has_succeeded()).await.ok();
    }

    /// The progress that the store must have for its cache to be used at `now`. `None` if the last successful
    /// round is older than both [`MAX_CACHE_LAG`] and `max_staleness`.
    pub fn get_min_cache_progress(&self, now: Duration, max_staleness: Duration) -> Option<u64> {
        let last_success = self.last_success_micros.load(Ordering::Relaxed);
        let is_valid = last_success != u64::MAX
            && now < Duration::from_micros(last_success) + MAX_CACHE_LAG.max(max_staleness);
        is_valid.then(|| self.progress.load(Ordering::SeqCst))
    }

    /// Whether the last round could not read MySQL's position, and a connection for table reads failed too.
    pub fn is_source_down(&self) -> bool {
        self.is_source_down.load(Ordering::Relaxed)
    }

    /// Whether the last round could not read MySQL's position. Table reads may still work.
    pub fn has_position_read_failed(&self) -> bool {
        self.health.get_failure().is_some_and(|failure| failure.stage == Stage::Mysql)
    }

    /// The replicator's state as last read.
    pub fn get_state(&self) -> Option<Arc<State>> {
        self.state.load_full()
    }

    fn request_round(&self, number: u64, priority: Priority) {
        match priority {
            Priority::RateLimited { key_count } => {
                self.waiting_key_count.fetch_add(key_count, Ordering::Relaxed);
            }
            Priority::Urgent => self.urgent_requests.request(number),
        }
        self.requests.request(number);
    }

    /// Waits for the first unfinished round that starts after `arrival`, and returns whether it succeeded.
    async fn wait_for_next_round(&self, arrival: Arrival, priority: Priority, deadline: Instant) -> bool {
        if self.is_source_down() {
            return false;
        }
        let mut finished = self.finished.subscribe();
        let number = finished.borrow().number.max(arrival.rounds_started) + 1;
        self.request_round(number, priority);
        let next = finished.wait_for(|last| last.number >= number || last.outcome == Outcome::Failed);
        let outcome = timeout_at(deadline, next).await;
        matches!(outcome, Ok(Ok(last)) if last.has_succeeded())
    }
}

/// For the task that runs the rounds.
impl ReadBarrier {
    pub(super) fn start_round(&self) -> BarrierRound {
        let started_at = clock::get_monotonic_time();
        let previous_count = self.started_count.fetch_add(1, Ordering::SeqCst);
        BarrierRound { number: previous_count + 1, started_at }
    }

    pub(super) fn complete_round(&self, round: BarrierRound) {
        self.last_success_micros.store(round.started_at.as_micros() as u64, Ordering::Relaxed);
        self.health.record_success(round.started_at);
        self.finished.send_replace(FinishedRound { number: round.number, outcome: Outcome::Succeeded });
    }

    pub(super) fn fail_round(
        &self,
        round: BarrierRound,
        outcome: Outcome,
        stage: Stage,
        error: &anyhow::Error,
    ) {
        self.health.record_failure(stage, error);
        self.finished.send_replace(FinishedRound { number: round.number, outcome });
    }

    pub(super) fn set_source_down(&self, is_down: bool) {
        self.is_source_down.store(is_down, Ordering::Relaxed);
    }

    pub(super) fn set_state(&self, state: Arc<State>) {
        self.state.store(Some(state));
    }

    pub(super) fn set_progress(&self, progress: u64) {
        self.progress.store(progress, Ordering::SeqCst);
    }

    /// Returns once someone waits for a round after `last`.
    pub(super) async fn wait_for_request(&self, last: BarrierRound) {
        self.requests.wait_for_request_after(last).await;
    }

    pub(super) async fn wait_for_urgent_request(&self, last: BarrierRound) {
        self.urgent_requests.wait_for_request_after(last).await;
    }

    pub(super) fn take_waiting_key_count(&self) -> u32 {
        self.waiting_key_count.swap(0, Ordering::Relaxed)
    }
}
