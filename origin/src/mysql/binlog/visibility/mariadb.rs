//! Visibility on MariaDB.
//!
//! MariaDB commits in groups. A group takes the binlog lock, a second lock and the commit lock in turn, each
//! before it releases the previous one. `SHOW MASTER STATUS` takes the first, and `SHOW STATUS` the third. After
//! both, only the last group before that position can still be invisible. Any one of these proves it visible:
//!
//! - `Binlog_snapshot_position` is at the end of a transaction, where only its group's commit can have set it.
//!   A rotation or a checkpoint event sets it too, and may overtake a group.
//! - `Binlog_group_commits` has increased since.
//! - Each statement that may be committing has [finished](super::sessions).
//! - A checkpoint event names a later file than the group's.
//!
//! This needs `binlog_optimize_thread_scheduling`, under which each group commits as a unit. Without `PROCESS`,
//! one case stays unproven until the next commit or idle moment: the binlog ends with a checkpoint event right
//! after an unproven commit, while another session is always running.
//!
//! Two kinds of commit are logged in a group but executed after it:
//!
//! - An `XA COMMIT` has finished only once `XA RECOVER` no longer lists the transaction. A new stream with no
//!   checkpoint can't know which were logged, so it waits for every prepared transaction.
//! - For a transaction that also uses an Aria table, only the process list is a proof. A table that no stream has
//!   watched needs that proof before its first scan, since such a transaction may just have been logged.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use sqlx::{MySqlConnection, Row};
use tokio::time::timeout;

use super::sessions::RunningStatements;
use crate::mysql::binlog::connect;
use crate::mysql::binlog::mariadb::MariadbEvent;
use crate::mysql::binlog::mark::MarkTracker;
use crate::mysql::binlog::reader::EventStream;
use crate::mysql::point::FilePosition;
use crate::mysql::xid::Xid;
use crate::mysql::{BinlogPosition, Endpoint};

/// Reading the binlog needs a new connection, so it is done only once in this many checks.
const CHECKS_PER_BINLOG_READ: u32 = 8;
/// About 2 s, for a read from the start of a file, which can cover a gigabyte.
const CHECKS_PER_FULL_FILE_READ: u32 = 128;
const EVENT_TIMEOUT: Duration = Duration::from_secs(5);

/// The state of the proof that the last commit group before a position is visible.
#[derive(Default)]
pub(super) struct GroupCommitProof {
    /// The binlog's position at the first check, and the number of groups that had finished right after.
    first_check: Option<(FilePosition, u64)>,
    snapshot: Option<FilePosition>,
    check_count: u32,
    /// The snapshot and binlog positions at the last binlog read. Another read is useless until one has changed.
    read_at: Option<(FilePosition, FilePosition)>,
}

impl GroupCommitProof {
    /// Returns a position at or after `end` whose commits are visible, if the status proves one. `ends_transaction`
    /// is whether a transaction ends exactly at `end`, and `binlog_end` must just have been read.
    pub async fn check(
        &mut self,
        sql: &mut MySqlConnection,
        end: &FilePosition,
        ends_transaction: bool,
        binlog_end: &FilePosition,
        statements: &mut RunningStatements,
    ) -> Result<Option<FilePosition>> {
        let Status { snapshot, group_commit_count } = Status::read(sql).await?;
        let (first_binlog_end, first_group_count) =
            self.first_check.get_or_insert_with(|| (binlog_end.clone(), group_commit_count));
        let visible = if group_commit_count > *first_group_count {
            Some(first_binlog_end.clone())
        } else if ends_transaction && snapshot == *end {
            Some(end.clone())
        } else if self.check_count > 0 {
            // On a busy server the next group finishes first, which is cheaper to detect.
            statements.have_finished(sql).await?.then(|| first_binlog_end.clone())
        } else {
            None
        };
        self.snapshot = Some(snapshot);
        self.check_count += 1;
        Ok(visible)
    }

