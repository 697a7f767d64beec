//! Whether the account may read every column of a table, since `information_schema` omits the others. Only a
//! statement that opens the table shows that, and it is the one step of reading a schema that a table lock blocks.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, Executor, SqlSafeStr};

use super::name::{LockedTable, TableName};
use crate::mysql::connection::Connection;
use crate::mysql::errors::{is_denied, is_timeout};

/// The replicator reads schemas between transactions, so every resource's read barrier waits this long too.
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);
/// For a table whose previous result can be used instead.
const SHORT_LOCK_TIMEOUT: Duration = Duration::from_millis(20);

/// The last result for each server run and table.
static RESULTS: LazyLock<Mutex<HashMap<(String, TableName), bool>>> = LazyLock::new(Mutex::default);

/// While the table is locked, this returns the previous result, or fails with [`LockedTable`] if there is none.
pub async fn can_read_every_column(connection: &mut Connection, name: &TableName) -> Result<bool> {
    let key = (connection.server.clone(), name.clone());
    let previous = RESULTS.lock().get(&key).copied();
    let timeout = if previous.is_some() { SHORT_LOCK_TIMEOUT } else { LOCK_TIMEOUT };
    let (table, milliseconds, seconds) = (name.to_quoted(), timeout.as_millis(), timeout.as_secs_f64());
    // `SELECT *` alone says nothing of invisible columns; `SHOW` needs a grant on the whole table.
    let statements = format!(
        "/*M! SET STATEMENT max_statement_time = {seconds} FOR */ SELECT /*+ MAX_EXECUTION_TIME({milliseconds}) */ * \
         FROM {table} LIMIT 0; SHOW CREATE TABLE {table}"
    );
    let outcome = connection.sql.execute(AssertSqlSafe(statements).into_sql_str()).await;
    let result = match outcome.map_err(anyhow::Error::from) {
        Ok(_) => true,
        Err(error) if is_denied(&error) => false,
        Err(error) if is_timeout(&error) => {
            return previous.ok_or_else(|| error.context(LockedTable(name.clone())));
        }
        Err(error) => return Err(error),
    };
    RESULTS.lock().insert(key, result);
    Ok(result)
}
