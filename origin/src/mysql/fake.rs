//! A [`Source`] in memory, for unit tests of the layers above. Its one table has an integer `id` and a `name`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use nullgate_shared::journal::{Change, Id};
use nullgate_shared::key::{Key, KeyRule};
use tokio::sync::watch;

use super::binlog::{BinlogError, BinlogMark, Watch, WatchChange};
use super::identity::Identity;
use super::point::{FilePosition, Point};
use super::position::BinlogPosition;
use super::schema::column::{Column, Kind};
use super::schema::table::{Table, Unservable};
use super::source::{ChangeStream, Effects, Resumption, RowHandler, Source, Workload};
use super::sql::projection::Projection;
use super::sql::scan::ScanCursor;
use super::sql::write::{Write, Written};
use super::sql::write_fault::WriteFault;
use crate::config::ResourceConfig;
use crate::model::cache::LookupKind;
use crate::model::checkpoint::Checkpoint;
use crate::model::claim::SourceIdentity;
use crate::model::table_stats::TableStats;

const SERVER_NAME: &str = "fake@0";
const BINLOG_FILE: &str = "binlog.000001";
/// The offset of a binlog's first event. Each transaction here takes one byte.
const FIRST_OFFSET: usize = 4;
const ROUND_TRIP: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct FakeServer {
    pub rows: BTreeMap<u64, String>,
    /// Each transaction's key, and its change to the set of keys.
    log: Vec<(Key, Option<Change>)>,
    /// A stream can't start before this index of the log.
    purged_count: usize,
    /// What `read_table_stats` returns for every table.
    pub stats: TableStats,
    pub is_down: bool,
    pub is_stream_paused: bool,
    /// A scan or a SELECT that is paused has already read its rows.
    pub is_scan_paused: bool,
    pub is_select_paused: bool,
    pub select_panics: bool,
    pub scan_count: usize,
    pub select_count: usize,
    pub barrier_count: usize,
}

impl FakeServer {
    /// Inserts or updates the row `id` through the binlog, or with no `name` deletes it.
    pub fn commit_row(&mut self, id: u64, name: Option<&str>) {
        let key = Key::integer(id);
        let change = match (self.rows.remove(&id), name) {
            (None, Some(_)) => Some(Change::Add(key.clone())),
            (Some(_), None) => Some(Change::Remove(key.clone())),
            _ => None,
        };
        self.rows.extend(name.map(|name| (id, name.to_owned())));
        self.log.push((key, change));
    }

    pub fn purge_binlog(&mut self) {
        self.purged_count = self.log.len();
    }
}

#[derive(Clone, Default)]
pub struct FakeSource(watch::Sender<FakeServer>);

impl FakeSource {
    pub fn modify(&self, change: impl FnOnce(&mut FakeServer)) {
        self.0.send_modify(change);
    }

    pub fn inspect<T>(&self, read: impl FnOnce(&FakeServer) -> T) -> T {
        read(&self.0.borrow())
    }

    pub async fn wait_until(&self, condition: impl FnMut(&FakeServer) -> bool) {
        self.0.subscribe().wait_for(condition).await.expect("the sender is alive");
    }

    async fn run_query<T>(&self, read: impl FnOnce(&FakeServer) -> T) -> Result<T> {
        tokio::time::sleep(ROUND_TRIP).await;
        ensure!(!self.inspect(|server| server.is_down), "MySQL is down");
        Ok(self.inspect(read))
    }
}

fn build_position(transaction_count: usize) -> BinlogPosition {
    let end =
        FilePosition::new(BINLOG_FILE, (FIRST_OFFSET + transaction_count) as u64).expect("a valid name");
    BinlogPosition { binlog_end: Some(end.clone()), ..BinlogPosition::new(SERVER_NAME, Point::File(end)) }
}

fn build_column(index: usize, name: &str, kind: Kind, data_type: &str) -> Column {
    Column {
        name: name.to_owned(),
        index,
        kind,
        data_type: data_type.to_owned(),
        declared_type: data_type.to_owned(),
        max_length: Some(100),
        encoding: None,
        nullable: false,
        has_default: false,
        auto_increment: false,
        generated: false,
        is_virtual: false,
    }
}

#[async_trait]
impl Source for FakeSource {
    fn get_database(&self) -> &str {
        "app"
    }

    fn set_row_connection_limit(&self, _: usize) {}

    async fn read_position(&self, workload: Workload) -> Result<BinlogPosition> {
        self.modify(|server| server.barrier_count += usize::from(workload == Workload::Barrier));
        self.run_query(|server| build_position(server.log.len())).await
    }

    async fn ping(&self, _: Workload) -> Result<()> {
        self.run_query(|_| ()).await
    }

    async fn read_identity(&self) -> Result<Identity> {
        let source = SourceIdentity { location: Id(1), server: Id(1), started_at: 0 };
        self.run_query(|_| Identity { source, ancestors: Vec::new() }).await
    }

    async fn open_stream(&self, stored: Option<&Checkpoint>) -> Result<Box<dyn ChangeStream>, BinlogError> {
        let (purged_count, end) = self.run_query(|server| (server.purged_count, server.log.len())).await?;
        let stored = stored.and_then(BinlogPosition::import);
        let stored =
            stored.and_then(|position| Some(position.point.as_file()?.offset as usize - FIRST_OFFSET));
        let (resumption, start) = match stored.filter(|index| *index >= purged_count) {
            Some(index) => (Resumption::SameRun, index),
            None => (Resumption::None, end),
        };
        let checkpoint = build_position(start);
        Ok(Box::new(FakeStream { source: self.clone(), resumption, received_count: start, checkpoint }))
    }

