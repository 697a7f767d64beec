//! The events that only MariaDB writes, which `mysql_common` doesn't parse.

use anyhow::{Context, Result};
use bytes::Buf;

use super::event::Event;
use crate::mysql::xid::Xid;

const ANNOTATE_ROWS: u8 = 160;
const BINLOG_CHECKPOINT: u8 = 161;
const GTID: u8 = 162;
const GTID_LIST: u8 = 163;
const START_ENCRYPTION: u8 = 164;
const COMPRESSED: std::ops::RangeInclusive<u8> = 165..=171;

const STANDALONE: u8 = 1;
const HAS_COMMIT_ID: u8 = 2;
const PREPARES_XA: u8 = 64;
const COMPLETES_XA: u8 = 128;
/// Among the extra flags.
const STARTS_ALTER: u8 = 2;
const ROLLS_BACK_ALTER: u8 = 8;

/// The flags of a transaction's GTID event, which on MariaDB also replaces `BEGIN` and `XA START`.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct TransactionStart {
    /// Whether the event implies `BEGIN`.
    pub has_begun: bool,
    /// The XA transaction that this one prepares.
    pub prepared_xid: Option<Xid>,
    /// Under `binlog_alter_two_phase`, an `ALTER` is also logged as it starts, and if it fails.
    pub has_no_effect: bool,
}

pub(super) enum MariadbEvent {
    TransactionStart(TransactionStart),
    /// Names the oldest file that crash recovery would need.
    Checkpoint {
        oldest_needed: String,
    },
    /// Rows or a statement, under `log_bin_compress`.
    Compressed,
    /// An event that changes no data.
    Metadata,
}

impl MariadbEvent {
    /// `None` for an event of another type.
    pub fn read(event: &Event) -> Result<Option<Self>> {
        Ok(match event.header.event_type_raw() {
            GTID => {
                Some(Self::TransactionStart(parse_gtid_event(&event.body).context("truncated GTID event")?))
            }
            BINLOG_CHECKPOINT => {
                // After the name's length.
                let name = event.body.get(4..).unwrap_or_default();
                Some(Self::Checkpoint { oldest_needed: String::from_utf8_lossy(name).into_owned() })
            }
            ANNOTATE_ROWS | GTID_LIST | START_ENCRYPTION => Some(Self::Metadata),
            other if COMPRESSED.contains(&other) => Some(Self::Compressed),
            _ => None,
        })
    }
}

fn parse_gtid_event(body: &[u8]) -> Option<TransactionStart> {
    // After the sequence number and the domain.
    let mut body = body.get(12..)?;
    let flags = body.try_get_u8().ok()?;
    if flags & HAS_COMMIT_ID != 0 {
        body.try_get_u64().ok()?;
    }
    let mut xid = None;
    if flags & (PREPARES_XA | COMPLETES_XA) != 0 {
        let format = body.try_get_i32_le().ok()?;
        let [global, branch] = body.try_get_u16().ok()?.to_be_bytes().map(usize::from);
        xid = Xid::new(format.into(), global, body.split_off(..global + branch)?);
    }
    let extra_flags = body.first().copied().unwrap_or_default();
    Some(TransactionStart {
        has_begun: flags & (STANDALONE | COMPLETES_XA) == 0,
        prepared_xid: xid.filter(|_| flags & PREPARES_XA != 0),
        has_no_effect: extra_flags & (STARTS_ALTER | ROLLS_BACK_ALTER) != 0,
    })
}
