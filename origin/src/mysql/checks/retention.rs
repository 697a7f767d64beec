//! How long a server retains its binlog. A replicator that was stopped for longer has to rebuild every filter.

use anyhow::Result;

use super::hosting::Hosting;
use super::variables::Variables;
use crate::mysql::Pool;
use crate::mysql::errors::is_denied;

const MIN_RETENTION_SECONDS: u64 = 3_600;
const CONSEQUENCE: &str = "so a pause of the replicator can cost a rebuild of every filter";
const RDS_FIX: &str =
    "As the master user, run:\n  CALL mysql.rds_set_configuration('binlog retention hours', 24);";

pub enum Retention {
    Sufficient,
    /// This and `Unknown` contain the advice.
    Short(String),
    Unknown(String),
}

pub async fn check_retention(pool: &Pool, variables: &Variables) -> Result<Retention> {
    let hosting = Hosting::detect(variables);
    if let Hosting::Rds | Hosting::Aurora = hosting {
        return check_aws_retention(pool).await;
    }
    let is_short = match variables.get("binlog_expire_logs_seconds").parse() {
        // Everywhere else, this means never.
        Ok(0) => hosting == Hosting::Azure,
        seconds => seconds.is_ok_and(|seconds: u64| seconds < MIN_RETENTION_SECONDS),
    };
    let fix = hosting.format_set_advice("binlog_expire_logs_seconds", "86400");
    Ok(if is_short {
        Retention::Short(format!("the binlog is kept for under an hour, {CONSEQUENCE}. {fix}"))
    } else {
        Retention::Sufficient
    })
}

/// Checks `binlog retention hours`, since `binlog_expire_logs_seconds` has no effect on RDS and Aurora.
async fn check_aws_retention(pool: &Pool) -> Result<Retention> {
    let query = sqlx::query_scalar(
        "SELECT COUNT(value) > 0 FROM mysql.rds_configuration WHERE name = 'binlog retention hours'",
    );
    match pool.run(async |connection| Ok(query.fetch_one(&mut connection.sql).await?)).await {
        Ok(true) => Ok(Retention::Sufficient),
        Ok(false) => {
            Ok(Retention::Short(format!("AWS purges the binlog as soon as it can, {CONSEQUENCE}. {RDS_FIX}")))
        }
        Err(error) if is_denied(&error) => Ok(Retention::Unknown(format!(
            "this account can't see `binlog retention hours`. Unless that is set, AWS purges the binlog as soon as it can, \
             {CONSEQUENCE}. {RDS_FIX}"
        ))),
        Err(error) => Err(error),
    }
}
