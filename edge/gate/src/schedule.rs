//! Schedules an isolate's syncs with the origin, and computes how long a request waits for one.
//!
//! Requests share only plain data. None awaits a future woken by another request, which the runtime would
//! cancel. Since any request can be cancelled, every pending `Phase` has a timeout.
//!
//! A request waits only if the last sync left the replica current, and the next can end within a second. Otherwise
//! it is forwarded at once. An isolate learns from a sync that it is behind, so the requests that waited for that
//! sync take two round trips.

use std::time::Duration;

use nullgate_shared::pacer::{Pacer, REFRESH_INTERVAL};
use nullgate_shared::replica::{Arrival, BarrierRound};

/// Low, because there are thousands of isolates.
const SYNCS_PER_SECOND: u32 = 4;
const SYNC_BURST: u32 = 8;
/// This many requests trigger a background sync, which fetches the policy and reports the counts.
const REQUESTS_PER_REPORT: u32 = 16;

/// Longer than the origin's read barrier timeout.
pub const SYNC_TIMEOUT: Duration = Duration::from_millis(2_500);
/// How long a request waits for a sync before it is forwarded.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// If a planned sync has not started after this delay, its task is presumed cancelled.
const START_TIMEOUT: Duration = Duration::from_millis(250);
/// The maximum delay added to a timer to compensate for a busy isolate.
const MAX_LATENESS: Duration = Duration::from_millis(40);
const MIN_WAIT: Duration = Duration::from_millis(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    /// Only the task that planned this start time may run the sync.
    Planned(Duration),
    Running(BarrierRound),
}

pub struct SyncSchedule {
    phase: Phase,
    pacer: Pacer,
    last_round: BarrierRound,
    last_finished_number: u64,
    is_failing: bool,
    /// The number of keys waiting for the next sync.
    waiting_keys: u32,
    is_behind: bool,
    /// Requests since the last sync started.
    request_count: u32,
    /// The delay from the last sync to the next report, if one has been requested.
    report_delay: Option<Duration>,
    /// The durations of the last two syncs.
    round_trips: [Duration; 2],
    /// The first estimates of when the running sync and the next one will end.
    expected_ends: [Option<Duration>; 2],
    /// How far recent syncs overran `expected_ends`. In a busy isolate they queue behind its requests.
    lateness: Duration,
}

impl SyncSchedule {
    pub fn new() -> Self {
        Self {
            phase: Phase::Idle,
            pacer: Pacer::new(SYNCS_PER_SECOND, SYNC_BURST),
            last_round: BarrierRound::default(),
            last_finished_number: 0,
            is_failing: false,
            waiting_keys: 0,
            is_behind: false,
            request_count: 0,
            report_delay: None,
            round_trips: [Duration::ZERO; 2],
            expected_ends: [None; 2],
            lateness: Duration::ZERO,
        }
    }

    pub fn get_started_count(&self) -> u64 {
        self.last_round.number
    }

    /// Requests a sync for `key_count` keys at the pacer's next start time.
    pub fn request_sync(&mut self, key_count: u32) {
        self.waiting_keys = self.waiting_keys.saturating_add(key_count);
    }

    pub fn count_request(&mut self) {
        self.request_count = self.request_count.saturating_add(1);
        if self.request_count >= REQUESTS_PER_REPORT {
            self.request_report(REFRESH_INTERVAL);
        }
    }

    /// Requests a background sync `delay` after the last one.
    pub fn request_report(&mut self, delay: Duration) {
        self.report_delay = Some(self.report_delay.map_or(delay, |current| current.min(delay)));
    }

    /// Requests an immediate sync, because a replica is behind the journal head.
    pub fn mark_behind(&mut self) {
        self.is_behind = true;
    }

