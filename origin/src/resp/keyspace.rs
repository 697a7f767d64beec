//! The resources under their Redis key names, for one configuration.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::fast::FixedState;

use super::reply::Reply;
use crate::app::{ReadService, Services};
use crate::config::Config;
use crate::telemetry::metrics::Metrics;

/// Only the configuration inserts names, so the hash needs no random seed.
type ResourcesByName = HashMap<Vec<u8>, Arc<NamedResource>, FixedState>;

pub struct Keyspace {
    pub reads: Arc<ReadService>,
    pub metrics: Arc<Metrics>,
    by_filter_key: ResourcesByName,
    by_row_prefix: ResourcesByName,
    /// The distinct lengths of the row prefixes, the longest first.
    prefix_lengths: Vec<usize>,
}

pub struct NamedResource {
    pub name: String,
    pub serves_rows: bool,
    /// The value of a key with no row.
    pub absent_reply: Reply,
}

impl Keyspace {
    pub fn new(config: &Config, services: &Services) -> Self {
        let (mut by_filter_key, mut by_row_prefix) = (ResourcesByName::default(), ResourcesByName::default());
        for (name, config) in &config.resources {
            let sentinel = config.resp.null_sentinel.clone();
            let absent_reply = sentinel.map_or(Reply::Null, |sentinel| Reply::Bulk(Bytes::from(sentinel)));
            let resource = Arc::new(NamedResource {
                name: name.clone(),
                serves_rows: config.serves_rows(),
                absent_reply,
            });
            by_filter_key.insert(config.resp.get_filter_key(name).into_bytes(), resource.clone());
            by_row_prefix.insert(config.resp.get_row_prefix(name).into_bytes(), resource);
        }
        let mut prefix_lengths: Vec<_> = by_row_prefix.keys().map(Vec::len).collect();
        prefix_lengths.sort_unstable_by_key(|length| Reverse(*length));
        prefix_lengths.dedup();
        let (reads, metrics) = (services.reads.clone(), services.metrics.clone());
        Self { reads, metrics, by_filter_key, by_row_prefix, prefix_lengths }
    }

    /// The resource whose `filter_key` is `name`, or the error to reply with.
    pub fn find_filter(&self, name: &[u8]) -> Result<&NamedResource, Reply> {
        let resource = self.by_filter_key.get(name).map(Arc::as_ref);
        resource.ok_or_else(|| Reply::from_invalid_argument("no resource has the `resp.filter_key`", name))
    }

    /// The resource with the longest `row_prefix` that `name` starts with, and the rest of `name`.
    pub fn find_row<'a>(&self, name: &'a [u8]) -> Result<(&NamedResource, &'a [u8]), Reply> {
        let found = self.prefix_lengths.iter().find_map(|length| {
            let (prefix, key) = name.split_at_checked(*length)?;
            Some((self.by_row_prefix.get(prefix)?.as_ref(), key))
        });
        found.ok_or_else(|| {
            Reply::from_invalid_argument("no resource has a `resp.row_prefix` that starts", name)
        })
    }
}
