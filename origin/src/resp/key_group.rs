//! The keys of one pipeline that ask one resource the same question, and so share one lookup.

use std::net::IpAddr;

use nullgate_shared::limit::Client;
use nullgate_shared::problem::Problem;
use nullgate_shared::replica::Arrival;
use nullgate_shared::target::MAX_TARGET_BYTES;

use super::keyspace::NamedResource;
use super::reply::Reply;
use crate::app::{Caller, KeyBatch, ReadService};
use crate::lookup::{Freshness, KeyInput, KeyResult, Reservation};
use crate::model::cache::LookupKind;

/// As over HTTP.
const MAX_KEY_BYTES: usize = MAX_TARGET_BYTES;
/// Each `VARBINARY` part can double a key's candidates. This admits four such parts.
const MAX_CANDIDATES_PER_KEY: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Query {
    /// Whether the key may have a row, by the filter alone.
    Filter,
    Lookup(LookupKind),
}

pub struct KeyGroup<'a> {
    target: &'a NamedResource,
    query: Query,
    freshness: Freshness,
    batch: KeyBatch<'a>,
}

impl<'a> KeyGroup<'a> {
    pub fn new(
        reads: &'a ReadService,
        target: &'a NamedResource,
        query: Query,
        freshness: Freshness,
    ) -> Result<Self, Reply> {
        if query == Query::Lookup(LookupKind::Row) && !target.serves_rows {
            let message =
                format!("resource `{}` has no `columns`, so it serves no rows; use EXISTS", target.name);
            return Err(Reply::from_error("ERR", message));
        }
        Ok(Self { target, query, freshness, batch: KeyBatch::new(reads, &target.name)? })
    }

    pub fn is_for(&self, target: &NamedResource, query: Query, freshness: Freshness) -> bool {
        std::ptr::eq(self.target, target) && self.query == query && self.freshness == freshness
    }

    /// Fails if Nullgate can't tell which row `key` names. The configured bounds and pattern don't apply: the
    /// protocol has no reply for a key outside them but "missing", which may be false.
    pub fn push_key(&mut self, key: &[u8]) -> Result<(), Reply> {
        if key.len() > MAX_KEY_BYTES {
            return Err(Reply::from_error("ERR", format_args!("the key exceeds {MAX_KEY_BYTES} bytes")));
        }
        let KeyBatch { resource, candidates, .. } = &mut self.batch;
        let input = KeyInput::Scalar(key.into());
        candidates
            .push_value(
                &input,
                &resource.unrestricted_rule,
                &resource.get_table().key,
                MAX_CANDIDATES_PER_KEY,
            )
            .map_err(|error| Reply::from_error("ERR", format_args!("the key {error}")))
    }

    /// Returns the reply for each key, and the byte budget for the copies of their rows.
    pub async fn execute(&self, peer: IpAddr, arrival: Arrival) -> (Vec<Reply>, Reservation) {
        let caller = Caller::Internal(Client::unlimited(peer), self.freshness);
        let Query::Lookup(kind) = self.query else {
            let results = self.batch.check_filter(caller, arrival).await;
            return (results.into_iter().map(Reply::Boolean).collect(), Reservation::default());
        };
        let results = self.batch.look_up_values(kind, caller, arrival).await;
        let row_bytes = results.iter().flatten().flat_map(|answer| &answer.row).map(|row| row.len()).sum();
        let reservation = self.batch.resource.reserve(row_bytes);
        let to_reply = |result| self.build_reply(kind, result, reservation.as_ref().err());
        (results.into_iter().map(to_reply).collect(), reservation.unwrap_or_default())
    }

    fn build_reply(&self, kind: LookupKind, result: KeyResult, budget_problem: Option<&Problem>) -> Reply {
        match (result.map(|answer| answer.row), kind) {
            (Err(problem), _) => problem.into(),
            (Ok(row), LookupKind::Existence) => Reply::Boolean(row.is_some()),
            (Ok(None), LookupKind::Row) => self.target.absent_reply.clone(),
            (Ok(Some(row)), LookupKind::Row) => {
                budget_problem.map_or(Reply::Bulk(row), |problem| problem.clone().into())
            }
        }
    }
}
