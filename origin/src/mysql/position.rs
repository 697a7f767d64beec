//! A server's identity and the extent of its binlog. Reading a position accesses no table.

use std::mem::discriminant;

use anyhow::{Context, Result, bail, ensure};
use nullgate_shared::journal::Id;
use sqlx::{AssertSqlSafe, Row};

use super::checks::only_writer::{self, READ_ONLY_MESSAGE};
use super::checks::requirements::{check_binlog_coverage, check_settings};
use super::checks::variables::Variables;
use super::connection::Connection;
use super::point::{FilePosition, Point};
use super::pool::Pool;
use super::primary::Primary;
use super::release::{IS_READ_ONLY, Product};
use crate::base::id;
use crate::model::checkpoint::Checkpoint;

/// A point in the history of one run of one server. Other modules only compare these.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BinlogPosition {
    pub(super) server: String,
    pub(super) point: Point,
    /// The end of the binlog, if the position was read from the server. Unlike a GTID set, it covers
    /// anonymous transactions, and commits that are visible but not yet in `gtid_executed`.
    pub(super) binlog_end: Option<FilePosition>,
}

impl BinlogPosition {
    pub(super) fn new(server: &str, point: Point) -> Self {
        Self { server: server.to_owned(), point, binlog_end: None }
    }

    /// `None` if `checkpoint` doesn't parse.
    pub fn import(checkpoint: &Checkpoint) -> Option<Self> {
        Some(Self::new(&checkpoint.server, checkpoint.point.parse().ok()?))
    }

    pub(super) fn export(&self, mark: Option<serde_json::Value>, programs: Option<Id>) -> Checkpoint {
        Checkpoint { server: self.server.clone(), point: self.point.to_string(), mark, programs }
    }

    /// Reads the primary's position. It includes every acknowledged commit, and possibly some that are not yet
    /// [visible](super::binlog::Visibility).
    pub(super) async fn read(pool: &Pool) -> Result<Self> {
        pool.run_on_any_server(async |connection| {
            if !pool.get_primary().was_checked_recently(&connection.server) {
                check_server(pool.get_primary(), connection).await?;
            }
            read_position(connection).await
        })
        .await
    }

    pub(super) fn is_same_server_run(&self, other: &Self) -> bool {
        self.server == other.server
    }

    /// Whether a reset of the binlog can lead to an equal position with other transactions.
    pub fn can_repeat_after_reset(&self) -> bool {
        matches!(self.point, Point::Gtids(_))
    }

    /// Whether both are of one run of one server, and `gtid_mode` didn't change between them.
    pub fn is_comparable_to(&self, other: &Self) -> bool {
        self.is_same_server_run(other) && discriminant(&self.point) == discriminant(&other.point)
    }

    /// Whether every transaction up to `other` also precedes this position.
    pub fn includes(&self, other: &Self) -> bool {
        self.is_same_server_run(other) && self.point.includes(&other.point)
    }

    /// The same point in the server run of `now`, if `now` includes it. Only
    /// [`check_history`](super::binlog::check_history) can prove that it covers the same transactions.
    pub(super) fn translate_to_run(&self, now: &Self) -> Option<Self> {
        let get_uuid = |position: &Self| position.server.split('@').next().map(str::to_owned);
        (get_uuid(self) == get_uuid(now) && now.point.includes(&self.point))
            .then(|| Self::new(&now.server, self.point.clone()))
    }

    /// Identifies the run of the server that this position belongs to.
    pub fn get_server_id(&self) -> Id {
        id::compute_fingerprint(&self.server)
    }

    /// A number that increases as the position advances.
    pub fn get_progress(&self) -> u64 {
        self.point.get_progress()
    }
}

async fn read_position(connection: &mut Connection) -> Result<BinlogPosition> {
    let gtids = match connection.release.product {
        Product::Mysql => "@@global.gtid_executed, @@global.gtid_mode = 'ON'",
        Product::Mariadb => "'', FALSE",
    };
    let statements =
        format!("SELECT {gtids}, {IS_READ_ONLY}; {}", connection.release.get_binlog_status_query());
    let rows = sqlx::raw_sql(AssertSqlSafe(statements)).fetch_all(&mut connection.sql).await?;
    let variables = rows.first().context("MySQL sent no variables")?;
    ensure!(!variables.try_get::<bool, _>(2)?, READ_ONLY_MESSAGE);
    let status = rows.get(1).context("the binlog is off")?;
    let binlog_end = FilePosition::new(status.try_get("File")?, status.try_get("Position")?)?;
    let point = if variables.try_get(1)? {
        Point::Gtids(variables.try_get::<&str, _>(0)?.parse()?)
    } else {
        Point::File(binlog_end.clone())
    };
    Ok(BinlogPosition { server: connection.server.clone(), point, binlog_end: Some(binlog_end) })
}

/// Checks the server and records the result in `primary`. Unless it is the only writer, no rows are read from it.
/// If only its binlog settings are wrong, rows are read but no position is.
async fn check_server(primary: &Primary, connection: &mut Connection) -> Result<()> {
    let variables = Variables::read(connection).await?;
    if let Some(violation) =
        only_writer::find_violation(connection, &variables, &primary.unrelated_sources).await?
    {
        primary.demote(&connection.server);
        bail!(violation);
    }
    let result = check_settings(&variables).and(check_binlog_coverage(connection).await);
    primary.set_current(&connection.server, result.is_ok());
    result
}
