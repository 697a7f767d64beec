//! What Nullgate needs of a server's binlog, and how to provide it.

use anyhow::{Result, ensure};
use sqlx::Row;

use super::hosting::Hosting;
use super::variables::{Variables, query_replication_status};
use crate::mysql::connection::Connection;

/// Each step can break a live application if it is taken too soon, so none is printed as a statement.
const ENABLE_GTIDS_ADVICE: &str = "turn on GTIDs by the provider's guide, after checking that the application \
    logs no warnings under `enforce_gtid_consistency = WARN`";

/// Fails with the fix for each setting that is incompatible with following the binlog.
pub fn check_settings(variables: &Variables) -> Result<()> {
    let hosting = Hosting::detect(variables);
    ensure!(variables.get("log_bin") == "ON", "the binlog is off. {}", hosting.format_enable_binlog_advice());

    let mut violations = Vec::new();
    let format = variables.get("binlog_format");
    if format != "ROW" {
        let fix = hosting.format_set_advice("binlog_format", "ROW");
        violations.push(format!(
            "binlog_format is {format}. {fix}\nThen reconnect your writers, which keep the old format."
        ));
    }
    let lacks_gtids = variables.get("gtid_mode") != "ON";
    if lacks_gtids && hosting == Hosting::Aurora {
        violations.push(format!(
            "without GTIDs, nothing shows when Aurora's readers see a commit. In the DB cluster parameter group, {ENABLE_GTIDS_ADVICE}."
        ));
    } else if lacks_gtids && variables.get("binlog_order_commits") == "OFF" {
        let fix = hosting.format_set_advice("binlog_order_commits", "ON");
        violations.push(format!(
            "with neither GTIDs nor ordered commits, nothing shows when readers see a commit. {fix}"
        ));
    }
    if variables.get("binlog_optimize_thread_scheduling") == "OFF" {
        let fix = hosting.format_startup_option_advice("binlog_optimize_thread_scheduling", "ON");
        violations.push(format!(
            "with binlog_optimize_thread_scheduling off, nothing shows when readers see a commit. {fix}"
        ));
    }
    if variables.get("log_bin_compress") == "ON" {
        let fix = hosting.format_set_advice("log_bin_compress", "OFF");
        violations.push(format!("Nullgate doesn't read the events that log_bin_compress makes. {fix}"));
    }
    if !variables.get("binlog_storage_engine").is_empty() {
        violations.push(
            "a binlog within InnoDB has no file positions. Restart without `binlog_storage_engine`.".into(),
        );
    }
    ensure!(violations.is_empty(), violations.join("\n"));
    Ok(())
}

/// Fails if `binlog-do-db` or `binlog-ignore-db` is set, since either can omit a database's changes from the
/// binlog.
pub async fn check_binlog_coverage(connection: &mut Connection) -> Result<()> {
    for row in query_replication_status(connection, connection.release.get_binlog_status_query()).await? {
        let (included, ignored): (&str, &str) =
            (row.try_get("Binlog_Do_DB")?, row.try_get("Binlog_Ignore_DB")?);
        // With either list, DDL is filtered by the session's default database, whatever it names.
        ensure!(
            included.is_empty() && ignored.is_empty(),
            "MySQL filters its binlog, which can hide changes to the served tables. \
             Remove `binlog-do-db` and `binlog-ignore-db` from its settings, and restart it."
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mysql::release::Product;

    fn get_error_message(service: (&str, &str), settings: &[(&str, &str)]) -> String {
        let valid = [("log_bin", "ON"), ("binlog_format", "ROW"), ("gtid_mode", "ON"), service];
        let variables = Variables::from_pairs(Product::Mysql, &[&valid, settings].concat());
        check_settings(&variables).err().map_or_default(|message| message.to_string())
    }

    #[test]
    fn a_managed_service_gets_provider_specific_advice() {
        for (service, binlog_advice, format_advice) in [
            (("datadir", "/rdsdbdata/db/"), "backup retention", "DB parameter group"),
            (("aurora_version", "3.08.0"), "cluster parameter group", "cluster parameter group"),
            (("version", "8.4.2-google"), "point-in-time recovery", "database flag"),
            (("version", "8.0.39-azure"), "server parameter", "server parameter"),
        ] {
            assert_eq!(get_error_message(service, &[]), "");
            for (setting, fix) in
                [(("log_bin", "OFF"), binlog_advice), (("binlog_format", "MIXED"), format_advice)]
            {
                let message = get_error_message(service, &[setting]);
                assert!(
                    message.contains(fix) && !message.contains("PERSIST") && !message.contains("my.cnf"),
                    "{message}"
                );
            }
        }
    }

    #[test]
    fn gtids_are_required_only_without_another_visibility_proof() {
        let (self_hosted, no_gtids) = (("version", "8.4.2"), ("gtid_mode", "OFF_PERMISSIVE"));
        let unordered = ("binlog_order_commits", "OFF");
        assert_eq!(
            [get_error_message(self_hosted, &[no_gtids]), get_error_message(self_hosted, &[unordered])],
            ["", ""]
        );
        assert!(
            get_error_message(self_hosted, &[no_gtids, unordered])
                .contains("SET PERSIST binlog_order_commits = ON;")
        );
        assert!(
            get_error_message(("aurora_version", "3.08.0"), &[no_gtids])
                .contains("enforce_gtid_consistency = WARN")
        );
    }
}
