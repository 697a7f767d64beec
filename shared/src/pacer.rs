//! Paces read barrier rounds and syncs. Misses wait for the next round, which bounds the load of a flood.

use std::time::Duration;

/// How often a replica is refreshed while no request is waiting for it.
pub const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

/// A round may start ahead of the steady rate once about this many keys are waiting.
const KEYS_PER_EARLY_ROUND: u32 = 128;
/// The edge's clock has millisecond resolution.
const CLOCK_RESOLUTION: Duration = Duration::from_millis(1);

/// A token bucket that allows a short burst and then a steady rate, unless keys accumulate faster.
#[derive(Debug)]
pub struct Pacer {
    interval: Duration,
    burst: Duration,
    /// When the token bucket will be full again.
    full_at: Duration,
    last_start: Duration,
    /// Exponentially decayed sums of the recent rounds' key counts and of the time over which they arrived.
    recent_keys: u32,
    recent_time: Duration,
}

impl Pacer {
    pub fn new(per_second: u32, burst: u32) -> Self {
        let interval = Duration::from_secs(1) / per_second;
        Self {
            interval,
            burst: interval * (burst - 1),
            full_at: Duration::ZERO,
            last_start: Duration::ZERO,
            recent_keys: 0,
            recent_time: Duration::ZERO,
        }
    }

    /// Returns the earliest start of the next round. An early start is estimated from the recent key rate,
    /// not from the number of waiting keys, so that a request can set a single timer on arrival.
    pub fn get_next_start(&self, now: Duration) -> Duration {
        let steady_start = self.full_at.saturating_sub(self.burst);
        let early_start = self.last_start + self.recent_time * KEYS_PER_EARLY_ROUND / self.recent_keys.max(1);
        steady_start.min(early_start).clamp(now, now + self.interval)
    }

    /// Records a round that starts at `now` for `key_count` keys.
    pub fn record_round(&mut self, now: Duration, key_count: u32) {
        // Clients that wait for responses send in bursts, so a single round is a poor estimate of the rate.
        let elapsed = now.saturating_sub(self.last_start).clamp(CLOCK_RESOLUTION, self.interval);
        self.recent_time = self.recent_time * 7 / 8 + elapsed;
        self.recent_keys = (self.recent_keys - self.recent_keys.div_ceil(8)).saturating_add(key_count);
        // An early round empties the bucket, but never takes it below zero.
        self.full_at = self.full_at.clamp(now, now + self.burst) + self.interval;
        self.last_start = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::from_secs(1_000);

    /// Counts the rounds in ten seconds. `count_keys` returns how many keys arrive during a given delay.
    fn count_rounds(pacer: &mut Pacer, count_keys: impl Fn(Duration) -> u32) -> usize {
        let (mut now, mut round_count) = (START, 0);
        while now < START + Duration::from_secs(10) {
            let delay = (pacer.get_next_start(now) - now).max(CLOCK_RESOLUTION);
            now += delay;
            pacer.record_round(now, count_keys(delay));
            round_count += 1;
        }
        round_count
    }

    #[test]
    fn single_miss_never_waits_and_sequential_misses_get_the_steady_rate() {
        let mut pacer = Pacer::new(4, 8);
        assert_eq!(pacer.get_next_start(START), START);
        assert!((40..=50).contains(&count_rounds(&mut pacer, |_| 1)));
        let later = START + Duration::from_secs(11);
        assert_eq!(pacer.get_next_start(later), later);
    }

    #[test]
    fn small_round_between_bursts_does_not_lower_the_rate() {
        let mut pacer = Pacer::new(4, 1);
        let mut now = START;
        for key_count in [512, 1].repeat(10) {
            now = pacer.get_next_start(now);
            pacer.record_round(now, key_count);
        }
        assert!(pacer.get_next_start(now) < now + Duration::from_millis(50));
    }

    #[test]
    fn rate_rises_only_while_each_round_serves_over_100_keys() {
        for per_second in [2_000, 20_000, 100_000] {
            let round_count =
                count_rounds(&mut Pacer::new(4, 8), |delay| (delay * per_second).as_secs() as u32);
            let keys_per_round = 10 * per_second as usize / round_count;
            assert!((100..=150).contains(&keys_per_round), "{keys_per_round} at {per_second} a second");
        }
        assert!(
            count_rounds(&mut Pacer::new(4, 8), |_| 64) < 60,
            "64 connections never accumulate enough keys"
        );
    }
}
