//! Assembling events into whole transactions.
//!
//! An XA transaction logs its rows at `XA PREPARE`, but they become visible at `XA COMMIT`. So its effects are
//! deferred until the commit, and a commit whose prepare was not read invalidates every filter.

use std::collections::HashMap;
use std::mem::take;

use anyhow::{Context, Result, bail, ensure};
use mysql_common::binlog::consts::{EventFlags, EventType};
use mysql_common::binlog::events::{AnonymousGtidEvent, GtidEvent, RowsEventData, TableMapEvent};

use super::alter::Alteration;
use super::connect::Dialect;
use super::cursor::Cursor;
use super::effect::{Effects, InvalidationScope};
use super::event::Event;
use super::mariadb::{MariadbEvent, TransactionStart};
use super::mark::MarkTracker;
use super::parser::Target;
use super::rows::{self, TableRows};
use super::statement::Statement;
use super::watch::{Watch, WatchChange, WatchedTable};
use super::write::Write;
use crate::mysql::point::Point;
use crate::mysql::release::Product;
use crate::mysql::schema::name::TableName;
use crate::mysql::schema::programs::Programs;
use crate::mysql::xid::Xid;

/// The number of keys that ends a batch. A transaction with more is returned in chunks.
const MAX_BATCH_KEYS: usize = 5_000;
const MAX_BATCH_TRANSACTIONS: usize = 5_000;

const MISSING_COMMIT_MESSAGE: &str = "missing commit event for a transaction";
const UNAVAILABLE_PROGRAMS_REASON: &str =
    "a write in statement format, which may have run any trigger (see `nullgate doctor`)";

/// The transaction being read.
struct OpenTransaction {
    /// Any position that includes this one, and lies between transactions, includes the whole transaction.
    point: Point,
    effects: Effects,
    /// A statement outside `BEGIN` is a transaction by itself.
    has_begun: bool,
    xid: Option<Xid>,
    /// Whether its statement was logged without taking effect, as in a two-phase `ALTER`.
    has_no_effect: bool,
    is_chunked: bool,
}

/// A batch of whole transactions, possibly followed by a chunk of a large one.
pub(super) struct Batch {
    pub effects: Effects,
    /// The point after the last whole transaction.
    pub end: Point,
    /// A point that includes every transaction of the batch, even the partial one, and little else.
    pub extent: Point,
    pub has_chunk: bool,
    /// This and `has_unordered_commit` are inputs of the visibility proof.
    pub xa_commits: Vec<Xid>,
    pub has_unordered_commit: bool,
}

/// What is known of the server's programs at the current point of the binlog.
#[derive(Default)]
pub(super) enum KnownPrograms {
    /// The account can't list them, or the query failed.
    #[default]
    Unavailable,
    /// A statement may have changed them.
    Outdated,
    /// The list is valid for transactions after this point. An earlier one may have run a program since dropped.
    After(Point, Programs),
}

pub(super) struct Assembler {
    dialect: Dialect,
    open: Option<OpenTransaction>,
    /// The table maps of the open transaction, by table id.
    table_maps: HashMap<u64, TableMapEvent<'static>>,
    /// The deferred effects of prepared XA transactions.
    prepared: HashMap<Xid, Effects>,
    finished: Effects,
    finished_count: usize,
    xa_commits: Vec<Xid>,
    has_unordered_commit: bool,
    cursor: Cursor,
    /// The point of the open transaction, while `finished` contains a chunk of it.
    chunked_transaction: Option<Point>,
    /// Whether `finished` ends with the last chunk of a transaction.
    ends_large_transaction: bool,
    pub programs: KnownPrograms,
    /// Whether a write has needed `programs` since they were read.
    pub has_needed_programs: bool,
}

impl Assembler {
    pub fn new(start: Point, dialect: Dialect) -> Self {
        Self {
            dialect,
            open: None,
            table_maps: HashMap::new(),
            prepared: HashMap::new(),
            finished: Effects::default(),
            finished_count: 0,
            xa_commits: Vec::new(),
            has_unordered_commit: false,
            cursor: Cursor::new(start),
            chunked_transaction: None,
            ends_large_transaction: false,
            programs: KnownPrograms::Unavailable,
            has_needed_programs: false,
        }
    }

