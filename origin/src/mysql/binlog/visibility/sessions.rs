//! Proving on MariaDB that no session is still finishing a commit that was logged earlier.
//!
//! With `PROCESS`, each statement in the process list that may be committing must have finished. Without it,
//! nothing may be running except this account's binlog streams and the event scheduler.

use anyhow::Result;
use sqlx::{AssertSqlSafe, MySqlConnection};

use crate::mysql::errors::is_global_privilege_denied;

/// A session in one of these states is not between logging a commit and finishing it. Without the list, one
/// long SELECT would delay the proof until it ends.
const NON_COMMITTING_STATES: &str = "'Sending data', 'Sorting result', 'Creating sort index', \
    'Copying to tmp table', 'copy to tmp table', 'altering table', 'Updating', 'Writing to net', 'User sleep', \
    'User lock', 'Waiting for table metadata lock', 'Waiting for table level lock', \
    'Slave has read all relay log; waiting for more updates', 'Waiting for work from SQL thread'";

/// A connection id and a query id.
type StatementId = (u64, u64);

/// One wait for the statements that were running at its first check.
#[derive(Default)]
pub(super) struct RunningStatements {
    awaited: Option<Vec<StatementId>>,
    /// Whether the last check could not list other accounts' sessions.
    pub lacks_process_grant: bool,
}

impl RunningStatements {
    /// Whether every commit that was logged before the first call has finished.
    pub async fn have_finished(&mut self, sql: &mut MySqlConnection) -> Result<bool> {
        self.lacks_process_grant = !has_process_grant(sql).await?;
        if self.lacks_process_grant {
            return is_idle(sql).await;
        }
        // `CREATE TABLE … SELECT` commits without leaving its state.
        let may_commit = format!(
            "COMMAND NOT IN ('Sleep', 'Binlog Dump', 'Daemon', 'Slave_IO') \
             AND (COALESCE(STATE, '') NOT IN ({NON_COMMITTING_STATES}) OR INFO RLIKE '(?is)CREATE.+SELECT')"
        );
        let running = list_statements(sql, &may_commit).await?;
        let awaited = self.awaited.get_or_insert_with(|| running.clone());
        awaited.retain(|statement| running.contains(statement));
        Ok(awaited.is_empty())
    }
}

/// Tests the connection itself, since `SHOW GRANTS` also lists privileges that were granted after it opened.
pub async fn has_process_grant(sql: &mut MySqlConnection) -> Result<bool> {
    match sqlx::raw_sql("SHOW ENGINE INNODB MUTEX").execute(sql).await.map_err(anyhow::Error::from) {
        Ok(_) => Ok(true),
        Err(error) if is_global_privilege_denied(&error) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Whether nothing runs but this statement, the event scheduler, and binlog streams that the account can list.
/// `Slaves_connected` can't replace the list: it includes a replica that has registered and runs nothing.
pub async fn is_idle(sql: &mut MySqlConnection) -> Result<bool> {
    const IS_STREAM: &str = "COMMAND = 'Binlog Dump'";
    let streams_before = list_statements(sql, IS_STREAM).await?;
    let had_scheduler = is_scheduler_running(sql).await?;
    let query = sqlx::query_as("SHOW GLOBAL STATUS LIKE 'Threads_running'");
    let (_, running_count): (String, String) = query.fetch_one(&mut *sql).await?;
    let streams_after = list_statements(sql, IS_STREAM).await?;
    let stream_count = streams_after.iter().filter(|stream| streams_before.contains(stream)).count();
    let scheduler_count = usize::from(had_scheduler && is_scheduler_running(sql).await?);
    Ok(running_count.parse::<usize>()? <= 1 + stream_count + scheduler_count)
}

/// The scheduler's own thread commits nothing. Each event runs in another thread, which is counted apart.
async fn is_scheduler_running(sql: &mut MySqlConnection) -> Result<bool> {
    Ok(sqlx::query_scalar("SELECT @@event_scheduler = 'ON'").fetch_one(sql).await?)
}

async fn list_statements(sql: &mut MySqlConnection, condition: &str) -> Result<Vec<StatementId>> {
    let statement = format!(
        "SELECT CAST(ID AS UNSIGNED), CAST(QUERY_ID AS UNSIGNED) FROM information_schema.PROCESSLIST \
         WHERE ID <> CONNECTION_ID() AND {condition}"
    );
    Ok(sqlx::query_as(AssertSqlSafe(statement)).fetch_all(sql).await?)
}
