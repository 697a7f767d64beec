//! Commands that arrived together. They share one read barrier, and one lookup for each resource and query.

use std::net::IpAddr;

use bytes::Bytes;
use futures_util::future::join_all;
use nullgate_shared::problem::Problem;
use nullgate_shared::replica::Arrival;

use super::command::KeyCommand;
use super::key_group::{KeyGroup, Query};
use super::keyspace::{Keyspace, NamedResource};
use super::parser::Request;
use super::reply::{Protocol, Reply, encode_array, encode_array_header};
use crate::lookup::Freshness;
use crate::model::cache::LookupKind;

/// A pipeline takes no further command once it has this many items.
const FULL_ITEM_COUNT: usize = 10_000;
/// Rows under 1 KiB don't count against the byte budget while they are read, so their number is limited.
const MAX_ROW_COUNT: usize = 100_000;

/// A reply, or one key's part of a reply.
enum Item {
    Ready(Reply),
    /// The next reply of the group at this index.
    Pending(usize),
    /// This key count, once the read barrier has succeeded.
    AfterBarrier(usize),
}

/// What to write next, from the next items.
#[derive(Clone, Copy)]
enum Step {
    One,
    /// This many items as an array, or the first error among them.
    Array(usize),
    /// How many of this many items are true, or the first error among them.
    Count(usize),
    /// The start of an array, whose elements the following steps write.
    ArrayHeader(usize),
    SetProtocol(Protocol),
}

pub struct Pipeline<'a> {
    keyspace: &'a Keyspace,
    initial_protocol: Protocol,
    steps: Vec<Step>,
    items: Vec<Item>,
    groups: Vec<KeyGroup<'a>>,
    row_count: usize,
    /// The resources that a `DEL` has named, whose later reads must reflect every earlier commit.
    refreshed: Vec<&'a NamedResource>,
}

/// Planning.
impl<'a> Pipeline<'a> {
    pub fn new(keyspace: &'a Keyspace, protocol: Protocol) -> Self {
        Self {
            keyspace,
            initial_protocol: protocol,
            steps: Vec::new(),
            items: Vec::new(),
            groups: Vec::new(),
            row_count: 0,
            refreshed: Vec::new(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.items.len() >= FULL_ITEM_COUNT
    }

    pub fn push_reply(&mut self, reply: Reply) {
        self.items.push(Item::Ready(reply));
        self.steps.push(Step::One);
    }

    pub fn push_array_header(&mut self, reply_count: usize) {
        self.steps.push(Step::ArrayHeader(reply_count));
    }

    /// Later replies are encoded in `protocol`.
    pub fn push_protocol(&mut self, protocol: Protocol) {
        self.steps.push(Step::SetProtocol(protocol));
    }

    /// Adds the reply of `command`, unless it returns an error to reply with instead.
    pub fn push_command(&mut self, command: KeyCommand, request: Request) -> Result<(), Reply> {
        let (keyspace, names) = (self.keyspace, request.iter_arguments_from(1));
        let find_filter = || keyspace.find_filter(request.get_argument(1).unwrap_or_default());
        let (name_count, items) = (names.len(), request.iter_arguments_from(2));
        let step = match command {
            KeyCommand::CheckOne | KeyCommand::CheckMany => {
                let target = find_filter()?;
                for key in items {
                    // If Nullgate can't tell, the key may have a row.
                    let item = self.add_to_group(target, Query::Filter, key);
                    self.items.push(item.unwrap_or(Item::Ready(Reply::Boolean(true))));
                }
                if command == KeyCommand::CheckOne { Step::One } else { Step::Array(name_count - 1) }
            }
            KeyCommand::Exists => {
                self.push_lookups(LookupKind::Existence, names);
                Step::Count(name_count)
            }
            KeyCommand::GetOne | KeyCommand::GetMany => {
                if self.row_count + name_count > MAX_ROW_COUNT {
                    let message = format!(
                        "one MGET or transaction, with the commands just before it, reads at most {MAX_ROW_COUNT} rows"
                    );
                    return Err(Reply::from_error("ERR", message));
                }
                self.row_count += name_count;
                self.push_lookups(LookupKind::Row, names);
                if command == KeyCommand::GetOne { Step::One } else { Step::Array(name_count) }
            }
            KeyCommand::Delete => {
                for name in names {
                    let row_target = keyspace.find_row(name).map(|(target, _)| target);
                    let target = row_target.or_else(|error| keyspace.find_filter(name).or(Err(error)))?;
                    if self.get_freshness(target) == Freshness::Default {
                        self.refreshed.push(target);
                    }
                }
                self.items.push(Item::AfterBarrier(name_count));
                Step::One
            }
            KeyCommand::UpdateOne | KeyCommand::AddMany | KeyCommand::Insert | KeyCommand::Reserve => {
                find_filter()?;
                self.items.push(Item::Ready(build_filter_write_reply(command, items)?));
                Step::One
            }
        };
        self.steps.push(step);
        Ok(())
    }

    fn push_lookups<'n>(&mut self, kind: LookupKind, names: impl Iterator<Item = &'n [u8]>) {
        let keyspace = self.keyspace;
        for name in names {
            let item = match keyspace.find_row(name) {
                Ok((target, key)) => self.add_to_group(target, Query::Lookup(kind), key),
                // Applications check that their filter exists before they create it.
                Err(_) if kind == LookupKind::Existence && keyspace.find_filter(name).is_ok() => {
                    Ok(Item::Ready(Reply::Boolean(true)))
                }
                Err(error) => Err(error),
            };
            self.items.push(item.unwrap_or_else(Item::Ready));
        }
    }

    fn get_freshness(&self, target: &NamedResource) -> Freshness {
        let is_refreshed = self.refreshed.iter().any(|refreshed| std::ptr::eq(*refreshed, target));
        if is_refreshed { Freshness::Latest } else { Freshness::Default }
    }

    fn add_to_group(&mut self, target: &'a NamedResource, query: Query, key: &[u8]) -> Result<Item, Reply> {
        let freshness = self.get_freshness(target);
        let index = self
            .groups
            .iter()
            .position(|group| group.is_for(target, query, freshness))
            .unwrap_or(self.groups.len());
        if index == self.groups.len() {
            self.groups.push(KeyGroup::new(&self.keyspace.reads, target, query, freshness)?);
        }
        self.groups[index].push_key(key)?;
        Ok(Item::Pending(index))
    }
}

/// Execution.
impl Pipeline<'_> {
    /// Returns the encoded replies of `command_count` commands, which all arrived before `arrival`.
    pub async fn execute(self, command_count: u64, peer: IpAddr, arrival: Arrival) -> Bytes {
        let Keyspace { reads, metrics, .. } = self.keyspace;
        let wait_for_barrier = async { !self.refreshed.is_empty() && reads.wait_for_barrier(arrival).await };
        let lookups = join_all(self.groups.iter().map(|group| group.execute(peer, arrival)));
        let (is_fresh, outcomes) = tokio::join!(wait_for_barrier, lookups);
        let (mut group_replies, reservations): (Vec<_>, Vec<_>) =
            outcomes.into_iter().map(|(replies, reservation)| (replies.into_iter(), reservation)).unzip();

        let mut replies = Vec::with_capacity(self.items.len());
        for item in self.items {
            match item {
                Item::Ready(reply) => replies.push(reply),
                Item::Pending(index) => replies.extend(group_replies[index].next()),
                Item::AfterBarrier(key_count) if is_fresh => replies.push(Reply::Integer(key_count)),
                Item::AfterBarrier(_) => replies.push(
                    Problem::unavailable(
                        "the read barrier failed, so a cached row may not show your write yet",
                    )
                    .into(),
                ),
            }
        }
        let (output, error_count) = encode_steps(&self.steps, &replies, self.initial_protocol);
        reads.count_requests(peer, command_count);
        metrics.resp_commands.inc_by(command_count);
        metrics.resp_errors.inc_by(error_count);
        reservations.into_iter().fold(output.into(), |output, reservation| reservation.attach(output))
    }
}

