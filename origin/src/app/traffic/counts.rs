//! Traffic counts over an interval, and their classification.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use nullgate_shared::layer::{Hop, Layer};
use serde::{Deserialize, Serialize};

use super::overview::{AnswerRates, Condition, Rates};
use crate::telemetry::metrics::{AnswerCounters, ResourceMetrics};

/// A flood has this many refusals and absent keys a second, which are a tenth of all answers or more.
const FLOOD_RATE: u64 = 100;
const FLOOD_DIVISOR: u64 = 10;
/// Reads are failing once one answer in this many is a 503.
const FAILING_DIVISOR: u64 = 100;
const REJECTING_LAYERS: [Layer; 4] = [Layer::Limit, Layer::Validation, Layer::Filter, Layer::Sentinel];

/// Requests that named no resource are under the empty name.
pub type CountsByResource = BTreeMap<String, Counts>;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub answers: [[u64; Layer::ALL.len()]; Hop::ALL.len()],
    pub table_reads: u64,
    pub table_misses: u64,
    pub false_positives: u64,
    /// Guarded requests that were forwarded to the application, and count as no layer's answer.
    pub passed_on: u64,
    /// The part of `passed_on` that a guard in observe mode would have refused.
    pub would_refuse: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(&other, u64::saturating_add);
    }
}

impl Counts {
    pub fn from_answers(counters: &AnswerCounters) -> Self {
        let answers = Hop::ALL.map(|hop| Layer::ALL.map(|layer| counters.get_counter(hop, layer).get()));
        Self { answers, ..Self::default() }
    }

    pub fn from_resource(metrics: &ResourceMetrics) -> Self {
        Self {
            table_reads: metrics.table_reads.get(),
            table_misses: metrics.table_misses.get(),
            false_positives: metrics.false_positives.get(),
            passed_on: metrics.passed_on.get(),
            would_refuse: metrics.would_refuse.get(),
            ..Self::from_answers(&metrics.answers)
        }
    }

    pub fn sum_resources(resources: &CountsByResource) -> Self {
        resources.values().fold(Self::default(), |total, other| total.combine(other, u64::saturating_add))
    }

