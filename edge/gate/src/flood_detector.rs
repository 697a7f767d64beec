//! Detects floods of misses, which is when a filter at the edge reduces the load on the origin.
//!
//! Answering a miss at the edge costs a sync, and forwarding it also costs one origin request. So a filter
//! saves requests only when several misses share a sync.

use std::time::Duration;

/// Corresponds to twice the steady sync rate. Misses further apart than this never amount to a flood.
const BASELINE_INTERVAL: Duration = Duration::from_millis(125);
/// The number of misses in excess of the baseline rate that constitutes a flood.
const FLOOD_MISSES: u32 = 16;
/// How long the filter stays enabled after a flood. Floods recur, and a disabled filter must sync again.
const FLOOD_COOLDOWN: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct FloodDetector {
    /// When the misses so far would have ended at one per `BASELINE_INTERVAL`.
    baseline_end: Duration,
    enabled_until: Duration,
}

impl FloodDetector {
    pub fn count_miss(&mut self, now: Duration) {
        self.baseline_end =
            self.baseline_end.clamp(now, now + BASELINE_INTERVAL * 2 * FLOOD_MISSES) + BASELINE_INTERVAL;
        if self.is_flood(now) {
            self.enabled_until = now + FLOOD_COOLDOWN;
        }
    }

    pub fn is_flood(&self, now: Duration) -> bool {
        self.baseline_end > now + BASELINE_INTERVAL * FLOOD_MISSES
    }

    pub fn is_filter_enabled(&self, now: Duration) -> bool {
        now < self.enabled_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Duration = Duration::from_secs(1_000);

    /// Sends `miss_count` misses at `per_second`, and returns the index of the first that counts as a flood.
    fn find_flood_start(flood_detector: &mut FloodDetector, per_second: u32, miss_count: u32) -> Option<u32> {
        for index in 0..miss_count {
            let now = START + Duration::from_secs(1) * index / per_second;
            flood_detector.count_miss(now);
            if flood_detector.is_flood(now) {
                return Some(index);
            }
        }
        None
    }

    #[test]
    fn flood_is_never_detected_at_8_misses_per_second_and_within_500_ms_at_50() {
        assert_eq!(find_flood_start(&mut FloodDetector::default(), 8, 10_000), None);
        assert_eq!(find_flood_start(&mut FloodDetector::default(), 50, 10_000), Some(18));
    }

    #[test]
    fn filter_stays_enabled_for_a_minute_after_a_flood_of_any_size() {
        let mut flood_detector = FloodDetector::default();
        assert!(!flood_detector.is_filter_enabled(START));
        for _ in 0..100_000 {
            flood_detector.count_miss(START);
        }
        assert!(!flood_detector.is_flood(START + Duration::from_secs(3)));
        let is_enabled_after =
            |seconds| flood_detector.is_filter_enabled(START + Duration::from_secs(seconds));
        assert_eq!([59, 60].map(is_enabled_after), [true, false]);
    }
}
