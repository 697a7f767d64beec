//! Writing a `TIMESTAMP` to MariaDB, which accepts no UTC offset, in a session that uses the server's time zone.

use anyhow::Result;
use sqlx::MySqlConnection;

use super::write_fault::{TYPE_MISMATCH_MESSAGE, WriteFault};
use crate::mysql::schema::column::{Column, Kind};
use crate::mysql::schema::value::Param;

/// The length of `+01:00`.
const OFFSET_LENGTH: usize = 6;

/// Converts each `TIMESTAMP` in `values` to the server's local time. The inner error is an invalid or
/// ambiguous one.
pub(super) async fn convert_timestamps(
    sql: &mut MySqlConnection,
    values: &mut [(Column, Param)],
) -> Result<Result<(), WriteFault>> {
    for (column, value) in values {
        let (Kind::Timestamp, Param::Text(text)) = (column.kind, value) else { continue };
        let (time, offset) = text.split_at(text.len().saturating_sub(OFFSET_LENGTH));
        // The zero date has no offset.
        if !offset.starts_with(['+', '-']) {
            continue;
        }
        let query = sqlx::query_as(
            "SELECT CAST(converted AS CHAR), CONVERT_TZ(converted, @@global.time_zone, zone) = given \
             FROM (SELECT given, zone, CONVERT_TZ(given, zone, @@global.time_zone) AS converted \
             FROM (SELECT CAST(? AS DATETIME(6)) AS given, ? AS zone) AS asked) AS result",
        );
        let error_message = match query.bind(time).bind(offset).fetch_one(&mut *sql).await? {
            (Some(local), Some(true)) => {
                *text = local;
                continue;
            }
            (Some(_), _) => {
                "in the server's time zone that time occurs twice, and MariaDB would store the other instant"
            }
            (None, _) => TYPE_MISMATCH_MESSAGE,
        };
        return Ok(Err(WriteFault::from_columns(&[column.name.as_str()], error_message)));
    }
    Ok(Ok(()))
}
