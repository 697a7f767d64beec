//! The recent outcomes of read barriers, for the status.

use std::time::Duration;

use parking_lot::Mutex;

use crate::base::clock;
use crate::telemetry::logging::describe_error;

/// A leader commits four times a second, even when idle.
const LEADER_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

/// What a round waits for, in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Mysql,
    Leader,
    Journal,
}

#[derive(Clone)]
pub struct Failure {
    pub stage: Stage,
    pub detail: String,
}

/// Times are on the monotonic clock.
#[derive(Default)]
struct HealthRecord {
    /// `None` if the last round succeeded.
    failure: Option<Failure>,
    last_success_started_at: Duration,
    last_success_duration: Duration,
    /// When the stored state was last seen to change.
    leader_seen_at: Duration,
}

pub struct BarrierHealth(Mutex<HealthRecord>);

impl BarrierHealth {
    pub(super) fn new() -> Self {
        Self(Mutex::new(HealthRecord {
            leader_seen_at: clock::get_monotonic_time(),
            ..HealthRecord::default()
        }))
    }

    /// `None` if the last round succeeded.
    pub fn get_failure(&self) -> Option<Failure> {
        self.0.lock().failure.clone()
    }

    pub fn is_leader_alive(&self) -> bool {
        clock::get_monotonic_time() < self.0.lock().leader_seen_at + LEADER_HEARTBEAT_TIMEOUT
    }

    /// How long the last round took, or while rounds fail, the time since the last successful one started.
    pub fn get_lag(&self) -> Duration {
        let record = self.0.lock();
        match record.failure {
            None => record.last_success_duration,
            Some(_) => clock::get_monotonic_time() - record.last_success_started_at,
        }
    }

    pub(super) fn record_success(&self, started_at: Duration) {
        let mut record = self.0.lock();
        record.failure = None;
        record.last_success_started_at = started_at;
        record.last_success_duration = clock::get_monotonic_time() - started_at;
    }

    pub(super) fn record_failure(&self, stage: Stage, error: &anyhow::Error) {
        self.0.lock().failure = Some(Failure { stage, detail: describe_error(error) });
    }

    pub(super) fn record_leader_heartbeat(&self) {
        self.0.lock().leader_seen_at = clock::get_monotonic_time();
    }
}