    /// Returns how long a request should sleep for its sync, and records the estimate in `expected_ends`.
    /// `None` if syncs are failing, its sync has already finished, or none will finish within `MAX_WAIT`.
    pub fn get_wait_delay(&mut self, arrival: Arrival, now: Duration) -> Option<Duration> {
        let remaining = (arrival.at + MAX_WAIT).checked_sub(now).filter(|remaining| !remaining.is_zero())?;
        if self.is_failing || self.last_finished_number > arrival.rounds_started {
            return None;
        }
        // A timer costs as much as the rest of a request, so it targets the end of the request's own sync.
        let round_trip = self.round_trips[0].min(self.round_trips[1]) + MIN_WAIT;
        let start = match self.phase {
            Phase::Running(round) if round.number > arrival.rounds_started => round.started_at,
            Phase::Running(round) => self.get_next_start(now.max(round.started_at + round_trip)),
            Phase::Planned(start) => start.min(self.get_next_start(now)),
            Phase::Idle => self.get_next_start(now),
        };
        let due = start + round_trip;
        if due > now + remaining {
            return None;
        }
        if arrival.rounds_started == self.last_round.number {
            self.expected_ends[1].get_or_insert(due);
        }
        // An overdue sync is polled with increasing backoff.
        let delay = due.checked_sub(now).unwrap_or_else(|| (now - due) / 2);
        Some((delay + self.lateness).max(MIN_WAIT).min(remaining))
    }

    /// Syncs of a journal backlog are not paced: the table's write rate already bounds them.
    fn get_next_start(&self, now: Duration) -> Duration {
        if self.is_behind { now } else { self.pacer.get_next_start(now) }
    }

    /// Returns the start time of a sync that the caller must run, unless none is due or another task will run
    /// it in time.
    pub fn plan_sync(&mut self, now: Duration) -> Option<Duration> {
        let report =
            self.report_delay.map(|delay| (self.last_round.started_at + delay).clamp(now, now + delay));
        let is_sync_requested = (self.waiting_keys > 0 || self.is_behind) && !self.is_failing;
        let start = report.into_iter().chain(is_sync_requested.then(|| self.get_next_start(now))).min()?;
        match self.phase {
            Phase::Planned(planned) if planned <= start && now < planned + START_TIMEOUT => return None,
            Phase::Running(round) if now < round.started_at + SYNC_TIMEOUT => return None,
            _ => {}
        }
        self.phase = Phase::Planned(start);
        Some(start)
    }

    /// [`Self::plan_sync`] for a request that has already had a sync. One request has the CPU time for only
    /// one full reply, so a journal backlog is left to the next request.
    pub fn plan_next_sync(&mut self, now: Duration) -> Option<Duration> {
        if self.is_behind { None } else { self.plan_sync(now) }
    }

    /// Starts the sync planned for `start`, unless an earlier one has replaced it.
    pub fn begin_sync(&mut self, start: Duration, now: Duration) -> Option<BarrierRound> {
        if self.phase != Phase::Planned(start) {
            return None;
        }
        if self.waiting_keys > 0 {
            self.pacer.record_round(now, self.waiting_keys);
        }
        self.last_round = BarrierRound { number: self.last_round.number + 1, started_at: now };
        self.phase = Phase::Running(self.last_round);
        self.waiting_keys = 0;
        self.is_behind = false;
        self.expected_ends = [self.expected_ends[1], None];
        self.request_count = 0;
        self.report_delay = None;
        Some(self.last_round)
    }

    /// Ends `round`. Returns `false` if it has been superseded, in which case its reply must be ignored.
    pub fn finish_sync(&mut self, round: BarrierRound, succeeded: bool, now: Duration) -> bool {
        let is_current = self.phase == Phase::Running(round);
        if is_current {
            self.phase = Phase::Idle;
            self.last_finished_number = round.number;
            self.is_failing = !succeeded;
            self.round_trips = [self.round_trips[1], now.saturating_sub(round.started_at)];
            let late = self.expected_ends[0].map_or_default(|expected| now.saturating_sub(expected));
            self.lateness = late.max(self.lateness * 3 / 4).min(MAX_LATENESS);
        }
        is_current
    }
}

