//! The binlog stream, read as whole transactions.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::{FutureExt, StreamExt};
use mysql_common::binlog::consts::{EventFlags, EventType};
use nullgate_shared::journal::Id;
use tokio::time::{Instant, timeout_at};

use super::assembler::{Assembler, Batch, KnownPrograms};
use super::connect;
use super::effect::Effect;
use super::error::BinlogError;
use super::event::Event;
use super::mark::{BinlogMark, MarkTracker};
use super::query::QueryReader;
use super::reader::EventStream;
use super::statement::Statement;
use super::visibility::Commits;
use super::watch::{Watch, WatchChange};
use crate::mysql::point::FilePosition;
use crate::mysql::schema::programs::Programs;
use crate::mysql::wire::WireError;
use crate::mysql::{BinlogPosition, Endpoint, Pool};
use crate::telemetry::logging::warn_throttled;

/// Spans many heartbeats, so only a dead connection exceeds it.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
/// Within a transaction, one event can be a gigabyte long.
const TRANSACTION_EVENT_TIMEOUT: Duration = Duration::from_secs(30);
/// While writes need the server's programs, they are read again this often. The account may have been granted
/// access, or a dump may have been loaded with the binlog off.
const PROGRAMS_REFRESH_INTERVAL: Duration = Duration::from_secs(5);

/// Whole transactions, possibly followed by a chunk of a large one.
pub struct Transactions {
    /// The position after the last whole transaction.
    pub end: BinlogPosition,
    /// Commits of all returned transactions, including the partial one.
    pub commits: Commits,
    /// Effects by resource name.
    pub effects: HashMap<String, Effect>,
}

pub struct Follower {
    stream: EventStream,
    pool: Pool,
    queries: QueryReader,
    assembler: Assembler,
    server: String,
    /// An event that was received but not yet assembled. It survives cancellation while MySQL decodes its text.
    pending_event: Option<Event>,
    last_event_at: Instant,
    /// The offset in the last event, if that was a heartbeat.
    heartbeat_offset: Option<u32>,
    is_idle: bool,
    tracker: MarkTracker,
    /// How far an earlier follower has read. A stream by GTIDs starts at the beginning of a file.
    resumed_mark: Option<BinlogMark>,
    /// The end of the last event that was read outside a transaction.
    last_boundary: Option<BinlogMark>,
    /// The latest boundary before which [`Self::receive_transactions`] has returned every transaction.
    drained_mark: Option<BinlogMark>,
    programs_read_at: Instant,
}

impl Follower {
    /// Follows the checkpoint's server from the first transaction that `checkpoint` lacks. `verified` is the
    /// server's position before the history up to it was checked. `resumed_mark` and `programs` are what an
    /// earlier follower stored with the checkpoint.
    pub async fn start(
        endpoint: &Endpoint,
        pool: Pool,
        checkpoint: &BinlogPosition,
        verified: &BinlogPosition,
        resumed_mark: Option<BinlogMark>,
        programs: Option<Id>,
    ) -> Result<Self, BinlogError> {
        let (stream, dialect) = connect::open(endpoint, checkpoint).await?;
        let mut follower = Self {
            stream,
            queries: QueryReader::new(pool.clone(), dialect.product).await?,
            pool,
            assembler: Assembler::new(checkpoint.point.clone(), dialect),
            server: checkpoint.server.clone(),
            pending_event: None,
            last_event_at: Instant::now(),
            heartbeat_offset: None,
            is_idle: false,
            tracker: MarkTracker::new(checkpoint.point.as_file()),
            resumed_mark,
            last_boundary: None,
            drained_mark: None,
            programs_read_at: Instant::now(),
        };
        follower.read_first_mark(verified).await?;
        follower.assembler.programs = follower.list_programs().await;
        if let KnownPrograms::After(valid_after, current) = &mut follower.assembler.programs
            && Some(current.id) == programs
        {
            valid_after.clone_from(&checkpoint.point);
        }
        Ok(follower)
    }