    pub fn subtract(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    /// Applies `operation` to each pair of corresponding counters.
    fn combine(&self, other: &Self, operation: fn(u64, u64) -> u64) -> Self {
        let combine_hop = |hop: usize| {
            std::array::from_fn(|layer| operation(self.answers[hop][layer], other.answers[hop][layer]))
        };
        Self {
            answers: std::array::from_fn(combine_hop),
            table_reads: operation(self.table_reads, other.table_reads),
            table_misses: operation(self.table_misses, other.table_misses),
            false_positives: operation(self.false_positives, other.false_positives),
            passed_on: operation(self.passed_on, other.passed_on),
            would_refuse: operation(self.would_refuse, other.would_refuse),
        }
    }

    pub fn count_by_layers(&self, layers: &[Layer]) -> u64 {
        let counts = self.answers.iter().flat_map(|hop| layers.iter().map(|layer| hop[*layer as usize]));
        counts.fold(0, u64::saturating_add)
    }

    fn count_all(&self) -> u64 {
        self.count_by_layers(&Layer::ALL).saturating_add(self.passed_on)
    }

    /// Absent keys that reached MySQL, from Nullgate or through an application. One request may be in both counts, so this is their maximum.
    fn count_mysql_misses(&self) -> u64 {
        self.table_misses.max(self.would_refuse)
    }

    /// Refusals and absent keys, wherever they were answered.
    pub fn count_rejections(&self) -> u64 {
        self.count_by_layers(&REJECTING_LAYERS).saturating_add(self.count_mysql_misses())
    }

    /// The kind of flood in these counts over `seconds`, if any. One that reaches MySQL needs no minimum share.
    pub fn classify_flood(&self, seconds: u64) -> Option<Condition> {
        let (rejection_count, threshold) = (self.count_rejections(), FLOOD_RATE * seconds);
        let is_flood = rejection_count >= threshold && rejection_count >= self.count_all() / FLOOD_DIVISOR;
        if self.count_mysql_misses() >= threshold
            || (is_flood && self.count_mysql_misses() >= rejection_count / FLOOD_DIVISOR)
        {
            Some(Condition::FloodReachingMysql)
        } else {
            is_flood.then_some(Condition::Flood)
        }
    }

    fn classify_traffic(&self, seconds: u64) -> Condition {
        match self.count_all() {
            0 => Condition::Idle,
            all if self.count_by_layers(&[Layer::Shed]) >= all.div_ceil(FAILING_DIVISOR) => {
                Condition::Failing
            }
            _ => self.classify_flood(seconds).unwrap_or(Condition::Normal),
        }
    }

    pub fn compute_rates(&self, seconds: u64) -> Rates {
        let to_rate = |count: u64| count as f64 / seconds as f64;
        Rates {
            condition: self.classify_traffic(seconds),
            all: to_rate(self.count_all()),
            passed_on: to_rate(self.passed_on),
            turned_away: to_rate(self.count_by_layers(&REJECTING_LAYERS)),
            shed: to_rate(self.count_by_layers(&[Layer::Shed])),
            table_reads: to_rate(self.table_reads),
            table_misses: to_rate(self.table_misses),
            false_positives: to_rate(self.false_positives),
            answers: self.compute_answer_rates(seconds),
        }
    }

    pub fn compute_answer_rates(&self, seconds: u64) -> AnswerRates {
        let mut rates = AnswerRates::new();
        for (hop, counts) in Hop::ALL.into_iter().zip(self.answers) {
            for (layer, count) in Layer::ALL.into_iter().zip(counts).filter(|(_, count)| *count > 0) {
                rates.entry(hop.name().to_owned()).or_default().insert(layer, count as f64 / seconds as f64);
            }
        }
        rates
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn build_counts(answers: &[(Layer, u64)], table_misses: u64) -> Counts {
        let mut counts = Counts { table_misses, ..Counts::default() };
        for (layer, count) in answers {
            counts.answers[Hop::Origin as usize][*layer as usize] = *count;
        }
        counts
    }

    #[test]
    fn traffic_is_classified_by_its_counts() {
        use Layer::{Cache, Filter, Limit, Mysql, Shed};
        for (answers, table_misses, expected) in [
            (&[][..], 0, Condition::Idle),
            (&[(Filter, 99)], 0, Condition::Normal),
            (&[(Cache, 50_000), (Filter, 500)], 0, Condition::Normal),
            (&[(Mysql, 4_000)], 0, Condition::Normal),
            (&[(Cache, 600), (Filter, 400)], 0, Condition::Flood),
            (&[(Limit, 5_000), (Mysql, 10)], 10, Condition::Flood),
            (&[(Mysql, 4_000)], 4_000, Condition::FloodReachingMysql),
            (&[(Cache, 50_000), (Mysql, 500)], 500, Condition::FloodReachingMysql),
            (&[(Shed, 3)], 0, Condition::Failing),
            (&[(Filter, 5_000), (Shed, 500)], 0, Condition::Failing),
        ] {
            assert_eq!(build_counts(answers, table_misses).classify_traffic(1), expected, "{answers:?}");
        }
        let observed = Counts { passed_on: 900, would_refuse: 800, ..Counts::default() };
        assert_eq!(observed.classify_traffic(1), Condition::FloodReachingMysql);
        assert_eq!(
            Counts { passed_on: 50_000, ..build_counts(&[(Filter, 500)], 0) }.classify_traffic(1),
            Condition::Normal
        );
        let failing = build_counts(&[(Shed, 900)], 0).compute_rates(3);
        assert_eq!((failing.turned_away, failing.shed), (0.0, 300.0));
    }
}
