//! MariaDB's `PROCESS` grant, which the proof that a commit is visible needs on a server that is never idle.

use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use crate::mysql::binlog::{has_process_grant, is_idle};
use crate::mysql::connection::Connection;
use crate::mysql::grants::format_grant_advice;
use crate::mysql::release::Product;

const IDLE_PROBE_COUNT: u32 = 10;
const IDLE_PROBE_INTERVAL: Duration = Duration::from_millis(20);

pub struct MissingProcessGrant {
    pub advice: String,
    /// Whether the server was seen idle, so that the proof succeeds without the grant.
    pub was_idle: bool,
}

/// Returns `None` unless the server is MariaDB and the account lacks `PROCESS`.
/// In that case it polls for an idle server, up to `IDLE_PROBE_COUNT` times with a sleep after each attempt.
pub async fn find_missing_process_grant(connection: &mut Connection) -> Result<Option<MissingProcessGrant>> {
    let sql = &mut connection.sql;
    if connection.release.product != Product::Mariadb || has_process_grant(sql).await? {
        return Ok(None);
    }
    let mut was_idle = false;
    for _ in 0..IDLE_PROBE_COUNT {
        was_idle = is_idle(sql).await?;
        if was_idle {
            break;
        }
        sleep(IDLE_PROBE_INTERVAL).await;
    }
    let advice = format!(
        "this account can't list other sessions, so a first filter is built only at a moment when MariaDB runs no \
         statement or replica. Until then nothing is cached or audited, and every read reaches the table.\n\
         The grant also shows other sessions' statements. {}",
        format_grant_advice(sql, "PROCESS ON *.*").await?
    );
    Ok(Some(MissingProcessGrant { advice, was_idle }))
}