    /// A stream by GTIDs skips files that hold only anonymous transactions, so it must not start in a file
    /// that was created after `verified`.
    async fn read_first_mark(&mut self, verified: &BinlogPosition) -> Result<(), BinlogError> {
        while self.tracker.mark.is_none() {
            let received = self.wait_for_event().await?;
            self.accept_event(received)?;
            self.process_pending_event(&[]).await?;
        }
        let next_file = verified.binlog_end.as_ref().map(FilePosition::to_next_file_start);
        if self.tracker.mark.as_ref().is_some_and(|mark| mark.is_at_or_after(next_file.as_ref())) {
            return Err(anyhow!("the binlog rotated while the stream was being opened").into());
        }
        Ok(())
    }

    /// The fingerprint of the server's triggers, views and routines at `checkpoint`, if they are known.
    pub fn get_programs_id_at(&self, checkpoint: &BinlogPosition) -> Option<Id> {
        match &self.assembler.programs {
            KnownPrograms::After(valid_after, programs) if checkpoint.point.includes(valid_after) => {
                Some(programs.id)
            }
            _ => None,
        }
    }

    /// Whether [`Self::refresh_programs`] must be called once the returned transactions are visible.
    pub fn needs_program_refresh(&self) -> bool {
        matches!(self.assembler.programs, KnownPrograms::Outdated)
            || (self.assembler.has_needed_programs
                && self.programs_read_at.elapsed() > PROGRAMS_REFRESH_INTERVAL)
    }

    /// Reads the programs again if needed. Fails if they changed with no logged statement, since writes may have
    /// run the new ones.
    pub async fn refresh_programs(&mut self) -> Result<(), BinlogError> {
        if !self.needs_program_refresh() {
            return Ok(());
        }
        let programs = self.list_programs().await;
        self.programs_read_at = Instant::now();
        self.assembler.has_needed_programs = false;
        match (&self.assembler.programs, &programs) {
            (KnownPrograms::After(_, stored), KnownPrograms::After(_, current))
                if stored.id != current.id =>
            {
                return Err(BinlogError::Lost(
                    "a trigger, view or routine changed without a binlog event".into(),
                ));
            }
            (KnownPrograms::After(..), KnownPrograms::After(..)) => {}
            _ => self.assembler.programs = programs,
        }
        Ok(())
    }

    /// Reads the programs. On failure they are unavailable, so each write in statement format affects every table.
    async fn list_programs(&mut self) -> KnownPrograms {
        let pool = &self.pool;
        let query = async {
            let Some(programs) = Programs::read(pool).await? else { return Ok(KnownPrograms::Unavailable) };
            anyhow::Ok(KnownPrograms::After(BinlogPosition::read(pool).await?.point, programs))
        };
        query
            .await
            .inspect_err(|error| warn_throttled!("can't list the triggers: {error:#}"))
            .unwrap_or_default()
    }

    /// A position in the binlog that is no earlier than any returned transaction.
    pub fn get_mark(&self) -> Option<&BinlogMark> {
        [&self.resumed_mark, &self.tracker.mark]
            .into_iter()
            .flatten()
            .max_by_key(|mark| mark.to_position().ok())
    }

    /// A position in the binlog before which every transaction has been returned.
    pub fn get_drained_mark(&self) -> Option<&BinlogMark> {
        self.drained_mark.as_ref()
    }

    /// Corrects the effects on `resource` that are assembled and not yet returned for a `change` of its watch.
    pub fn record_watch_change(&mut self, resource: &str, change: WatchChange) {
        self.assembler.record_watch_change(resource, change);
    }

    pub fn is_within_large_transaction(&self) -> bool {
        self.assembler.is_within_large_transaction()
    }

    /// Whether the last events were heartbeats at one offset, so that the server has nothing to send.
    pub fn is_idle(&self) -> bool {
        self.is_idle
    }

