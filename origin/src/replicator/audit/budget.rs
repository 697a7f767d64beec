//! The limit on time spent on false alarms. MySQL's stats also change when a committed transaction has only rolled
//! rows back, as an `INSERT IGNORE` of a duplicate can, which is constant on some tables.

use std::time::Duration;

use tokio::time::Instant;

/// The budget regains one second in this many seconds.
const REFILL_FACTOR: u32 = 100;
const BURST: Duration = Duration::from_secs(10);

pub(super) struct TimeBudget {
    refilled_at: Instant,
}

impl TimeBudget {
    pub fn new(now: Instant) -> Self {
        Self { refilled_at: now }
    }

    pub fn is_available(&self, now: Instant) -> bool {
        self.refilled_at < now + BURST * REFILL_FACTOR
    }

    pub fn charge_time(&mut self, cost: Duration, now: Instant) {
        self.refilled_at = self.refilled_at.max(now) + cost * REFILL_FACTOR;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cheap_checks_never_exhaust_the_budget_and_it_refills_after_an_expensive_one() {
        let start = Instant::now();
        let mut budget = TimeBudget::new(start);
        for second in 0..10_000 {
            let now = start + Duration::from_secs(second);
            assert!(budget.is_available(now));
            budget.charge_time(Duration::from_millis(10), now);
        }
        let mut budget = TimeBudget::new(start);
        budget.charge_time(Duration::from_secs(40), start);
        let is_available = |seconds| budget.is_available(start + Duration::from_secs(seconds));
        assert_eq!([3_000, 3_001].map(is_available), [false, true]);
    }
}
