//! Lookups of many values in one resource, for internal callers. A value counts once in the metrics and the top
//! lists, however many candidate keys it has.

use std::sync::Arc;

use nullgate_shared::layer::Layer;
use nullgate_shared::problem::Problem;
use nullgate_shared::replica::Arrival;

use super::reads::{Caller, ReadService};
use super::registry::Registration;
use crate::lookup::{Answer, CandidateKeys, KeyResult, Resource};
use crate::model::cache::LookupKind;

pub struct KeyBatch<'a> {
    reads: &'a ReadService,
    registration: &'a Registration,
    pub resource: Arc<Resource>,
    pub candidates: CandidateKeys,
}

impl<'a> KeyBatch<'a> {
    /// An empty batch for the resource `name`. Fails if there is none, or if its table can't be served.
    pub fn new(reads: &'a ReadService, name: &str) -> Result<Self, Problem> {
        let registration = reads.registry.get(name).ok_or(Problem::NO_ROUTE)?;
        let resource = registration.get_resource()?;
        Ok(Self { reads, registration, resource, candidates: CandidateKeys::default() })
    }

    /// The result for each value. An invalid value has no row.
    pub async fn look_up_values(&self, kind: LookupKind, caller: Caller, arrival: Arrival) -> Vec<KeyResult> {
        let lookup = self.reads.build_lookup(&self.resource, caller, arrival);
        let key_results = lookup.look_up_each_key(kind, self.candidates.as_slice()).await;
        let results: Vec<_> =
            self.candidates.iter_ranges().map(|range| merge_candidate_results(&key_results[range])).collect();
        let get_layer =
            |result: &KeyResult| result.as_ref().map_or_else(|problem| problem.layer, |answer| answer.layer);
        self.reads.count_answers(Some(self.registration), results.iter().map(get_layer), arrival);
        self.record_misses(
            caller,
            results.iter().map(|result| matches!(result, Ok(Answer { row: None, .. }))),
        );
        results
    }

    /// Whether each value may have a row, by the filter alone. Those that may count as passed on.
    pub async fn check_filter(&self, caller: Caller, arrival: Arrival) -> Vec<bool> {
        let lookup = self.reads.build_lookup(&self.resource, caller, arrival);
        let key_results = lookup.check_filter(self.candidates.as_slice()).await;
        let results: Vec<_> =
            self.candidates.iter_ranges().map(|range| key_results[range].contains(&true)).collect();
        let passed_count = results.iter().filter(|may_exist| **may_exist).count();
        if passed_count > 0 {
            self.registration.metrics.passed_on.inc_by(passed_count as u64);
        }
        if passed_count < results.len() {
            let refused = self.candidates.iter_ranges().zip(&results).filter(|(_, may_exist)| !**may_exist);
            let layers =
                refused.map(|(range, _)| if range.is_empty() { Layer::Validation } else { Layer::Filter });
            self.reads.count_answers(Some(self.registration), layers, arrival);
            self.record_misses(caller, results.iter().map(|may_exist| !may_exist));
        }
        results
    }

    /// `absent_flags` has an item for each value.
    fn record_misses(&self, caller: Caller, absent_flags: impl Iterator<Item = bool>) {
        let absent = self.candidates.iter_ranges().zip(absent_flags).filter(|(_, is_absent)| *is_absent);
        let keys = absent.filter_map(|(range, _)| self.candidates.as_slice()[range].first());
        self.reads.record_misses(caller, self.resource.get_name(), keys);
    }
}

/// The first row among one value's `results`, or else a failure, or else the miss of the deepest layer.
fn merge_candidate_results(results: &[KeyResult]) -> KeyResult {
    let get_rank = |result: &&KeyResult| match result {
        Ok(Answer { row: Some(_), .. }) => (true, Layer::Shed),
        Ok(Answer { row: None, layer }) => (false, *layer),
        Err(_) => (false, Layer::Shed),
    };
    let deciding = results.iter().rev().max_by_key(get_rank);
    deciding.cloned().unwrap_or(Ok(Answer { row: None, layer: Layer::Validation }))
}
