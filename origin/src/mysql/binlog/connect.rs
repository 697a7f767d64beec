//! Opening the binlog stream with the settings of the MySQL URL.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use mysql_common::packets::binlog_request::BinlogRequest;
use mysql_common::packets::{BinlogDumpFlags, ComRegisterSlave, GnoInterval, Sid, Tag};
use tokio::time::timeout;

use super::reader::{EventStream, read_events};
use crate::mysql::grants;
use crate::mysql::gtid::GtidSet;
use crate::mysql::point::{FilePosition, Point};
use crate::mysql::release::{Product, Release};
use crate::mysql::wire::{self, WireError};
use crate::mysql::{BinlogPosition, Endpoint, Pool};

const TIMEOUT: Duration = Duration::from_secs(5);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

/// The server properties that determine how a stream is decoded.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub product: Product,
    pub names_ignore_case: bool,
}

/// Opens a stream of the events after `checkpoint`.
pub(super) async fn open(endpoint: &Endpoint, checkpoint: &BinlogPosition) -> Result<(EventStream, Dialect)> {
    let request = match &checkpoint.point {
        Point::Gtids(gtids) => build_request().with_use_gtid(true).with_sids(to_sids(gtids)?),
        Point::File(start) => build_file_request(start)?,
    };
    open_with_request(endpoint, checkpoint, request).await
}

/// Opens a stream from `start` to the current end of the binlog, on the server of `position`.
pub(super) async fn open_to_end(
    endpoint: &Endpoint,
    position: &BinlogPosition,
    start: &FilePosition,
) -> Result<EventStream> {
    let request = build_file_request(start)?.with_flags(BinlogDumpFlags::BINLOG_DUMP_NON_BLOCK);
    Ok(open_with_request(endpoint, position, request).await?.0)
}

fn build_file_request(start: &FilePosition) -> Result<BinlogRequest<'_>> {
    ensure!(start.offset <= u32::MAX.into(), "{} can't be followed beyond 4 GiB", start.file);
    Ok(build_request().with_filename(start.file.as_bytes()).with_pos(start.offset))
}

fn build_request<'a>() -> BinlogRequest<'a> {
    // MySQL disconnects the older of two followers with the same server id. Real servers use low ids.
    BinlogRequest::new(fastrand::u32(1 << 31..))
}

/// Sends `request` on a new connection. Fails unless that reaches the server of `position`.
async fn open_with_request(
    endpoint: &Endpoint,
    position: &BinlogPosition,
    request: BinlogRequest<'_>,
) -> Result<(EventStream, Dialect)> {
    let opening = async {
        let mut connection = wire::connect(endpoint).await?;
        let server = connection.query_row("SELECT @@version, @@lower_case_table_names").await?;
        let [version, lower_case_table_names] = &server[..] else { bail!("MySQL sent no version") };
        let release: Release = version.parse()?;
        let server_name = connection.query_row(&release.build_identity_query()).await?;
        ensure!(server_name == [position.server.as_str()], "the binlog connection reached another server");
        let nanos = HEARTBEAT_INTERVAL.as_nanos();
        // Without `mariadb_slave_capability`, MariaDB rewrites its GTID events and omits their XA fields.
        let settings = format!(
            "SET @source_heartbeat_period = {nanos}, @master_heartbeat_period = {nanos}, \
             @mariadb_slave_capability = 4, @master_binlog_checksum = 'ALL'"
        );
        connection.query_row(&settings).await?;
        connection.send_command(&ComRegisterSlave::new(request.server_id())).await?;
        connection.read_message().await?;
        connection.send_command(&request.as_cmd()).await?;
        let dialect = Dialect { product: release.product, names_ignore_case: lower_case_table_names != "0" };
        Ok((read_events(connection), dialect))
    };
    timeout(TIMEOUT, opening)
        .await
        .with_context(|| format!("opening the binlog timed out after {TIMEOUT:?}"))?
}

/// Checks that the account can follow the binlog, by reading one event. The error names a missing grant.
pub async fn check_access(endpoint: &Endpoint, pool: &Pool) -> Result<()> {
    let position = BinlogPosition::read(pool).await?;
    let attempt = async {
        let (mut stream, _) = open(endpoint, &position).await?;
        timeout(TIMEOUT, stream.next()).await?.transpose()?;
        anyhow::Ok(())
    };
    match attempt.await {
        Err(error) if matches!(error.downcast_ref(), Some(WireError::Server { .. })) => {
            let product = pool.read_product().await?;
            bail!(
                "can't follow the binlog: {error}. {}",
                pool.format_grant_advice(grants::get_replication_privileges(product)).await?
            )
        }
        other => other.context("can't follow the binlog"),
    }
}

/// Converts `set` to the protocol's representation.
fn to_sids(set: &GtidSet) -> Result<Vec<Sid<'static>>> {
    set.iter()
        .map(|((server, tag), numbers)| {
            let intervals = numbers.iter().map(|range| GnoInterval::new(range.start, range.end)).collect();
            let sid = Sid::new(server.into_bytes()).with_intervals(intervals);
            Ok(if tag.is_empty() { sid } else { sid.with_tag(Tag::new(tag.clone())?) })
        })
        .collect()
}