    /// Like [`Self::check`], for a server that is busy but commits nothing. Reads the binlog from `proven`, or else
    /// from the start of the file of `end`, to find which event the snapshot position follows.
    pub async fn check_in_binlog(
        &mut self,
        endpoint: &Endpoint,
        now: &BinlogPosition,
        proven: Option<&FilePosition>,
        end: &FilePosition,
    ) -> Result<Option<FilePosition>> {
        let (Some(snapshot), Some(binlog_end)) = (self.snapshot.take(), now.point.as_file()) else {
            return Ok(None);
        };
        let state = Some((snapshot.clone(), binlog_end.clone()));
        let period = if proven.is_some() { CHECKS_PER_BINLOG_READ } else { CHECKS_PER_FULL_FILE_READ };
        if !self.check_count.is_multiple_of(period) || self.read_at == state {
            return Ok(None);
        }
        self.read_at = state;
        let start = proven.cloned().unwrap_or_else(|| end.to_file_start());
        let stream = connect::open_to_end(endpoint, now, &start).await?;
        let visible = find_last_visible(stream, &start, proven.is_some(), &snapshot, binlog_end).await?;
        Ok(visible.filter(|visible| visible >= end))
    }
}

/// The last position up to `binlog_end` before which all commits are visible. `is_start_visible` is whether
/// those before `start` are.
async fn find_last_visible(
    mut stream: EventStream,
    start: &FilePosition,
    is_start_visible: bool,
    snapshot: &FilePosition,
    binlog_end: &FilePosition,
) -> Result<Option<FilePosition>> {
    let (mut tracker, mut visible) = (MarkTracker::new(Some(start)), None);
    let (mut is_visible, mut last_file_written_to) = (is_start_visible, None);
    while let Some(event) = timeout(EVENT_TIMEOUT, stream.next()).await?.transpose()? {
        tracker.record_event(&event);
        let Ok(position) = tracker.to_position() else { continue };
        match MariadbEvent::read(&event)? {
            Some(MariadbEvent::TransactionStart(_)) => {
                is_visible = false;
                last_file_written_to = Some(position.file.clone());
            }
            Some(MariadbEvent::Checkpoint { oldest_needed }) => {
                // All commits of the files before the one that it names have finished.
                is_visible |= oldest_needed == position.file && last_file_written_to != Some(oldest_needed);
            }
            Some(MariadbEvent::Metadata) => {}
            Some(MariadbEvent::Compressed) | None => {
                is_visible |= position == *snapshot && event.header.log_pos() == position.offset as u32
            }
        }
        if position > *binlog_end {
            break;
        }
        if is_visible {
            visible = Some(position);
        }
    }
    Ok(visible)
}

struct Status {
    snapshot: FilePosition,
    group_commit_count: u64,
}

impl Status {
    async fn read(sql: &mut MySqlConnection) -> Result<Self> {
        let query = sqlx::query_as(
            "SHOW GLOBAL STATUS WHERE Variable_name IN ('Binlog_snapshot_file', 'Binlog_snapshot_position', \
             'Binlog_group_commits')",
        );
        let status: HashMap<String, String> = query.fetch_all(sql).await?.into_iter().collect();
        let text = |name: &str| status.get(name).with_context(|| format!("MariaDB has no status {name}"));
        let number = |name| anyhow::Ok(text(name)?.parse::<u64>()?);
        Ok(Self {
            snapshot: FilePosition::new(text("Binlog_snapshot_file")?, number("Binlog_snapshot_position")?)?,
            group_commit_count: number("Binlog_group_commits")?,
        })
    }
}

/// A wait for XA transactions. An `XA COMMIT` is logged before it executes, and is listed as prepared until then.
pub(super) struct XaWait {
    /// `None` means all that are prepared at the first check.
    pub awaited: Option<Vec<Xid>>,
    /// Whether any of `awaited` was still prepared at the last check.
    pub is_awaiting: bool,
}

impl XaWait {
    /// Whether `XA RECOVER` lists none of the awaited transactions.
    pub async fn have_ended(&mut self, sql: &mut MySqlConnection) -> Result<bool> {
        if self.awaited.as_ref().is_some_and(Vec::is_empty) {
            return Ok(true);
        }
        let mut prepared = Vec::new();
        for row in sqlx::raw_sql("XA RECOVER").fetch_all(sql).await? {
            let global_length = row.try_get::<i64, _>("gtrid_length")? as usize;
            prepared.extend(Xid::new(
                row.try_get("formatID")?,
                global_length,
                row.try_get_unchecked("data")?,
            ));
        }
        let awaited = self.awaited.get_or_insert_with(|| prepared.clone());
        awaited.retain(|xid| prepared.contains(xid));
        self.is_awaiting = !awaited.is_empty();
        Ok(!self.is_awaiting)
    }
}
