//! The point that the assembled events have reached, by GTIDs or by file and offset.

use anyhow::{Result, ensure};
use mysql_common::binlog::events::GtidEvent;
use uuid::Uuid;

use super::event::Event;
use super::mark::MarkTracker;
use crate::mysql::gtid::GtidSet;
use crate::mysql::point::Point;

pub(super) struct Cursor {
    /// Right after the last whole transaction.
    pub committed: Point,
    /// `committed`, advanced past any later events outside transactions. Only a file position counts those.
    pub end: Point,
    /// Whether such an event has moved `end` since this was last cleared.
    pub has_moved: bool,
    was_within_transaction: bool,
}

impl Cursor {
    pub fn new(start: Point) -> Self {
        Self { committed: start.clone(), end: start, has_moved: false, was_within_transaction: false }
    }

    /// The point that includes the MySQL transaction that `event` begins. `gtid` is the event's body.
    pub fn get_transaction_point(
        &self,
        gtid: &GtidEvent,
        event: &Event,
        tracker: &MarkTracker,
    ) -> Result<Point> {
        if let Point::File(_) = self.end {
            let mut end = tracker.to_position()?;
            end.offset += gtid.tx_length().saturating_sub(event.header.event_size().into());
            return Ok(Point::File(end));
        }
        read_gtid(gtid)
    }

    pub fn commit(&mut self, transaction: &Point) {
        self.committed.extend(transaction);
        self.end.extend(transaction);
    }

    /// Advances past `event`. Call it for each event, after `tracker` has recorded it and the assembler has
    /// added it.
    pub fn advance_past(
        &mut self,
        event: &Event,
        tracker: &MarkTracker,
        is_within_transaction: bool,
    ) -> Result<()> {
        let was_within_transaction =
            std::mem::replace(&mut self.was_within_transaction, is_within_transaction);
        if self.end.as_file().is_none() || tracker.mark.is_none() {
            return Ok(());
        }
        if is_within_transaction {
            return tracker.check_no_wrap(event);
        }
        let event_end = Point::File(tracker.to_position()?);
        if was_within_transaction {
            // MariaDB doesn't say at a transaction's start where it ends.
            self.commit(&event_end);
        } else if !self.end.includes(&event_end) {
            self.end = event_end;
            self.has_moved = true;
        }
        Ok(())
    }
}

/// The GTID set that contains only the transaction that `event` begins.
pub(super) fn read_gtid(event: &GtidEvent) -> Result<Point> {
    ensure!(event.gno() > 0, "a transaction has no GTID");
    let (mut set, tag) = (GtidSet::default(), event.tag().map_or_default(|tag| tag.as_str().to_owned()));
    set.insert((Uuid::from_bytes(event.sid()), tag), event.gno()..event.gno() + 1);
    Ok(Point::Gtids(set))
}
