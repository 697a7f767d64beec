//! The results of a replay, and their output.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use nullgate_shared::guard::{Guard, Outcome, is_served_status};

use crate::cli::output::create_table;

const MAX_LISTED_URLS: usize = 10_000;

pub struct Report<'a> {
    guards: &'a [Guard],
    pub requests: u64,
    /// The count of each outcome, by guard index.
    outcomes: Vec<[u64; Outcome::ALL.len()]>,
    /// How often the application served each URL that would have been refused, by its status.
    served: BTreeMap<(String, u16), u64>,
    unlisted_count: u64,
}

impl<'a> Report<'a> {
    pub fn new(guards: &'a [Guard]) -> Self {
        let outcomes = vec![Default::default(); guards.len()];
        Self { guards, requests: 0, outcomes, served: BTreeMap::new(), unlisted_count: 0 }
    }

    pub fn count_outcome(&mut self, guard_index: usize, outcome: Outcome) {
        self.outcomes[guard_index][outcome as usize] += 1;
    }

    pub fn count_refusal(&mut self, guard_index: usize, target: String, status: u16) {
        self.count_outcome(guard_index, Outcome::WouldRefuse);
        if !is_served_status(status) {
            return;
        }
        self.count_outcome(guard_index, Outcome::Disagreed);
        let answer = (target, status);
        if self.served.len() < MAX_LISTED_URLS || self.served.contains_key(&answer) {
            *self.served.entry(answer).or_default() += 1;
        } else {
            self.unlisted_count += 1;
        }
    }

    /// Whether the application served no request that a guard would have refused.
    pub fn is_safe(&self) -> bool {
        self.served.is_empty()
    }

    pub fn print(&self) {
        const COLUMNS: [Outcome; 4] =
            [Outcome::Passed, Outcome::Unsure, Outcome::WouldRefuse, Outcome::Disagreed];
        let mut guards = create_table(["guard", "resource"].into_iter().chain(COLUMNS.map(Outcome::name)));
        for (Guard { template, resource, .. }, counts) in self.guards.iter().zip(&self.outcomes) {
            let counts = COLUMNS.map(|outcome| counts[outcome as usize].to_string());
            guards.add_row([template.clone(), resource.clone()].into_iter().chain(counts));
        }
        let refused_count: u64 =
            self.outcomes.iter().map(|counts| counts[Outcome::WouldRefuse as usize]).sum();
        println!(
            "{}\n\nThe guards would have stopped {refused_count} of {} requests.",
            guards.trim_fmt(),
            self.requests
        );
        if self.outcomes.iter().flatten().all(|count| *count == 0) {
            println!("No request matched a template, so these logs say nothing about the guards.");
            return;
        }
        if self.is_safe() {
            println!("The application served none of those.");
            return;
        }

        println!(
            "The application served those below, whose keys have no row now. A row that was deleted since is \
             harmless.\nFor a redirect or a page that needs no row, narrow the guard or add the word to `reserved`.\n"
        );
        let mut served: Vec<_> = self.served.iter().collect();
        served.sort_by_key(|(_, request_count)| Reverse(**request_count));
        println!("   times  status  URL");
        for ((target, status), request_count) in served {
            println!("{request_count:>8}  {status:>6}  {target}");
        }
        if self.unlisted_count > 0 {
            println!(
                "and {} requests for other URLs, past the {MAX_LISTED_URLS} that are listed",
                self.unlisted_count
            );
        }
    }
}
