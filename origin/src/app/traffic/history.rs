//! The traffic of all origins in the last hour, per second.

use std::collections::BTreeMap;
use std::time::Duration;

use nullgate_shared::journal::Id;
use serde::{Deserialize, Serialize};

use super::counts::{Counts, CountsByResource};
use super::overview::{AnswerRates, Condition, Flood};

pub const RETENTION: Duration = Duration::from_hours(1);
/// A flood that pauses for no longer than this is still the same one.
const MAX_FLOOD_GAP_SECONDS: u64 = 5;
/// A burst of fewer refusals and absent keys in all, such as a few batches, is not reported as a flood.
const MIN_FLOOD_REJECTIONS: u64 = 500;

/// One origin's traffic during one second.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sample {
    pub origin: Id,
    at: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    counts: Option<Counts>,
    /// The resource with the most refusals and absent keys, and their number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    target: Option<(u64, String)>,
}

impl Sample {
    pub fn new(origin: Id, at: u64, resources: &CountsByResource) -> Self {
        let targets = resources.iter().map(|(name, counts)| (counts.count_rejections(), name));
        let target = targets.max().map(|(count, name)| (count, name.clone()));
        Self { origin, at, counts: (!resources.is_empty()).then(|| Counts::sum_resources(resources)), target }
    }
}

#[derive(Default)]
struct SecondTotals {
    counts: Counts,
    target: Option<(u64, String)>,
}

#[derive(Default)]
pub struct History(BTreeMap<u64, SecondTotals>);

impl History {
    pub fn add_sample(&mut self, sample: Sample, now: u64) {
        let oldest = now.saturating_sub(RETENTION.as_secs());
        if (oldest..now + RETENTION.as_secs()).contains(&sample.at) {
            let second = self.0.entry(sample.at).or_default();
            second.counts += sample.counts.unwrap_or_default();
            second.target = second.target.take().max(sample.target);
        }
        while self.0.first_key_value().is_some_and(|(at, _)| *at < oldest) {
            self.0.pop_first();
        }
    }

    /// The rates of each second from `start` until `now`. That one is excluded, since other origins' samples of it
    /// may still be in flight.
    pub fn list_rates_since(&self, start: u64, now: u64) -> Vec<(u64, AnswerRates)> {
        self.0
            .range(start.min(now)..now)
            .map(|(at, second)| (*at, second.counts.compute_answer_rates(1)))
            .collect()
    }

    pub fn find_last_flood(&self, now: u64) -> Option<Flood> {
        let flooded: Vec<_> =
            self.0.range(..=now).filter(|(_, second)| second.counts.classify_flood(1).is_some()).collect();
        let sum_rejections = |run: &[(_, &SecondTotals)]| {
            run.iter().map(|(_, second)| second.counts.count_rejections()).fold(0, u64::saturating_add)
        };
        let mut runs =
            flooded.chunk_by(|(earlier, _), (later, _)| **later <= **earlier + MAX_FLOOD_GAP_SECONDS);
        let run = runs.rfind(|run| sum_rejections(run) >= MIN_FLOOD_REJECTIONS)?;
        let (began, ended) = (*run.first()?.0, *run.last()?.0);
        let peak =
            run.iter().map(|(_, second)| second).max_by_key(|second| second.counts.count_rejections())?;
        Some(Flood {
            began,
            ended,
            is_over: ended + MAX_FLOOD_GAP_SECONDS < now,
            peak: peak.counts.count_rejections(),
            resource: peak.target.clone().map(|(_, name)| name).filter(|name| !name.is_empty()),
            reached_mysql: run
                .iter()
                .any(|(_, second)| second.counts.classify_flood(1) == Some(Condition::FloodReachingMysql)),
        })
    }
}

#[cfg(test)]
mod tests {
    use nullgate_shared::layer::Layer;

    use super::super::counts::tests::build_counts;
    use super::*;

    fn add_misses(history: &mut History, at: u64, resource: &str, absent: u64) {
        let resources = [(resource.to_owned(), build_counts(&[(Layer::Filter, absent)], 0))].into();
        history.add_sample(Sample::new(Id(0), at, &resources), at);
    }

    #[test]
    fn the_last_flood_sums_all_origins_and_is_reported_for_an_hour() {
        let mut history = History::default();
        for (at, resource, absent) in [
            (10, "old", 9_000),
            (100, "users", 60),
            (100, "users", 60),
            (101, "posts", 5),
            (104, "users", 700),
            (105, "posts", 200),
            (150, "one batch", 100),
        ] {
            add_misses(&mut history, at, resource, absent);
        }
        let resource = Some("users".to_owned());
        let flood =
            Flood { began: 100, ended: 105, is_over: true, peak: 700, resource, reached_mysql: false };
        assert_eq!(history.find_last_flood(165), Some(flood));
        assert!(!history.find_last_flood(106).unwrap().is_over);
        assert_eq!(
            history.list_rates_since(100, 105).iter().map(|(at, _)| *at).collect::<Vec<_>>(),
            [100, 101, 104]
        );

        add_misses(&mut history, 3_751, "users", 1);
        assert_eq!((history.find_last_flood(3_751), history.0.len()), (None, 1));
    }
}
