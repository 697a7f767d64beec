//! A real MySQL or MariaDB server as a [`Source`], with a pool for each workload.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arc_swap::ArcSwap;
use async_trait::async_trait;
use nullgate_shared::journal::Id;
use nullgate_shared::key::{Key, KeyRule};
use secrecy::SecretString;
use sqlx::Connection as _;
use url::Url;

use super::binlog::BinlogError;
use super::checks::preflight::Preflight;
use super::endpoint::Endpoint;
use super::identity::{Identity, IdentityReader};
use super::origin_lock::OriginLock;
use super::pool::Pool;
use super::position::BinlogPosition;
use super::schema::explorer::SchemaExplorer;
use super::schema::stats::read_table_stats;
use super::schema::table::{Table, Unservable};
use super::source::{ChangeStream, RowHandler, Source, Workload};
use super::sql::projection::Projection;
use super::sql::scan::{ScanCursor, read_latest_keys};
use super::sql::write::{Write, Written};
use super::sql::write_fault::WriteFault;
use super::stream::{BinlogChangeStream, ServerProbe};
use crate::config::ResourceConfig;
use crate::model::cache::LookupKind;
use crate::model::checkpoint::Checkpoint;
use crate::model::table_stats::TableStats;
use crate::telemetry::metrics::PositionReads;

/// Only a new connection detects that the URL now resolves to another server.
const BARRIER_CONNECTION_LIFETIME: Duration = Duration::from_secs(5);
/// A global privilege takes effect only on connections that open after it is granted.
const REPLICATION_CONNECTION_LIFETIME: Duration = Duration::from_secs(15);
const SELECT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct MysqlServer {
    endpoint: Endpoint,
    barrier: Pool,
    replication: Pool,
    builds: Pool,
    audit: Pool,
    monitoring: Pool,
    rows: ArcSwap<Pool>,
    writes: Pool,
    admin: Pool,
    identities: IdentityReader,
    position_reads: PositionReads,
}

impl MysqlServer {
    /// Opens no connection. `unrelated_sources` is the setting `mysql_unrelated_sources`.
    pub fn new(
        url: &SecretString,
        unrelated_sources: Vec<String>,
        position_reads: PositionReads,
    ) -> Result<Self> {
        let endpoint = Endpoint::new(url, unrelated_sources)?;
        let create_pool =
            |size, timeout_seconds| endpoint.create_pool(size, Duration::from_secs(timeout_seconds));
        Ok(Self {
            barrier: create_pool(1, 1).with_connection_lifetime(BARRIER_CONNECTION_LIFETIME),
            replication: endpoint
                .create_admin_pool()
                .with_connection_lifetime(REPLICATION_CONNECTION_LIFETIME),
            builds: create_pool(2, 20),
            audit: create_pool(4, 4),
            monitoring: endpoint.create_admin_pool(),
            rows: ArcSwap::from_pointee(endpoint.create_pool(1, SELECT_TIMEOUT)),
            writes: create_pool(8, 10),
            admin: endpoint.create_admin_pool(),
            identities: IdentityReader::new(endpoint.create_admin_pool()),
            position_reads,
            endpoint,
        })
    }

    /// It contains the password.
    pub fn get_url(&self) -> &Url {
        &self.endpoint.url
    }

    /// On new connections, which have the account's current privileges.
    pub fn start_preflight(&self) -> Preflight<'_> {
        Preflight::new(&self.endpoint)
    }

    pub fn explore_schema(&self) -> SchemaExplorer<'_> {
        SchemaExplorer::new(&self.admin, &self.endpoint.database)
    }

    pub fn create_origin_lock(&self) -> OriginLock {
        OriginLock::new(&self.endpoint)
    }

    fn get_pool(&self, workload: Workload) -> Pool {
        match workload {
            Workload::Barrier => self.barrier.clone(),
            Workload::Replication => self.replication.clone(),
            Workload::Build => self.builds.clone(),
            Workload::Audit => self.audit.clone(),
            Workload::Monitoring => self.monitoring.clone(),
            Workload::Rows => Pool::clone(&self.rows.load()),
            Workload::Admin => self.admin.clone(),
        }
    }
}

#[async_trait]
impl Source for MysqlServer {
    fn get_database(&self) -> &str {
        &self.endpoint.database
    }

    fn set_row_connection_limit(&self, connection_count: usize) {
        self.rows.store(Arc::new(self.endpoint.create_pool(connection_count, SELECT_TIMEOUT)));
    }

    async fn read_position(&self, workload: Workload) -> Result<BinlogPosition> {
        let PositionReads { barrier, replicator } = &self.position_reads;
        let counter = if workload == Workload::Barrier { barrier } else { replicator };
        counter.inc();
        BinlogPosition::read(&self.get_pool(workload)).await
    }

    async fn ping(&self, workload: Workload) -> Result<()> {
        self.get_pool(workload).run(async |connection| Ok(connection.sql.ping().await?)).await
    }

    async fn read_identity(&self) -> Result<Identity> {
        self.identities.read().await
    }

    async fn open_stream(&self, stored: Option<&Checkpoint>) -> Result<Box<dyn ChangeStream>, BinlogError> {
        let probe = ServerProbe {
            endpoint: self.endpoint.clone(),
            pool: self.replication.clone(),
            position_reads: self.position_reads.replicator.clone(),
        };
        Ok(Box::new(BinlogChangeStream::open(probe, stored).await?))
    }

    async fn inspect_table(
        &self,
        workload: Workload,
        config: &ResourceConfig,
    ) -> Result<Result<Table, Unservable>> {
        Table::inspect(&self.get_pool(workload), self.get_database(), config).await
    }

    async fn read_table_stats(
        &self,
        workload: Workload,
        tables: &[&String],
    ) -> Result<BTreeMap<String, TableStats>> {
        read_table_stats(&self.get_pool(workload), self.get_database(), tables).await
    }

    async fn scan_keys(
        &self,
        workload: Workload,
        table: &Table,
        cursor: &mut ScanCursor,
    ) -> Result<Vec<Key>> {
        cursor.read_page(&self.get_pool(workload), table).await
    }

    async fn read_latest_keys(&self, table: &Table, row_count: usize) -> Result<Vec<Key>> {
        read_latest_keys(&self.audit, table, row_count).await
    }

    async fn select_rows(
        &self,
        workload: Workload,
        projection: &Projection,
        kind: LookupKind,
        keys: &[Key],
        on_row: RowHandler<'_>,
    ) -> Result<Id> {
        let pool = self.get_pool(workload);
        let select = pool.run(async |connection| {
            projection.select_each(&mut connection.sql, kind, keys, on_row).await?;
            Ok(connection.get_server_id())
        });
        select.await
    }

    async fn has_any_row(&self, projection: &Projection, key: &Key) -> Result<bool> {
        let pool = self.get_pool(Workload::Rows);
        pool.run(async |connection| projection.has_any_row(&mut connection.sql, key).await).await
    }

    async fn write_row(
        &self,
        projection: &Projection,
        rule: &KeyRule,
        write: Write,
    ) -> Result<Result<Written, WriteFault>> {
        write.commit(&self.writes, projection, rule).await
    }
}
