//! Whether a server is the only one that accepts writes. Any other would acknowledge a commit before this one
//! has it, so neither a read barrier nor a SELECT here could prove that a row is missing.
//!
//! That excludes a read-only server, a Galera node, a member of a multi-primary group, and a server with a
//! replication source, even a stopped one, unless `mysql_unrelated_sources` lists it. The check is repeated every
//! second and for each new server. It can't detect an old primary that stays writable after a failover: origins
//! use that one until their connections are renewed.

use anyhow::Result;
use sqlx::Row;
use sqlx::mysql::MySqlRow;

use super::hosting::Hosting;
use super::variables::{Variables, query_replication_status};
use crate::mysql::connection::Connection;

pub const READ_ONLY_MESSAGE: &str =
    "MySQL is read-only, so it may be a replica or a demoted primary that lags";

/// Why the server isn't the only writer, with the fix, or `None` if it is. `unrelated_sources` lists the
/// replication sources, as `host:port`, that write no served table.
pub async fn find_violation(
    connection: &mut Connection,
    variables: &Variables,
    unrelated_sources: &[String],
) -> Result<Option<String>> {
    if let Some(violation) = find_settings_violation(variables) {
        return Ok(Some(violation));
    }
    let (statement, columns) = connection.release.get_replica_status_query();
    let channels = query_replication_status(connection, statement).await?;
    let sources =
        channels.iter().map(|channel| read_source_address(channel, columns)).collect::<Result<Vec<_>>>()?;
    Ok(sources
        .iter()
        .flatten()
        .find_map(|source| find_source_violation(source, variables, unrelated_sources)))
}

/// The first variable that shows the server isn't the only writer, as a message with the fix. `None` if none does.
fn find_settings_violation(variables: &Variables) -> Option<String> {
    // Each variable with the value that it must have, where the server has it.
    let requirements = [
        ("read_only", "OFF", READ_ONLY_MESSAGE, "Point the MySQL URL at the primary"),
        (
            "innodb_read_only",
            "OFF",
            "MySQL has innodb_read_only on, as a reader that lags does",
            "Point the MySQL URL at the writer",
        ),
        (
            "group_replication_single_primary_mode",
            "ON",
            "MySQL is in a multi-primary group, whose other members take writes that reach it late",
            "Switch the group to single-primary mode, and point the MySQL URL at its primary",
        ),
        (
            "wsrep_on",
            "OFF",
            "MySQL is a Galera node, and the other nodes take writes that reach it late",
            "Nullgate needs one server that takes all writes",
        ),
    ];
    let (.., violation, fix) =
        requirements.into_iter().find(|(name, value, ..)| !["", value].contains(&variables.get(name)))?;
    Some(format!("{violation}. {fix}."))
}

/// The source of `channel` as `host:port`. `None` for a replication group, whose single primary is the only writer.
fn read_source_address(channel: &MySqlRow, [name, host, port]: [&str; 3]) -> Result<Option<String>> {
    if channel.try_get::<&str, _>(name)?.starts_with("group_replication_") {
        return Ok(None);
    }
    Ok(Some(format!("{}:{}", channel.try_get::<&str, _>(host)?, channel.try_get_unchecked::<&str, _>(port)?)))
}

/// Why replicating from `source` is unsafe, if it is. A stopped channel counts too, since it lags the most.
fn find_source_violation(
    source: &str,
    variables: &Variables,
    unrelated_sources: &[String],
) -> Option<String> {
    let hosting = Hosting::detect(variables);
    if !unrelated_sources.iter().any(|unrelated| unrelated.eq_ignore_ascii_case(source)) {
        return Some(format!(
            "MySQL is a replica of {source}, so new rows reach it late. Point the MySQL URL at the primary.\n\
             If this server has been promoted, {}.\n\
             If the served tables are written only here, say so at the top of the configuration:\n  \
             mysql_unrelated_sources = [{source:?}]",
            hosting.get_reset_source_advice()
        ));
    }
    let name = if variables.get("log_replica_updates").is_empty() {
        "log_slave_updates"
    } else {
        "log_replica_updates"
    };
    (variables.get(name) != "ON").then(|| {
        format!(
            "MySQL omits what it replicates from {source} from its binlog, where the replicator would wait for it. {}",
            hosting.format_startup_option_advice(name, "ON")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mysql::release::Product;

    fn build_variables(name: &str, value: &str) -> Variables {
        Variables::from_pairs(Product::Mysql, &[(name, value)])
    }

    #[test]
    fn galera_and_a_read_only_engine_are_refused_by_name() {
        assert!(find_settings_violation(&build_variables("wsrep_on", "ON")).unwrap().contains("Galera"));
        assert!(
            find_settings_violation(&build_variables("innodb_read_only", "ON"))
                .unwrap()
                .contains("innodb_read_only")
        );
        assert!(
            find_settings_violation(&build_variables("read_only", "NO_LOCK")).unwrap().contains("read-only")
        );
        assert_eq!(find_settings_violation(&build_variables("wsrep_on", "OFF")), None);
    }

    #[test]
    fn an_unrelated_source_must_be_named_and_logged() {
        let violation = |source, logs| {
            find_source_violation(source, &build_variables("log_replica_updates", logs), &["crm:3306".into()])
        };
        assert_eq!(violation("crm:3306", "ON"), None);
        assert!(violation("crm:3306", "OFF").unwrap().contains("log_replica_updates"));
        assert!(violation("primary:3306", "ON").unwrap().contains("replica of primary:3306"));
    }
}