/// What RedisBloom replies when `command` succeeds. `arguments` follow the filter's name.
fn build_filter_write_reply<'a>(
    command: KeyCommand,
    arguments: impl ExactSizeIterator<Item = &'a [u8]>,
) -> Result<Reply, Reply> {
    let item_count = match command {
        KeyCommand::Reserve => return Ok(Reply::OK),
        KeyCommand::AddMany => arguments.len(),
        KeyCommand::Insert => {
            arguments.skip_while(|word| !word.eq_ignore_ascii_case(b"ITEMS")).skip(1).count()
        }
        _ => return Ok(Reply::Boolean(true)),
    };
    if item_count == 0 {
        return Err(Reply::from_error("ERR", "BF.INSERT needs ITEMS and at least one item"));
    }
    Ok(Reply::Array(vec![Reply::Boolean(true); item_count]))
}

/// Returns the output, and the number of errors in it.
fn encode_steps(steps: &[Step], mut replies: &[Reply], mut protocol: Protocol) -> (Vec<u8>, u64) {
    // Exact for rows, since a buffer that doubled would take twice what the byte budget counts.
    let estimate_bytes = |reply: &Reply| if let Reply::Bulk(bytes) = reply { bytes.len() + 16 } else { 5 };
    let mut output = Vec::with_capacity(replies.iter().map(estimate_bytes).sum::<usize>() + 8 * steps.len());
    let mut error_count = 0;
    for &step in steps {
        let item_count = match step {
            Step::One => 1,
            Step::Array(count) | Step::Count(count) => count,
            Step::ArrayHeader(_) | Step::SetProtocol(_) => 0,
        };
        let (items, rest) = replies.split_at(item_count);
        replies = rest;
        if let Some(error) = items.iter().find(|item| item.is_error()) {
            error.encode(protocol, &mut output);
            error_count += 1;
            continue;
        }
        match step {
            Step::One => items[0].encode(protocol, &mut output),
            Step::Array(_) => encode_array(items, protocol, &mut output),
            Step::Count(_) => {
                let count = items.iter().filter(|item| **item == Reply::Boolean(true)).count();
                Reply::Integer(count).encode(protocol, &mut output);
            }
            Step::ArrayHeader(count) => encode_array_header(count, &mut output),
            Step::SetProtocol(next) => protocol = next,
        }
    }
    (output, error_count)
}
