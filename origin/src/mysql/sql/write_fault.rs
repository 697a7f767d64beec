//! Why MySQL rejected a write. Its own message quotes values and SQL, so only a column's name is extracted
//! from it.

use std::borrow::Borrow;
use std::fmt::Display;

use crate::mysql::errors::{as_server_error, is_denied};
use crate::mysql::identifier::quote;
use crate::mysql::schema::column::Column;
use crate::mysql::schema::table::Table;

pub(super) const TYPE_MISMATCH_MESSAGE: &str = "the value does not fit the column's type";

/// The write is at fault, not the server, and nothing was committed.
#[derive(Debug, thiserror::Error)]
pub enum WriteFault {
    #[error("no row has this key")]
    NoRow,
    #[error("Nullgate's MySQL account may not make this write")]
    Denied,
    #[error("another row already has this key or unique value")]
    Duplicate,
    #[error("rows of another table refer to this row")]
    Referenced,
    #[error("{0}")]
    BadValue(String),
}

impl WriteFault {
    /// A [`Self::BadValue`] that attributes `error_message` to one of `columns`.
    pub(super) fn from_columns(columns: &[impl Borrow<str>], error_message: impl Display) -> Self {
        Self::BadValue(match columns {
            [] => error_message.to_string(),
            _ => format!("column `{}`: {error_message}", columns.join("` or `")),
        })
    }
}

/// Converts `error` to a fault, or returns `None` if the write didn't cause it. The request set `request_columns`.
pub(super) fn from_error(
    table: &Table,
    request_columns: &[String],
    error: &anyhow::Error,
) -> Option<WriteFault> {
    let cause = as_server_error(error)?;
    // These classes of SQLSTATE are about data and about constraints.
    let is_about_data = cause.code().is_some_and(|state| state.starts_with("22") || state.starts_with("23"));
    match cause.number() {
        _ if is_denied(error) => Some(WriteFault::Denied),
        1062 => Some(WriteFault::Duplicate),
        1451 | 1217 => Some(WriteFault::Referenced),
        number => {
            let error_message = describe_error_number(number)
                .or(is_about_data.then_some("the table does not take the value"))?;
            Some(attribute_to_column(table, request_columns, error_message, cause.message()))
        }
    }
}

/// Converts the warning with `number` and `message` to a fault, or returns `None` if it is not about a value.
pub(super) fn from_warning(
    table: &Table,
    request_columns: &[String],
    number: u16,
    message: &str,
) -> Option<WriteFault> {
    describe_error_number(number)
        .map(|error_message| attribute_to_column(table, request_columns, error_message, message))
}

/// The client-facing message for MySQL's error `number`, if that is about a value.
fn describe_error_number(number: u16) -> Option<&'static str> {
    Some(match number {
        1644 => "a trigger refused the row",
        1048 | 1364 => "a value is required",
        1452 | 1216 => "the value refers to no row",
        1118 | 1406 => "the value is too long",
        1264 | 1690 => "the value is out of range",
        1526 => "no partition takes the value",
        3819 | 4025 => "the value fails a CHECK constraint",
        3157 => "the JSON is nested too deeply",
        1265 | 1292 | 1366 | 1367 | 1525 | 3140 | 3643 | 3751 => TYPE_MISMATCH_MESSAGE,
        _ => return None,
    })
}

/// Attributes `error_message` to the column that MySQL's `message` names, or else to `request_columns`.
fn attribute_to_column(
    table: &Table,
    request_columns: &[String],
    error_message: &str,
    message: &str,
) -> WriteFault {
    // The value comes before the column in these messages, and could imitate one.
    let find_mention = |column: &Column| {
        let patterns = [
            format!("'{}'", column.name),
            format!(".{}'", column.name),
            format!("KEY ({})", quote(&column.name)),
        ];
        patterns.iter().filter_map(|pattern| message.rfind(pattern)).max()
    };
    let mentions = table.columns.iter().filter_map(|column| Some((find_mention(column)?, &column.name)));
    let columns = mentions.max().map_or(request_columns, |(_, name)| std::slice::from_ref(name));
    WriteFault::from_columns(columns, error_message)
}
