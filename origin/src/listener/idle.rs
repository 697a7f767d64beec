//! When to close a connection on which no request is being answered.
//!
//! A proxy that sends a request just as the origin closes the connection answers 502. So between
//! requests the origin waits for longer than proxies do, unless it is running out of connections.

use std::time::Duration;

/// What a connection is doing, and since when on the monotonic clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The client has yet to send its first request or the rest of one, or to read a reply.
    AwaitingClient(Duration),
    Answering,
    Idle(Duration),
}

impl Phase {
    pub fn record_read(&mut self, now: impl FnOnce() -> Duration) {
        if let Self::Idle(_) = self {
            *self = Self::AwaitingClient(now());
        }
    }

    /// Restarts the idle time, which begins at the last write of a response.
    pub fn record_write(&mut self, now: impl FnOnce() -> Duration) {
        if *self != Self::Answering {
            *self = Self::Idle(now());
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Timeouts {
    pub client: Duration,
    pub idle: Duration,
}

impl Timeouts {
    /// The delay until the connection must be checked again, or `None` to close it now. Requests set no timer,
    /// since none of their deadlines can be earlier.
    pub fn get_poll_delay(self, phase: Phase, now: Duration, is_near_limit: bool) -> Option<Duration> {
        let deadline = match phase {
            Phase::Answering => return Some(self.client),
            Phase::AwaitingClient(since) => since + self.client,
            Phase::Idle(since) if is_near_limit => since + self.client,
            // The end of an answer may still be waiting for its reader.
            Phase::Idle(since) => since + self.idle.max(self.client),
        };
        (deadline > now).then(|| self.client.min(deadline - now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn get_close_time(phase: Phase, is_near_limit: bool) -> u64 {
        let config = Config::default();
        let timeouts = Timeouts { client: config.client_timeout, idle: config.idle_timeout };
        let mut now = Duration::ZERO;
        while let Some(delay) = timeouts.get_poll_delay(phase, now, is_near_limit) {
            now += delay;
        }
        now.as_secs()
    }

    #[test]
    fn the_default_idle_timeout_exceeds_envoys_hour_unless_connections_are_near_the_limit() {
        let start = Duration::from_secs(7);
        assert_eq!(get_close_time(Phase::Idle(start), false), 7 + 65 * 60);
        assert_eq!(get_close_time(Phase::Idle(start), true), 7 + 30);
        assert_eq!(get_close_time(Phase::AwaitingClient(start), false), 7 + 30);
    }
}