    pub fn is_within_transaction(&self) -> bool {
        self.open.is_some()
    }

    pub fn is_within_large_transaction(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.is_chunked)
    }

    /// Whether [`Self::take_batch`] would return a transaction, a chunk or a later end point.
    pub fn has_batch(&self) -> bool {
        self.finished_count > 0 || self.cursor.has_moved || self.chunked_transaction.is_some()
    }

    /// Whether more transactions may join the batch. None may until a changed schema or changed programs have been
    /// read again, or a build that has waited for a large transaction has started.
    pub fn has_capacity(&self) -> bool {
        self.finished.count_keys() < MAX_BATCH_KEYS
            && self.finished_count < MAX_BATCH_TRANSACTIONS
            && self.chunked_transaction.is_none()
            && !self.ends_large_transaction
            && !self.finished.has_schema_change()
            && !matches!(self.programs, KnownPrograms::Outdated)
    }

    /// Removes and returns the effects assembled so far, with the positions that they reach.
    pub fn take_batch(&mut self) -> Batch {
        self.finished_count = 0;
        self.cursor.has_moved = false;
        self.ends_large_transaction = false;
        let (mut extent, has_chunk) = (self.cursor.committed.clone(), self.chunked_transaction.is_some());
        if let Some(transaction) = self.chunked_transaction.take() {
            extent.extend(&transaction);
        }
        let (effects, xa_commits) = (take(&mut self.finished), take(&mut self.xa_commits));
        let has_unordered_commit = take(&mut self.has_unordered_commit);
        Batch { effects, end: self.cursor.end.clone(), extent, has_chunk, xa_commits, has_unordered_commit }
    }

    /// Advances the cursor past `event`. Call it after adding each event or statement.
    pub fn advance_past(&mut self, event: &Event, tracker: &MarkTracker) -> Result<()> {
        self.cursor.advance_past(event, tracker, self.open.is_some())
    }

    /// Adds any event except a query. `tracker` must have recorded `event`.
    pub fn add_event(&mut self, event: &Event, tracker: &MarkTracker, watches: &[Watch<'_>]) -> Result<()> {
        if let Some(rows) = event.parse_rows()? {
            return self.add_rows(&rows, event.is_truncated, watches);
        }
        match event.get_type() {
            Some(EventType::HEARTBEAT_EVENT) => ensure!(self.open.is_none(), MISSING_COMMIT_MESSAGE),
            Some(EventType::GTID_EVENT | EventType::GTID_TAGGED_LOG_EVENT) => {
                self.begin_at_gtid(&event.parse()?, event, tracker)?
            }
            Some(EventType::ANONYMOUS_GTID_EVENT) => {
                self.begin_at_gtid(&event.parse::<AnonymousGtidEvent>()?.0, event, tracker)?
            }
            Some(EventType::TABLE_MAP_EVENT) => {
                let map = event.parse::<TableMapEvent>()?.into_owned();
                self.table_maps.insert(map.table_id(), map);
            }
            Some(EventType::XID_EVENT) => self.commit(),
            Some(EventType::XA_PREPARE_LOG_EVENT) => self.prepare(event.body.first() == Some(&1)),
            Some(EventType::EXECUTE_LOAD_QUERY_EVENT) => {
                self.invalidate_filters(watches, "LOAD DATA in statement format")
            }
            Some(EventType::INCIDENT_EVENT) => bail!("the server logged an incident"),
            Some(EventType::UNKNOWN_EVENT | EventType::ENUM_END_EVENT) | None => {
                match MariadbEvent::read(event)? {
                    Some(MariadbEvent::TransactionStart(start)) => {
                        self.begin(Point::File(tracker.to_position()?), start)?
                    }
                    Some(MariadbEvent::Checkpoint { .. } | MariadbEvent::Metadata) => {}
                    Some(MariadbEvent::Compressed) => {
                        bail!("an event that `log_bin_compress` has compressed")
                    }
                    None if event.header.flags().contains(EventFlags::LOG_EVENT_IGNORABLE_F) => {}
                    None => bail!("an event of the unknown type {}", event.header.event_type_raw()),
                }
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn add_rows(&mut self, rows: &RowsEventData, is_truncated: bool, watches: &[Watch<'_>]) -> Result<()> {
        let map = self.table_maps.get(&rows.table_id()).context("rows of an unknown table")?;
        let open = self.open.as_mut().context("rows outside a transaction")?;
        let committed_by = open.xid.is_none().then_some(&open.point);
        let rows = TableRows { rows, map, is_truncated };
        rows::read_effects(rows, watches, self.dialect.names_ignore_case, committed_by, &mut open.effects);
        // An XA transaction's rows are logged long before they are visible.
        if open.xid.is_none() && open.effects.count_keys() >= MAX_BATCH_KEYS {
            self.finished.merge(open.effects.take_chunk());
            self.chunked_transaction = Some(open.point.clone());
            open.is_chunked = true;
        }
        Ok(())
    }

    /// Corrects the effects on `resource` that no batch has returned, which were decoded before `change`.
    pub fn record_watch_change(&mut self, resource: &str, change: WatchChange) {
        let finished = self.has_batch().then_some(&mut self.finished);
        let open = self.open.as_mut().map(|open| &mut open.effects);
        for effects in self.prepared.values_mut().chain(open).chain(finished) {
            let effect = effects.get_or_insert(resource);
            match change {
                WatchChange::ServedColumns => {
                    effect.invalidated_keys.append(&mut effect.unserved_change_keys)
                }
                WatchChange::Table => effect.invalidate(InvalidationScope::Filter(
                    "a transaction that began before the table was watched",
                )),
            }
        }
    }

    /// Adds the `statement` of a query event to the open transaction, and commits that if the statement ends it.
    pub fn add_statement(&mut self, statement: Statement, watches: &[Watch<'_>]) {
        let Some(open) = &mut self.open else { return };
        match statement {
            _ if open.has_no_effect => {}
            Statement::Begin => open.has_begun = true,
            // Logged instead of an XID event. MariaDB then commits in one phase, after the transaction's group.
            Statement::Commit if self.dialect.product == Product::Mariadb => {
                open.has_begun = false;
                self.has_unordered_commit |= open.is_chunked || !open.effects.by_resource.is_empty();
                if open.is_chunked {
                    self.invalidate_filters(
                        watches,
                        "a large transaction whose chunks may have been applied before its commit",
                    );
                }
            }
            Statement::Commit => open.has_begun = false,
            Statement::Rollback { ends_transaction } => {
                open.has_begun &= !ends_transaction;
                for effect in open.effects.by_resource.values_mut() {
                    effect.discard_removals();
                }
            }
            Statement::XaStart(xid) => {
                open.has_begun = true;
                open.xid = Some(xid);
            }
            Statement::XaRollback(xid) => {
                self.prepared.remove(&xid);
            }
            // A commit in one phase.
            Statement::XaCommit(_) if open.xid.is_some() => open.has_begun = false,
            Statement::XaCommit(xid) => {
                match self.prepared.remove(&xid) {
                    Some(effects) => open.effects.merge(effects),
                    None => self.invalidate_filters(watches, "an XA transaction whose PREPARE was not seen"),
                }
                self.xa_commits.push(xid);
            }
            Statement::Harmless => {}
            Statement::Recreates(targets) => {
                for watch in
                    watches.iter().filter(|watch| targets.iter().any(|target| target.covers(watch.name)))
                {
                    open.effects.get_or_insert(watch.resource).is_recreated = true;
                }
            }
            Statement::Opaque => {
                self.programs = KnownPrograms::Outdated;
                self.invalidate_filters(watches, "a statement that is not recognised");
            }
            Statement::Write(write) => self.add_write(&write, watches),
            Statement::ChangesProgram => self.programs = KnownPrograms::Outdated,
            Statement::Alters { target, alteration } => self.add_alteration(&target, &alteration, watches),
            Statement::Changes { targets, renames, opens_transaction } => {
                open.has_begun |= opens_transaction;
                if renames {
                    self.programs = KnownPrograms::Outdated;
                }
                let is_affected = |watch: &&Watch<'_>| {
                    watch.iter_tables().any(|name| targets.iter().any(|target| target.covers(name)))
                };
                self.invalidate_filters(watches.iter().filter(is_affected), "a schema change");
            }
        }
        if self.open.as_ref().is_some_and(|open| !open.has_begun) {
            self.commit();
        }
    }

    /// Invalidates the filter of each watch that `write`, which is in statement format, can affect.
    fn add_write(&mut self, write: &Write, watches: &[Watch<'_>]) {
        let Some(open) = &self.open else { return };
        self.has_needed_programs |= !write.runs_no_programs;
        let reachable = match &self.programs {
            _ if write.runs_no_programs => None,
            KnownPrograms::After(valid_after, programs) if !valid_after.includes(&open.point) => {
                Some(programs.find_reachable(&write.words, |table| write.writes_to(table)))
            }
            _ => return self.invalidate_filters(watches, UNAVAILABLE_PROGRAMS_REASON),
        };
        let reaches = |table| {
            write.writes_to(table) || reachable.as_ref().is_some_and(|reachable| reachable.includes(table))
        };
        let reached: Vec<_> = watches.iter().filter(|watch| watch.iter_tables().any(reaches)).collect();
        self.invalidate_filters(reached, "a write in statement format that can reach the table");
    }

    fn add_alteration(&mut self, target: &Target, alteration: &Alteration, watches: &[Watch<'_>]) {
        let Some(open) = &mut self.open else { return };
        let table = target.table.as_deref().unwrap_or_default();
        let is_target =
            |name: &TableName| name.matches(&target.database, table, self.dialect.names_ignore_case);
        for watch in watches {
            for name in watch.iter_tables().filter(|name| target.covers(name)) {
                let effect = open.effects.get_or_insert(watch.resource);
                if is_target(name) {
                    effect.alteration = Some((name.clone(), alteration.clone()));
                    if alteration.deletes_rows {
                        effect.invalidate(InvalidationScope::Deletes);
                    } else if watch.table.is_some_and(WatchedTable::has_generated_columns) {
                        effect.invalidate(InvalidationScope::Cache);
                    }
                } else {
                    effect.invalidate(InvalidationScope::Filter("a schema change"));
                }
            }
        }
    }

    /// Begins the MySQL transaction of `event`, whose body is `gtid`.
    fn begin_at_gtid(&mut self, gtid: &GtidEvent, event: &Event, tracker: &MarkTracker) -> Result<()> {
        self.begin(self.cursor.get_transaction_point(gtid, event, tracker)?, TransactionStart::default())
    }

    fn begin(
        &mut self,
        point: Point,
        TransactionStart { has_begun, prepared_xid, has_no_effect }: TransactionStart,
    ) -> Result<()> {
        ensure!(self.open.is_none(), MISSING_COMMIT_MESSAGE);
        self.table_maps.clear();
        let effects = Effects::default();
        self.open = Some(OpenTransaction {
            point,
            effects,
            has_begun,
            xid: prepared_xid,
            has_no_effect,
            is_chunked: false,
        });
        Ok(())
    }

    /// Makes the open transaction invalidate the filter of each of `watches`.
    fn invalidate_filters<'a>(
        &mut self,
        watches: impl IntoIterator<Item = &'a Watch<'a>>,
        reason: &'static str,
    ) {
        if let Some(open) = &mut self.open {
            for watch in watches {
                open.effects.get_or_insert(watch.resource).invalidate(InvalidationScope::Filter(reason));
            }
        }
    }

    /// Handles an XA prepare event. Unless `one_phase`, defers the transaction's effects until its commit.
    fn prepare(&mut self, one_phase: bool) {
        if let Some(OpenTransaction { effects, xid: Some(xid), .. }) = &mut self.open
            && !one_phase
        {
            self.prepared.insert(xid.clone(), take(effects));
        }
        self.commit();
    }

    fn commit(&mut self) {
        if let Some(open) = self.open.take() {
            self.finished.merge(open.effects);
            self.cursor.commit(&open.point);
            self.finished_count += 1;
            self.ends_large_transaction = open.is_chunked;
        }
    }
}
