//! Which product a server is, and the statements that differ between them.
//!
//! Where only a clause differs, a statement elsewhere contains both forms in comments: MySQL alone runs
//! `/*!80000 … */`, and MariaDB alone `/*M! … */`.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

/// An SQL condition. In MariaDB 12, `read_only` is an enum of levels.
pub const IS_READ_ONLY: &str = "@@global.read_only NOT IN ('0', 'OFF')";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Product {
    #[default]
    Mysql,
    Mariadb,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Release {
    pub product: Product,
    version: [u32; 3],
}

impl FromStr for Release {
    type Err = anyhow::Error;

    /// Parses `@@version`. Fails for an unsupported server.
    fn from_str(text: &str) -> Result<Self> {
        if let Some(other) = ["Vitess", "TiDB"].into_iter().find(|name| text.contains(name)) {
            bail!("this server is {other}, which has no binlog of one server to follow");
        }
        let numbers = text.split(['.', '-']).map_while(|number| number.parse().ok());
        let version = numbers.take(3).collect::<Vec<_>>().try_into().ok();
        let version = version.with_context(|| format!("can't parse the server version `{text}`"))?;
        let (product, min_version) = if text.contains("MariaDB") {
            (Product::Mariadb, [10, 11, 0])
        } else {
            (Product::Mysql, [8, 0, 0])
        };
        ensure!(
            version >= min_version,
            "the server is {text}, but Nullgate needs MySQL 8.0 or MariaDB 10.11, or later"
        );
        Ok(Self { product, version })
    }
}

impl Release {
    /// The query for a name that identifies this run of this server. A server that is restored, or loses commits
    /// in a crash, keeps its UUID and reuses positions, so the name includes the start time. MariaDB has no UUID,
    /// so its host, port, id and data directory are hashed instead.
    pub fn build_identity_query(self) -> String {
        let (server, schema) = match self.product {
            Product::Mysql => ("@@server_uuid", "performance_schema"),
            Product::Mariadb => (
                "MD5(CONCAT_WS(' ', @@hostname, @@port, @@global.server_id, @@datadir))",
                "information_schema",
            ),
        };
        format!(
            "SELECT CAST(CONCAT({server}, '@', UNIX_TIMESTAMP() - CAST(VARIABLE_VALUE AS SIGNED)) AS CHAR) \
             FROM {schema}.global_status WHERE VARIABLE_NAME = 'Uptime'"
        )
    }

    /// The statements that initialize a session, limiting statements and lock waits to `statement_timeout`.
    pub fn build_session_settings(self, statement_timeout: Duration) -> String {
        let product_settings = match self.product {
            Product::Mysql => {
                format!(
                    "information_schema_stats_expiry = 0, max_execution_time = {}",
                    statement_timeout.as_millis()
                )
            }
            Product::Mariadb => {
                format!("query_cache_type = OFF, max_statement_time = {}", statement_timeout.as_secs_f64())
            }
        };
        let seconds = statement_timeout.as_secs().max(1);
        format!(
            "SET NAMES utf8mb4, time_zone = '+00:00', autocommit = 1, sql_mode = 'STRICT_ALL_TABLES', \
             sql_notes = 1, sql_select_limit = 18446744073709551615, {product_settings}, \
             lock_wait_timeout = {seconds}, innodb_lock_wait_timeout = {seconds}; \
             SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"
        )
    }

    pub fn get_binlog_status_query(self) -> &'static str {
        match self.product {
            Product::Mysql if self.version >= [8, 2, 0] => "SHOW BINARY LOG STATUS",
            _ => "SHOW MASTER STATUS",
        }
    }

    /// The statement that lists replication channels, and its columns for the channel name, source host and port.
    pub fn get_replica_status_query(self) -> (&'static str, [&'static str; 3]) {
        match self.product {
            Product::Mysql if self.version >= [8, 0, 22] => {
                ("SHOW REPLICA STATUS", ["Channel_Name", "Source_Host", "Source_Port"])
            }
            Product::Mysql => ("SHOW SLAVE STATUS", ["Channel_Name", "Master_Host", "Master_Port"]),
            Product::Mariadb => ("SHOW ALL SLAVES STATUS", ["Connection_name", "Master_Host", "Master_Port"]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_parsed_or_rejected_with_a_reason() {
        let parse_product = |text: &str| text.parse::<Release>().map(|release| release.product);
        for mysql in ["8.0.32", "8.4.2-google", "9.6.0", "8.0.36-28-log"] {
            assert_eq!(parse_product(mysql).unwrap(), Product::Mysql);
        }
        for mariadb in ["10.11.19-MariaDB-0+deb12u1-log", "12.1.2-MariaDB-ubu2404"] {
            assert_eq!(parse_product(mariadb).unwrap(), Product::Mariadb);
        }
        for (other, reason) in [
            ("5.7.44-log", "needs MySQL 8.0"),
            ("10.6.21-MariaDB", "MariaDB 10.11"),
            ("8.0.30-Vitess", "Vitess"),
            ("8.0.11-TiDB-v8.5.0", "TiDB"),
        ] {
            assert!(parse_product(other).unwrap_err().to_string().contains(reason), "{other}");
        }
    }
}
