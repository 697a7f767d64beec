//! Proving that MySQL has the history that it had when a checkpoint was stored.
//!
//! A position can't prove that: a reset or restored server reaches it again, and a crash can drop commits from
//! only the tables or only the binlog. But each binlog file is written by one run of the server, which ends it
//! with a rotate event, or with a stop event on a clean shutdown. So the history is the same if the file that
//! was last read still exists with the same creation time, and it and each later file end in that way.
//!
//! The file is checked even if MySQL hasn't restarted: a reset binlog reuses its file names, and GTIDs may have
//! been off meanwhile. For the same reason, an origin that has just started or lost its connection to MySQL
//! trusts a GTID checkpoint only once it has seen a replicator write one.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use mysql_common::binlog::consts::{EventFlags, EventType};
use tokio::time::timeout;
use tracing::info;

use super::connect;
use super::cursor::read_gtid;
use super::mark::BinlogMark;
use super::reader::EventStream;
use crate::mysql::point::Point;
use crate::mysql::wire::WireError;
use crate::mysql::{BinlogPosition, Endpoint};

/// If reading the binlog takes longer, a rebuild is faster.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Returns `checkpoint` as a position in the server run of `now`, or `None` unless it is proven to be in the
/// history of `now`. `mark` was stored with `checkpoint`. Fails if MySQL is unreachable.
pub async fn check_history(
    endpoint: &Endpoint,
    checkpoint: &BinlogPosition,
    mark: &BinlogMark,
    now: &BinlogPosition,
) -> Result<Option<BinlogPosition>> {
    let Some(translated) = checkpoint.translate_to_run(now) else { return Ok(None) };
    let has_restarted = !now.is_same_server_run(checkpoint);
    let stream = connect::open_to_end(endpoint, now, &mark.to_position()?).await?;
    let result = timeout(TIMEOUT, check_files(stream, mark, &checkpoint.point, has_restarted)).await;
    match result.map_err(anyhow::Error::from).flatten() {
        Ok(()) => {
            if has_restarted {
                info!("MySQL restarted with the same history");
            }
            Ok(Some(translated))
        }
        Err(error) if error.downcast_ref().is_some_and(|error: &WireError| !error.is_permanent()) => {
            Err(error)
        }
        Err(reason) => {
            info!("MySQL's history may differ from the one that was followed: {reason:#}");
            Ok(None)
        }
    }
}

/// Fails unless `stream`, which starts at `mark`, proves that the history up to `checkpoint` is unchanged.
async fn check_files(
    mut stream: EventStream,
    mark: &BinlogMark,
    checkpoint: &Point,
    has_restarted: bool,
) -> Result<()> {
    let uses_gtids = matches!(checkpoint, Point::Gtids(_));
    let (mut is_first_file, mut file_has_ended, mut has_stopped) = (true, false, false);
    while let Some(event) = stream.next().await.transpose()? {
        let header = event.header;
        match event.get_type() {
            // The server generates an artificial one to name each file that it sends.
            Some(EventType::ROTATE_EVENT) if header.flags().contains(EventFlags::LOG_EVENT_ARTIFICIAL_F) => {}
            Some(EventType::ROTATE_EVENT) => file_has_ended = true,
            Some(EventType::STOP_EVENT) => {
                file_has_ended = true;
                has_stopped = true;
            }
            Some(EventType::FORMAT_DESCRIPTION_EVENT) if is_first_file => {
                ensure!(header.timestamp() == mark.created_at, "{} is another file than it was", mark.file);
                if !has_restarted && !uses_gtids {
                    return Ok(());
                }
                is_first_file = false;
            }
            Some(EventType::FORMAT_DESCRIPTION_EVENT) => {
                ensure!(file_has_ended, "it did not shut down cleanly");
                file_has_ended = false;
            }
            // A stream by GTIDs starts in the file of the next GTID, and would skip anonymous transactions.
            Some(EventType::ANONYMOUS_GTID_EVENT) => ensure!(!uses_gtids, "GTIDs were off for a while"),
            Some(EventType::GTID_EVENT)
                if !has_restarted && !checkpoint.includes(&read_gtid(&event.parse()?)?) =>
            {
                return Ok(());
            }
            _ => {}
        }
    }
    ensure!(has_stopped || !has_restarted, "its binlog shows no shutdown");
    Ok(())
}
