//! One origin's recent traffic, and the sum of all origins' reports.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use nullgate_shared::layer::Layer;
use nullgate_shared::top::{TopLists, TopTracker};
use serde::{Deserialize, Serialize};

use super::counts::{Counts, CountsByResource};
use super::history::History;
use super::overview::{Limited, Overview, TopClient, TopKey, TopOverview};
use crate::app::status::GuardStatus;
use crate::base::id;

/// The edge reports twice a second, so rates over one second would flicker.
const RATE_SECONDS: usize = 3;
const TOP_SECONDS: usize = 60;
/// How many clients, and how many keys, are listed.
const TOP_LENGTH: usize = 20;

/// This origin's counts and top lists for each recent second, the latest first.
#[derive(Default)]
pub struct RecentTraffic(VecDeque<(CountsByResource, TopLists)>);

impl RecentTraffic {
    pub fn add_second(&mut self, resources: CountsByResource, top: TopLists) {
        self.0.push_front((resources, top));
        self.0.truncate(TOP_SECONDS);
    }

    pub fn build_report(&self, at: u64, guards: Vec<GuardStatus>) -> Report {
        let mut report = Report { at, guards, ..Report::default() };
        for (age, (resources, _)) in self.0.iter().enumerate() {
            for (name, counts) in resources {
                if age < RATE_SECONDS {
                    *report.resources.entry(name.clone()).or_default() += *counts;
                }
                if let limited @ 1.. = counts.count_by_layers(&[Layer::Limit]) {
                    *report.limited.entry(name.clone()).or_default() += limited;
                }
            }
        }
        Report { top: merge_top_lists(self.0.iter().map(|(_, top)| top)), ..report }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Report {
    at: u64,
    /// Over [`RATE_SECONDS`].
    resources: CountsByResource,
    /// Over [`TOP_SECONDS`], as `top` is.
    limited: BTreeMap<String, u64>,
    top: TopLists,
    pub guards: Vec<GuardStatus>,
}

impl Report {
    /// Sums this report and `others`, except those of origins that have stopped reporting.
    pub fn build_overview(mut self, mut others: Vec<Self>, history: &History, since: u64) -> Overview {
        others.retain(|other| other.at + RATE_SECONDS as u64 >= self.at);
        for other in &others {
            for (name, counts) in &other.resources {
                *self.resources.entry(name.clone()).or_default() += *counts;
            }
            for (name, requests) in &other.limited {
                *self.limited.entry(name.clone()).or_default() += requests;
            }
            for guard in &mut self.guards {
                if let Some(other_guard) =
                    other.guards.iter().find(|other_guard| other_guard.template == guard.template)
                {
                    guard.merge_counts(other_guard);
                }
            }
        }
        let top = merge_top_lists(others.iter().map(|other| &other.top).chain([&self.top]));
        let named = self.resources.iter().filter(|(name, _)| !name.is_empty());
        Overview {
            now: self.at,
            origins: 1 + others.len(),
            total: Counts::sum_resources(&self.resources).compute_rates(RATE_SECONDS as u64),
            resources: named
                .map(|(name, counts)| (name.clone(), counts.compute_rates(RATE_SECONDS as u64)))
                .collect(),
            last_flood: history.find_last_flood(self.at),
            top: build_top_overview(top, self.limited),
            guards: self.guards,
            history: history.list_rates_since(since, self.at),
        }
    }
}

fn merge_top_lists<'a>(all_lists: impl Iterator<Item = &'a TopLists>) -> TopLists {
    let mut top = TopTracker::new(id::generate_random().0);
    for lists in all_lists {
        top.merge(lists);
    }
    top.take(TOP_LENGTH)
}

fn build_top_overview(TopLists { clients, keys }: TopLists, limited: BTreeMap<String, u64>) -> TopOverview {
    let build_limited =
        |(name, requests): (String, u64)| Limited { resource: (!name.is_empty()).then_some(name), requests };
    let mut limited: Vec<_> = limited.into_iter().map(build_limited).collect();
    limited.sort_by_key(|limited| Reverse(limited.requests));
    TopOverview {
        clients: clients
            .into_iter()
            .map(|(client, counts)| TopClient { client: client.to_string(), counts })
            .collect(),
        keys: keys.into_iter().map(|(key, misses)| TopKey { key, misses }).collect(),
        limited,
    }
}
