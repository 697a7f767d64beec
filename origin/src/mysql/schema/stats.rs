//! When a table last changed, according to `information_schema`. That includes changes that the binlog lacks,
//! and needs no table read and no further grant.

use std::collections::BTreeMap;

use anyhow::Result;
use sqlx::AssertSqlSafe;

use super::name::is_same_ignoring_case;
use crate::model::table_stats::{TableStats, TableVersion};
use crate::mysql::Pool;

/// A table's name, creation and update times, row estimate, next auto-increment value, whether it is
/// partitioned, and the earliest recent time.
type StatsRow = (String, Option<i64>, Option<i64>, Option<u64>, Option<u64>, Option<bool>, i64);

/// A recent time can be this far after the earliest one, since the statement takes time too.
const RECENT_SECONDS: i64 = 3;

/// The stats of each of `tables`, in one statement.
pub async fn read_table_stats(
    pool: &Pool,
    database: &str,
    tables: &[&String],
) -> Result<BTreeMap<String, TableStats>> {
    // MariaDB records when a transaction began, so one that is still open can repeat the last second.
    let statement = format!(
        "SELECT CAST(TABLE_NAME AS CHAR), CAST(UNIX_TIMESTAMP(CREATE_TIME) AS SIGNED), \
             CAST(UNIX_TIMESTAMP(UPDATE_TIME) AS SIGNED), CAST(TABLE_ROWS AS UNSIGNED), \
             CAST(AUTO_INCREMENT AS UNSIGNED), CREATE_OPTIONS LIKE '%partitioned%', \
             CAST(UNIX_TIMESTAMP() /*M! - 1 */ AS SIGNED) \
             FROM information_schema.TABLES WHERE TABLE_SCHEMA = ? AND TABLE_NAME IN ({})",
        vec!["?"; tables.len()].join(", ")
    );
    let query = sqlx::query_as(AssertSqlSafe(statement)).bind(database);
    let query = tables.iter().fold(query, |query, table| query.bind(*table));
    let rows: Vec<StatsRow> =
        pool.run(async |connection| Ok(query.fetch_all(&mut connection.sql).await?)).await?;
    let find_stats = |table: &String| {
        let exact = rows.iter().find(|(name, ..)| name == table);
        // A server that ignores case may spell the name in another way.
        let row = exact.or_else(|| rows.iter().find(|(name, ..)| is_same_ignoring_case(name, table)));
        row.map_or_default(parse_stats)
    };
    Ok(tables.iter().map(|table| ((*table).clone(), find_stats(table))).collect())
}

fn parse_stats(
    &(_, created_at, updated_at, row_estimate, next_id, is_partitioned, recent_from): &StatsRow,
) -> TableStats {
    let recent = recent_from..=recent_from + RECENT_SECONDS;
    let version = TableVersion {
        created_at,
        updated_at,
        // The estimate of a table that was just filled can still be 0. `TRUNCATE` also resets the counter.
        is_empty: row_estimate == Some(0) && next_id.is_none_or(|id| id <= 1),
        partitioned_row_estimate: row_estimate.filter(|_| is_partitioned == Some(true)),
    };
    TableStats {
        version,
        is_recent: [created_at, updated_at].iter().flatten().any(|time| recent.contains(time)),
        row_estimate: row_estimate.unwrap_or_default(),
    }
}
