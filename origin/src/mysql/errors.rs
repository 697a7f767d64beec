//! Classification of MySQL errors.

use sqlx::mysql::MySqlDatabaseError;

/// The error that the server sent, or `None` for a client or network error.
pub fn as_server_error(error: &anyhow::Error) -> Option<&MySqlDatabaseError> {
    error.downcast_ref::<sqlx::Error>()?.as_database_error()?.try_downcast_ref()
}

/// Whether the account lacks a privilege on a table or a column.
pub fn is_denied(error: &anyhow::Error) -> bool {
    as_server_error(error).is_some_and(|error| matches!(error.number(), 1142 | 1143))
}

/// Whether the account lacks a global privilege, such as `PROCESS`.
pub fn is_global_privilege_denied(error: &anyhow::Error) -> bool {
    as_server_error(error).is_some_and(|error| error.number() == 1227)
}

pub fn is_missing_table(error: &anyhow::Error) -> bool {
    as_server_error(error).is_some_and(|error| error.number() == 1146)
}

/// Whether a statement exceeded its lock wait timeout.
pub fn is_lock_timeout(error: &anyhow::Error) -> bool {
    as_server_error(error).is_some_and(|error| error.number() == 1205)
}

/// Whether a statement exceeded its lock wait timeout or its execution timeout.
pub fn is_timeout(error: &anyhow::Error) -> bool {
    as_server_error(error).is_some_and(|error| matches!(error.number(), 1205 | 1969 | 3024))
}

/// Whether MySQL refused or closed the connection, or rejected the statement. A client-side timeout is neither.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    error.is::<sqlx::Error>()
}
