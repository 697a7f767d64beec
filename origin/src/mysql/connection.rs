//! A connection whose session settings make results independent of the server's global settings.

use std::time::Duration;

use nullgate_shared::journal::Id;
use sqlx::mysql::MySqlConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, MySqlConnection};

use super::release::Release;
use crate::base::id;

pub struct Connection {
    pub sql: MySqlConnection,
    /// The server's name, which is its UUID and start time.
    pub server: String,
    pub release: Release,
}

impl Connection {
    /// The server aborts any statement of this session after `statement_timeout`.
    pub async fn open(options: &MySqlConnectOptions, statement_timeout: Duration) -> sqlx::Result<Self> {
        let mut sql = options.connect().await?;
        let version: String = sqlx::query_scalar("SELECT @@version").fetch_one(&mut sql).await?;
        let unsupported = |error: anyhow::Error| sqlx::Error::InvalidArgument(error.to_string());
        let release: Release = version.parse().map_err(unsupported)?;
        sql.execute(AssertSqlSafe(release.build_session_settings(statement_timeout))).await?;
        let server =
            sqlx::query_scalar(AssertSqlSafe(release.build_identity_query())).fetch_one(&mut sql).await?;
        Ok(Self { sql, server, release })
    }

    /// Equals the [id](super::BinlogPosition::get_server_id) of a position that this connection reads.
    pub fn get_server_id(&self) -> Id {
        id::compute_fingerprint(&self.server)
    }
}
