//! The recorded history of a run, and the checker of the consistency guarantee.
//!
//! Each key has a single sequential writer, and every row stores the version of its write.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

pub type Span = Range<Duration>;

/// How long an update or delete may stay invisible when no origin has confirmed it.
const MAX_UNCONFIRMED_STALENESS: Duration = Duration::from_secs(10);

/// The version of the untracked rows of a bulk insert.
pub const FILLER_VERSION: u64 = u64::MAX;

#[derive(Debug, Clone)]
pub struct Write {
    pub span: Span,
    /// `None` for a delete.
    pub version: Option<u64>,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// An origin answered 200, 201 or 204.
    Confirmed,
    /// MySQL acknowledged it, or an origin answered 202.
    Committed,
    /// The writer got no acknowledgement, and never writes the key again.
    Unknown,
}

#[derive(Debug)]
pub struct Read {
    pub path: String,
    pub span: Span,
    /// `None` for 404.
    pub version: Option<u64>,
    pub answered_by: String,
}

#[derive(Default)]
pub struct History {
    pub writes: HashMap<String, Vec<Write>>,
    /// Versions of the inserts whose outcome, and so whose auto-increment id, is unknown.
    pub unresolved_inserts: HashSet<u64>,
    pub reads: Vec<Read>,
    pub unanswered_count: u64,
    /// Intervals in which Redis served an earlier state undetected, as a demoted primary does.
    pub rollbacks: Vec<Span>,
}

impl History {
    pub fn find_violations(&self) -> Vec<String> {
        let describe = |read: &Read| format!("{read:?}\n  after {:?}", self.writes.get(&read.path));
        self.reads.iter().filter(|read| !self.is_allowed(read)).map(describe).collect()
    }

    fn is_allowed(&self, read: &Read) -> bool {
        let writes = self.writes.get(&read.path).map_or(&[][..], Vec::as_slice);
        let started_writes = &writes[..writes.partition_point(|write| write.span.start <= read.span.end)];
        // The newest write that the read can have seen. Before the first, the key was absent.
        let later_writes =
            match (started_writes.iter().rposition(|write| write.version == read.version), read.version) {
                (Some(index), _) => &started_writes[index + 1..],
                (None, None) => started_writes,
                (None, Some(version)) => {
                    return (version == FILLER_VERSION && writes.is_empty())
                        || self.unresolved_inserts.contains(&version);
                }
            };
        let is_rolled_back =
            self.rollbacks.iter().any(|span| span.start <= read.span.end && read.span.start <= span.end);
        // A stale row is allowed for a bounded time, but a stale 404 never is.
        let may_be_stale =
            |write: &Write| read.version.is_some() && (is_rolled_back || write.outcome == Outcome::Committed);
        let is_overdue = |write: &Write| {
            let max_staleness = if may_be_stale(write) { MAX_UNCONFIRMED_STALENESS } else { Duration::ZERO };
            write.outcome != Outcome::Unknown && write.span.end + max_staleness < read.span.start
        };
        !later_writes.iter().any(is_overdue)
    }

    fn count_by_layer(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::new();
        self.reads.iter().for_each(|read| *counts.entry(read.answered_by.as_str()).or_default() += 1);
        counts
    }

    pub fn format_summary(&self) -> String {
        let writes: usize = self.writes.values().map(Vec::len).sum();
        format!(
            "{writes} writes, {} reads with no answer, and reads answered by {:?}",
            self.unanswered_count,
            self.count_by_layer()
        )
    }

    /// Asserts that every layer answered a read, since the run proves nothing about an unused layer.
    pub fn assert_covers_every_path(&self, has_resp: bool) {
        let http_layers = [
            "edge filter",
            "origin filter",
            "origin sentinel",
            "origin cache",
            "origin mysql",
            "guard at the edge filter",
            "guard at the origin filter",
            "guard at the origin sentinel",
            "exists",
        ];
        for layer in http_layers.into_iter().chain(["BF.EXISTS", "GET"].into_iter().filter(|_| has_resp)) {
            assert!(self.count_by_layer().contains_key(layer), "no read was answered by {layer}");
        }
    }
}

#[test]
fn the_checker_distinguishes_allowed_reads_from_forbidden_ones() {
    let build_span = |start, end| Duration::from_secs(start)..Duration::from_secs(end);
    let build_write =
        |start, version, outcome| Write { span: build_span(start, start + 1), version, outcome };
    let writes = vec![
        build_write(10, Some(1), Outcome::Committed),
        build_write(20, Some(2), Outcome::Committed),
        build_write(34, Some(3), Outcome::Confirmed),
        build_write(40, None, Outcome::Unknown),
    ];
    let history = History { writes: [("key".to_owned(), writes)].into(), ..History::default() };
    for (start, version, is_allowed) in [
        (5, None, true),
        (5, Some(1), false),
        (10, None, true),
        (12, None, false),
        (25, Some(1), true),
        (32, Some(1), false),
        (32, Some(9), false),
        (36, Some(2), false),
        (99, Some(3), true),
        (99, None, true),
    ] {
        let read =
            Read { path: "key".into(), span: build_span(start, start), version, answered_by: String::new() };
        assert_eq!(history.is_allowed(&read), is_allowed, "{read:?}");
    }
}
