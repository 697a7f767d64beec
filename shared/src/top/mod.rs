//! The top clients by requests and the top keys by misses. Counts may be too low, but never too high.

mod heavy_hitters;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use self::heavy_hitters::{Counts, HeavyHitters};
use crate::key::Key;
use crate::limit::Network;

/// A longer key is truncated to this length before it is counted.
const MAX_KEY_BYTES: usize = 200;
/// Counting a key costs about as much as a filter lookup, so only a batch's first absent keys are counted.
const KEYS_PER_REQUEST: u32 = 4;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientCounts {
    pub requests: u64,
    /// Keys that had no row.
    pub misses: u64,
    /// Requests that got 429.
    pub limited: u64,
}

impl Counts for ClientCounts {
    /// Each absent key in a batch weighs as much as one request.
    fn get_weight(&self) -> u64 {
        self.requests.max(self.misses)
    }

    fn add(&mut self, other: Self) {
        self.requests.add(other.requests);
        self.misses.add(other.misses);
        self.limited.add(other.limited);
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MissedKey {
    pub resource: CompactString,
    pub key: CompactString,
}

impl MissedKey {
    fn new(resource: &str, key: &str) -> Self {
        let truncate = |text: &str| text[..text.floor_char_boundary(MAX_KEY_BYTES)].into();
        Self { resource: truncate(resource), key: truncate(key) }
    }
}

/// Each list is in descending order of weight.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopLists {
    pub clients: Vec<(Network, ClientCounts)>,
    pub keys: Vec<(MissedKey, u64)>,
}

pub struct TopTracker {
    clients: HeavyHitters<Network, ClientCounts>,
    keys: HeavyHitters<MissedKey, u64>,
}

impl TopTracker {
    pub fn new(seed: u64) -> Self {
        Self { clients: HeavyHitters::new(seed), keys: HeavyHitters::new(seed) }
    }

    pub fn count_request(&mut self, client: Network, was_limited: bool) {
        self.clients.add(client, ClientCounts { requests: 1, misses: 0, limited: was_limited.into() });
    }

    /// Counts requests that were not rate limited.
    pub fn count_requests(&mut self, client: Network, requests: u64) {
        self.clients.add(client, ClientCounts { requests, ..ClientCounts::default() });
    }

    /// Counts the absent keys of one request, and returns their number.
    pub fn count_misses<'a>(
        &mut self,
        client: Network,
        resource: &str,
        keys: impl IntoIterator<Item = &'a Key>,
    ) -> u32 {
        let mut misses = 0;
        for key in keys {
            if misses < KEYS_PER_REQUEST {
                self.keys.add(MissedKey::new(resource, key.as_str()), 1);
            }
            misses += 1;
        }
        if misses > 0 {
            self.clients.add(client, ClientCounts { misses: misses.into(), ..ClientCounts::default() });
        }
        misses
    }

    pub fn merge(&mut self, lists: &TopLists) {
        for (client, counts) in &lists.clients {
            self.clients.add(*client, *counts);
        }
        for (MissedKey { resource, key }, misses) in &lists.keys {
            self.keys.add(MissedKey::new(resource, key), *misses);
        }
    }

    /// Returns up to `max_count` clients and keys, and clears all counts.
    pub fn take(&mut self, max_count: usize) -> TopLists {
        TopLists { clients: self.clients.take(max_count), keys: self.keys.take(max_count) }
    }
}