/// Rounds up, because timers have millisecond resolution and must not fire early.
pub fn to_millis_ceil(duration: Duration) -> u64 {
    duration.as_micros().div_ceil(1_000) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_time(millis: u64) -> Duration {
        Duration::from_secs(1_000) + Duration::from_millis(millis)
    }

    fn start_sync(schedule: &mut SyncSchedule, now: Duration) -> BarrierRound {
        schedule.request_sync(1);
        let start = schedule.plan_sync(now).unwrap();
        schedule.begin_sync(start, start).unwrap()
    }

    #[test]
    fn request_is_not_served_by_a_sync_that_started_before_it() {
        let mut schedule = SyncSchedule::new();
        let early = start_sync(&mut schedule, to_time(0));
        let arrival = Arrival { rounds_started: schedule.get_started_count(), at: to_time(0) };
        schedule.finish_sync(early, true, to_time(2));
        schedule.request_sync(1);
        assert!(schedule.get_wait_delay(arrival, to_time(2)).is_some());

        let own_round = start_sync(&mut schedule, to_time(2));
        assert_eq!(
            own_round.started_at,
            to_time(2),
            "a waiting request doesn't wait for the report interval"
        );
        schedule.finish_sync(own_round, true, to_time(4));
        assert_eq!(schedule.get_wait_delay(arrival, to_time(4)), None);
    }

    #[test]
    fn misses_are_paced_after_a_burst_and_reports_are_not() {
        let mut schedule = SyncSchedule::new();
        let mut now = to_time(0);
        for _ in 0..SYNC_BURST + 2 * SYNCS_PER_SECOND {
            let own_round = start_sync(&mut schedule, now);
            now = own_round.started_at + Duration::from_millis(5);
            schedule.finish_sync(own_round, true, now);
        }
        assert_eq!(now, to_time(2_005));
        schedule.request_report(Duration::from_millis(100));
        assert_eq!(schedule.plan_sync(now), Some(to_time(2_100)));
    }

    #[test]
    fn sixteen_requests_trigger_a_background_sync() {
        let mut schedule = SyncSchedule::new();
        for _ in 0..REQUESTS_PER_REPORT {
            assert_eq!(schedule.plan_sync(to_time(0)), None);
            schedule.count_request();
        }
        assert_eq!(schedule.plan_sync(to_time(0)), Some(to_time(0)));
    }

    #[test]
    fn request_does_not_wait_for_a_sync_that_would_exceed_max_wait() {
        let mut schedule = SyncSchedule::new();
        for began in [0, 2_000] {
            let slow = start_sync(&mut schedule, to_time(began));
            schedule.finish_sync(slow, true, to_time(began + 1_200));
        }
        assert_eq!(
            schedule.get_wait_delay(Arrival { rounds_started: 2, at: to_time(4_000) }, to_time(4_000)),
            None
        );
    }

    #[test]
    fn timers_compensate_for_recent_sync_lateness() {
        let mut schedule = SyncSchedule::new();
        let arrive = |schedule: &mut SyncSchedule, now| {
            schedule.get_wait_delay(Arrival { rounds_started: schedule.get_started_count(), at: now }, now)
        };
        assert_eq!(arrive(&mut schedule, to_time(0)), Some(MIN_WAIT));
        let late = start_sync(&mut schedule, to_time(0));
        schedule.finish_sync(late, true, to_time(21));
        assert_eq!(arrive(&mut schedule, to_time(30)), Some(Duration::from_millis(21)));
    }

    #[test]
    fn cancelled_task_is_replaced_and_its_late_reply_ignored() {
        let mut schedule = SyncSchedule::new();
        schedule.request_sync(1);
        assert_eq!(schedule.plan_sync(to_time(0)), Some(to_time(0)));
        assert_eq!(schedule.plan_sync(to_time(10)), None);
        let cancelled = start_sync(&mut schedule, to_time(0) + START_TIMEOUT);
        schedule.request_sync(1);
        assert_eq!(schedule.plan_sync(to_time(1_000)), None);

        let replacement = start_sync(&mut schedule, cancelled.started_at + SYNC_TIMEOUT);
        assert!(!schedule.finish_sync(cancelled, true, replacement.started_at));
        assert!(schedule.finish_sync(replacement, true, replacement.started_at));
    }
}
