//! Visibility on a MySQL without GTIDs.
//!
//! 1. From before its transaction is logged until it is visible, a session is counted in
//!    `Ongoing_anonymous_transaction_count` or listed in `gtid_owned`. The step that would add a GTID to
//!    `gtid_executed` releases it.
//! 2. With `binlog_order_commits`, transactions become visible in binlog order.
//! 3. So while a transaction is invisible, its session is counted, and so are those of all later transactions.
//! 4. One commit logs at most two transactions. So if `SHOW BINLOG EVENTS` shows *n* later transactions, and the
//!    server's count is then at most *n*/2, rounded up, the transaction is visible.
//!
//! On an idle server the count is 0, and on a busy one later transactions soon outnumber it. A session that has
//! set `gtid_next`, as a replica's applier does, only raises the count, which delays the proof. The argument relies
//! on MySQL's own commit code, so it doesn't apply to Aurora.

use anyhow::Result;
use sqlx::{AssertSqlSafe, MySqlConnection, Row};

use crate::mysql::identifier::quote_text;
use crate::mysql::point::FilePosition;

/// A statement that writes to InnoDB and to a table without transactions is logged as two.
const MAX_TRANSACTIONS_PER_COMMIT: u64 = 2;
/// Enough for a hundred small transactions.
const EVENTS_PER_STEP: u64 = 500;

/// The state of the proof: a count of the transactions that were logged after the awaited commits.
#[derive(Default)]
pub(super) struct CommitCountProof {
    /// The number of transactions known to follow the awaited ones, up to `counted_to`.
    later_count: u64,
    counted_to: Option<FilePosition>,
}

impl CommitCountProof {
    /// Returns `end` if the commits up to it are proven visible. The binlog extends at least to `binlog_end`.
    pub async fn check(
        &mut self,
        sql: &mut MySqlConnection,
        end: &FilePosition,
        binlog_end: &FilePosition,
    ) -> Result<Option<FilePosition>> {
        if count_committing_sessions(sql).await? <= self.later_count.div_ceil(MAX_TRANSACTIONS_PER_COMMIT) {
            return Ok(Some(end.clone()));
        }
        let position = self.counted_to.get_or_insert_with(|| end.clone());
        if *position < *binlog_end {
            self.later_count += count_transactions(sql, position).await?;
        }
        // These may have begun after the server's count was read, so they can be compared only with the next one.
        Ok(None)
    }
}

/// Counts the sessions that may be committing. In a permissive `gtid_mode`, each is anonymous or owns a GTID.
async fn count_committing_sessions(sql: &mut MySqlConnection) -> Result<u64> {
    let query = sqlx::raw_sql(
        "SELECT CAST(VARIABLE_VALUE AS UNSIGNED), @@global.gtid_owned FROM performance_schema.global_status \
         WHERE VARIABLE_NAME = 'Ongoing_anonymous_transaction_count'",
    );
    let row = query.fetch_one(sql).await?;
    let gtid_owner_count = row.try_get::<&str, _>(1)?.matches('#').count() as u64;
    Ok(row.try_get::<u64, _>(0)? + gtid_owner_count)
}

/// Counts the transactions that begin in the next `EVENTS_PER_STEP` events, and advances `position` past them.
async fn count_transactions(sql: &mut MySqlConnection, position: &mut FilePosition) -> Result<u64> {
    let (file, offset) = (quote_text(&position.file), position.offset);
    let statement = format!("SHOW BINLOG EVENTS IN {file} FROM {offset} LIMIT {EVENTS_PER_STEP}");
    let mut count = 0;
    for event in sqlx::raw_sql(AssertSqlSafe(statement)).fetch_all(sql).await? {
        let (kind, start, end): (&str, u64, u64) =
            (event.try_get("Event_type")?, event.try_get("Pos")?, event.try_get("End_log_pos")?);
        if let "Rotate" | "Stop" = kind {
            *position = position.to_next_file_start();
        } else if end > start {
            // An end beyond 4 GiB has wrapped around, and going back to it would count events twice.
            position.offset = end;
            count += u64::from(kind == "Anonymous_Gtid" || kind.starts_with("Gtid"));
        }
    }
    Ok(count)
}
