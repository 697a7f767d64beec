//! Reading a server's settings and its replication status.

use std::collections::HashMap;

use anyhow::{Result, bail};
use sqlx::mysql::MySqlRow;

use crate::mysql::connection::Connection;
use crate::mysql::errors::is_global_privilege_denied;
use crate::mysql::grants::{self, format_grant_advice};
use crate::mysql::release::Product;

/// The global variables that the server checks use.
pub struct Variables {
    pub(super) product: Product,
    values: HashMap<String, String>,
}

impl Variables {
    /// `SHOW` leaves out a variable that this server doesn't have, where `SELECT` would fail.
    pub async fn read(connection: &mut Connection) -> Result<Self> {
        let query = sqlx::query_as(
            "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('log_bin', 'binlog_format', 'gtid_mode', 'read_only', \
             'innodb_read_only', 'wsrep_on', 'group_replication_single_primary_mode', 'log_replica_updates', \
             'log_slave_updates', 'binlog_order_commits', 'binlog_optimize_thread_scheduling', 'log_bin_compress', \
             'binlog_storage_engine', 'binlog_expire_logs_seconds', 'version', 'datadir', 'aurora_version')",
        );
        let values = query.fetch_all(&mut connection.sql).await?.into_iter().collect();
        Ok(Self { product: connection.release.product, values })
    }

    /// Empty if the server has no such variable.
    pub fn get(&self, name: &str) -> &str {
        self.values.get(name).map_or("", String::as_str)
    }

    #[cfg(test)]
    pub(super) fn from_pairs(product: Product, values: &[(&str, &str)]) -> Self {
        Self {
            product,
            values: values.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
        }
    }
}

/// Runs `statement`, a `SHOW` about replication. If it is denied, the error names the missing grant.
pub(super) async fn query_replication_status(
    connection: &mut Connection,
    statement: &'static str,
) -> Result<Vec<MySqlRow>> {
    let outcome = sqlx::raw_sql(statement).fetch_all(&mut connection.sql).await.map_err(anyhow::Error::from);
    if outcome.as_ref().is_err_and(is_global_privilege_denied) {
        let fix = format_grant_advice(
            &mut connection.sql,
            grants::get_replication_privileges(connection.release.product),
        )
        .await?;
        bail!("this account may not see the state of replication. {fix}");
    }
    outcome
}
