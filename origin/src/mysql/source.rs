//! What the other layers can do with one MySQL server.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use nullgate_shared::journal::Id;
use nullgate_shared::key::{Key, KeyRule};

use super::binlog::{BinlogError, BinlogMark, Effect, Watch, WatchChange};
use super::identity::Identity;
use super::position::BinlogPosition;
use super::schema::table::{Table, Unservable};
use super::sql::projection::Projection;
use super::sql::scan::ScanCursor;
use super::sql::write::{Write, Written};
use super::sql::write_fault::WriteFault;
use crate::config::ResourceConfig;
use crate::model::cache::LookupKind;
use crate::model::checkpoint::Checkpoint;
use crate::model::table_stats::TableStats;

/// Selects the connections that an operation uses. Each workload has its own, so that none starves another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    /// Read barriers.
    Barrier,
    /// The replicator's reads of positions and schemas.
    Replication,
    /// The scans of builds.
    Build,
    /// The audit's table reads, which a lock can block.
    Audit,
    /// The audit's reads of table stats.
    Monitoring,
    /// Lookups that miss the cache.
    Rows,
    /// An origin's or a command's reads of schemas and positions.
    Admin,
}

/// Receives a key that found a row, and the row's JSON or why it can't be encoded.
pub type RowHandler<'a> = &'a mut (dyn FnMut(Key, Result<Bytes>) + Send);

/// What some transactions did to each resource, by the resource's name.
pub type Effects = HashMap<String, Effect>;

/// One database on one server. Every operation has a timeout, and fails unless the server is the only writer.
#[async_trait]
pub trait Source: Send + Sync {
    fn get_database(&self) -> &str;

    /// Replaces the connections of [`Workload::Rows`] with a pool of at most `connection_count`.
    fn set_row_connection_limit(&self, connection_count: usize);

    /// A position that includes every commit that was acknowledged before this call.
    async fn read_position(&self, workload: Workload) -> Result<BinlogPosition>;

    /// Checks that the server answers on a connection of `workload`.
    async fn ping(&self, workload: Workload) -> Result<()>;

    async fn read_identity(&self) -> Result<Identity>;

    /// Follows the binlog from `stored` if the server provably has the same history, and otherwise from now.
    async fn open_stream(&self, stored: Option<&Checkpoint>) -> Result<Box<dyn ChangeStream>, BinlogError>;

    /// The current schema of the table of `config`. The outer error is a failure to read it.
    async fn inspect_table(
        &self,
        workload: Workload,
        config: &ResourceConfig,
    ) -> Result<Result<Table, Unservable>>;

    /// The stats of each of `tables`, in one statement that reads none of them.
    async fn read_table_stats(
        &self,
        workload: Workload,
        tables: &[&String],
    ) -> Result<BTreeMap<String, TableStats>>;

    /// The canonical keys of the page at `cursor`, which it advances only on success.
    async fn scan_keys(&self, workload: Workload, table: &Table, cursor: &mut ScanCursor)
    -> Result<Vec<Key>>;

    /// The canonical keys of the `row_count` rows that were most likely inserted last, newest first.
    async fn read_latest_keys(&self, table: &Table, row_count: usize) -> Result<Vec<Key>>;

    /// Selects up to [`MAX_KEYS`](super::sql::select::MAX_KEYS) keys, and passes each row to `on_row` as it
    /// arrives. Returns the [id](BinlogPosition::get_server_id) of the server that answered.
    async fn select_rows(
        &self,
        workload: Workload,
        projection: &Projection,
        kind: LookupKind,
        keys: &[Key],
        on_row: RowHandler<'_>,
    ) -> Result<Id>;

    /// Whether `key` has a row, even one that `soft_delete` or `where` hides.
    async fn has_any_row(&self, projection: &Projection, key: &Key) -> Result<bool>;

    /// After an outer error, `write` may or may not be committed. After an inner one, it is not.
    async fn write_row(
        &self,
        projection: &Projection,
        rule: &KeyRule,
        write: Write,
    ) -> Result<Result<Written, WriteFault>>;
}

/// Where a stream starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resumption {
    /// At the server's current position, so earlier changes are unknown.
    None,
    /// At the stored checkpoint.
    SameRun,
    /// At the stored checkpoint, from which the server has since restarted cleanly.
    AfterRestart,
}

/// The transactions of one run of a server, and the checkpoint up to which its consumer has applied them.
#[async_trait]
pub trait ChangeStream: Send {
    fn get_resumption(&self) -> Resumption;

    /// Waits for transactions, or for a chunk of a large one. Returns `None` if they need no processing before
    /// the checkpoint next advances. It is cancel-safe.
    async fn receive_effects(&mut self, watches: &[Watch<'_>]) -> Result<Option<Effects>, BinlogError>;

    /// Must be called when the watch of `resource` changes for any reason but an effect, right after
    /// [`Self::poll_server`]. Transactions that were partly read, or only prepared, then stay correct for it.
    fn record_watch_change(&mut self, resource: &str, change: WatchChange);

    /// Waits until readers see every received transaction. An event arrives before its commit finishes, so an
    /// earlier invalidation could be followed by a read of the old row.
    async fn wait_until_visible(&mut self) -> Result<(), BinlogError>;

    /// Whether whole transactions were received after the checkpoint.
    fn is_ahead_of_checkpoint(&self) -> bool;

    /// Advances the checkpoint past every whole transaction that was received. They must be visible.
    fn advance_checkpoint(&mut self);

    fn get_checkpoint_position(&self) -> &BinlogPosition;

    /// The checkpoint in the form that [`Source::open_stream`] resumes from.
    fn export_checkpoint(&self) -> Checkpoint;

    /// A mark before which every transaction has been received.
    fn get_drained_mark(&self) -> Option<BinlogMark>;

    fn is_within_large_transaction(&self) -> bool;

    /// To be called a few times a second. It advances the checkpoint like the two methods above, and returns the
    /// server's position. It fails if the binlog lacks transactions, or the server's programs changed unlogged.
    async fn poll_server(&mut self) -> Result<BinlogPosition, BinlogError>;

    /// Starts the proof that the commits before the checkpoint are visible, for a table that no stream has
    /// watched. MariaDB can finish such a commit after later ones. [`Self::poll_server`] continues the proof.
    async fn start_proof_of_earlier_commits(&mut self) -> Result<(), BinlogError>;

    /// Why that proof is unfinished, or `None` if it isn't.
    fn describe_unfinished_proof(&self) -> Option<&'static str>;
}