    /// Waits for a transaction or a chunk of one, and returns it with any others that have already arrived.
    /// It is cancel-safe.
    pub async fn receive_transactions(&mut self, watches: &[Watch<'_>]) -> Result<Transactions, BinlogError> {
        loop {
            self.process_pending_event(watches).await?;
            let received = if !self.assembler.has_batch() {
                self.wait_for_event().await?
            } else if self.assembler.has_capacity()
                && let Some(received) = self.stream.next().now_or_never()
            {
                received
            } else {
                return Ok(self.take_batch());
            };
            self.accept_event(received)?;
        }
    }

    async fn wait_for_event(&mut self) -> Result<Option<Result<Event, WireError>>, BinlogError> {
        if self.assembler.is_within_transaction() {
            let received =
                timeout_at(self.last_event_at + TRANSACTION_EVENT_TIMEOUT, self.stream.next()).await;
            // A retry would time out on the same event.
            received.map_err(|_| {
                BinlogError::Lost(format!("receiving an event timed out after {TRANSACTION_EVENT_TIMEOUT:?}"))
            })
        } else {
            let received = timeout_at(self.last_event_at + HEARTBEAT_TIMEOUT, self.stream.next()).await;
            received.map_err(|_| {
                BinlogError::Interrupted(anyhow!("no binlog event or heartbeat for {HEARTBEAT_TIMEOUT:?}"))
            })
        }
    }

    /// Stores `received` as the pending event, and updates the mark and the heartbeat state.
    fn accept_event(&mut self, received: Option<Result<Event, WireError>>) -> Result<(), BinlogError> {
        let event = received.ok_or_else(|| anyhow!("MySQL closed the binlog stream"))??;
        self.last_event_at = Instant::now();
        self.tracker.record_event(&event);
        // Heartbeats also arrive while the server skips through a file to the checkpoint.
        let heartbeat_offset =
            (event.get_type() == Some(EventType::HEARTBEAT_EVENT)).then(|| event.header.log_pos());
        self.is_idle = heartbeat_offset.is_some() && heartbeat_offset == self.heartbeat_offset;
        self.heartbeat_offset = heartbeat_offset;
        self.pending_event = Some(event);
        Ok(())
    }

    /// Assembles the pending event, if any, and updates `last_boundary` and `drained_mark`.
    async fn process_pending_event(&mut self, watches: &[Watch<'_>]) -> Result<(), BinlogError> {
        self.assemble_event(watches).await.map_err(|error| BinlogError::Lost(format!("{error:#}")))?;
        if !self.assembler.is_within_transaction() {
            self.last_boundary.clone_from(&self.tracker.mark);
            if !self.assembler.has_batch() {
                self.drained_mark.clone_from(&self.last_boundary);
            }
        }
        Ok(())
    }

    async fn assemble_event(&mut self, watches: &[Watch<'_>]) -> anyhow::Result<()> {
        let Some(event) = &self.pending_event else { return Ok(()) };
        if event.get_type() == Some(EventType::QUERY_EVENT) {
            let is_about_temporary_table =
                event.header.flags().contains(EventFlags::LOG_EVENT_THREAD_SPECIFIC_F);
            let statement = match self.queries.read(event).await? {
                // A temporary table can have the name of a served one, whose columns are then unchanged.
                Statement::Alters { target, .. } if is_about_temporary_table => {
                    Statement::from_targets(vec![target], false)
                }
                other => other,
            };
            self.assembler.add_statement(statement, watches);
        } else {
            self.assembler.add_event(event, &self.tracker, watches)?;
        }
        self.assembler.advance_past(event, &self.tracker)?;
        self.pending_event = None;
        Ok(())
    }

    /// Drains the assembler, and advances `drained_mark` to the last transaction boundary.
    fn take_batch(&mut self) -> Transactions {
        let Batch { effects, end, extent, has_chunk, xa_commits, has_unordered_commit } =
            self.assembler.take_batch();
        self.drained_mark.clone_from(&self.last_boundary);
        let position = |point| BinlogPosition::new(&self.server, point);
        let commits = Commits {
            position: position(extent),
            ends_transaction: !has_chunk,
            xa: Some(xa_commits),
            has_unordered_commit,
        };
        Transactions { end: position(end), commits, effects: effects.by_resource }
    }
}