    async fn inspect_table(&self, _: Workload, config: &ResourceConfig) -> Result<Result<Table, Unservable>> {
        let id = build_column(0, "id", Kind::Integer { bits: 64, signed: false }, "bigint");
        let table = Table::from_columns(
            self.get_database(),
            config,
            vec![id, build_column(1, "name", Kind::Text, "varchar")],
        )?;
        self.run_query(|_| Ok(table)).await
    }

    async fn read_table_stats(
        &self,
        _: Workload,
        tables: &[&String],
    ) -> Result<BTreeMap<String, TableStats>> {
        self.run_query(|server| tables.iter().map(|table| ((*table).clone(), server.stats)).collect()).await
    }

    /// The whole table is one page.
    async fn scan_keys(&self, workload: Workload, _: &Table, cursor: &mut ScanCursor) -> Result<Vec<Key>> {
        let keys = self.run_query(|server| server.rows.keys().map(|id| Key::integer(*id)).collect()).await?;
        if workload == Workload::Build {
            self.modify(|server| server.scan_count += 1);
            self.wait_until(|server| !server.is_scan_paused).await;
        }
        cursor.is_finished = true;
        Ok(keys)
    }

    async fn read_latest_keys(&self, _: &Table, row_count: usize) -> Result<Vec<Key>> {
        self.run_query(|server| {
            server.rows.keys().rev().take(row_count).map(|id| Key::integer(*id)).collect()
        })
        .await
    }

    /// A row's JSON is `{"name":…}`.
    async fn select_rows(
        &self,
        workload: Workload,
        _: &Projection,
        kind: LookupKind,
        keys: &[Key],
        on_row: RowHandler<'_>,
    ) -> Result<Id> {
        let rows = self.run_query(|server| server.rows.clone()).await?;
        if workload == Workload::Rows {
            self.modify(|server| server.select_count += 1);
            self.wait_until(|server| !server.is_select_paused).await;
            assert!(!self.inspect(|server| server.select_panics), "`select_panics` is set");
        }
        for (id, name) in rows.into_iter().filter(|(id, _)| keys.contains(&Key::integer(*id))) {
            let json = if kind == LookupKind::Row {
                serde_json::json!({"name": name}).to_string()
            } else {
                String::new()
            };
            on_row(Key::integer(id), Ok(json.into()));
        }
        Ok(build_position(0).get_server_id())
    }

    async fn has_any_row(&self, _: &Projection, key: &Key) -> Result<bool> {
        self.run_query(|server| server.rows.keys().any(|id| Key::integer(*id) == *key)).await
    }

    async fn write_row(&self, _: &Projection, _: &KeyRule, _: Write) -> Result<Result<Written, WriteFault>> {
        bail!("the fake source runs no SQL; use `FakeServer::commit_row`")
    }
}

struct FakeStream {
    source: FakeSource,
    resumption: Resumption,
    received_count: usize,
    checkpoint: BinlogPosition,
}

impl FakeStream {
    fn build_mark(&self) -> BinlogMark {
        BinlogMark {
            file: BINLOG_FILE.to_owned(),
            created_at: 0,
            offset: (FIRST_OFFSET + self.received_count) as u32,
        }
    }
}

#[async_trait]
impl ChangeStream for FakeStream {
    fn get_resumption(&self) -> Resumption {
        self.resumption
    }

    /// One transaction at a time.
    async fn receive_effects(&mut self, watches: &[Watch<'_>]) -> Result<Option<Effects>, BinlogError> {
        let index = self.received_count;
        self.source.wait_until(|server| !server.is_stream_paused && index < server.log.len()).await;
        if self.source.inspect(|server| index < server.purged_count) {
            return Err(BinlogError::Lost("the binlog was purged".to_owned()));
        }
        let (key, change) = self.source.inspect(|server| server.log[index].clone());
        self.received_count += 1;
        let mut effects = Effects::new();
        for watch in watches {
            let effect = effects.entry(watch.resource.to_owned()).or_default();
            effect.has_rows = true;
            if !watch.schema_read_at.is_some_and(|read_at| read_at.includes(&build_position(index + 1))) {
                effect.invalidated_keys.push(key.clone());
                effect.changes.extend(change.clone());
            }
        }
        Ok(Some(effects))
    }

    /// No transaction is ever partly read.
    fn record_watch_change(&mut self, _: &str, _: WatchChange) {}

    async fn wait_until_visible(&mut self) -> Result<(), BinlogError> {
        Ok(self.source.run_query(|_| ()).await?)
    }

    fn is_ahead_of_checkpoint(&self) -> bool {
        self.checkpoint != build_position(self.received_count)
    }

    fn advance_checkpoint(&mut self) {
        self.checkpoint = build_position(self.received_count);
    }

    fn get_checkpoint_position(&self) -> &BinlogPosition {
        &self.checkpoint
    }

    fn export_checkpoint(&self) -> Checkpoint {
        self.checkpoint.export(Some(self.build_mark().export()), None)
    }

    fn get_drained_mark(&self) -> Option<BinlogMark> {
        Some(self.build_mark())
    }

    fn is_within_large_transaction(&self) -> bool {
        false
    }

    async fn poll_server(&mut self) -> Result<BinlogPosition, BinlogError> {
        self.advance_checkpoint();
        Ok(self.source.read_position(Workload::Replication).await?)
    }

    async fn start_proof_of_earlier_commits(&mut self) -> Result<(), BinlogError> {
        Ok(())
    }

    fn describe_unfinished_proof(&self) -> Option<&'static str> {
        None
    }
}
