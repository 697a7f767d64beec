//! The checks of a server and its grants that run at start-up and in `doctor`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use backon::{ConstantBuilder, Retryable};

use super::only_writer;
use super::process_grant::find_missing_process_grant;
use super::requirements::{check_binlog_coverage, check_settings};
use super::retention::{Retention, check_retention};
use super::variables::Variables;
use crate::config::ResourceConfig;
use crate::model::check::{CheckList, Severity};
use crate::mysql::errors::is_denied;
use crate::mysql::schema::name::LockedTable;
use crate::mysql::schema::table::{Table, Unservable};
use crate::mysql::sql::projection::Projection;
use crate::mysql::sql::write;
use crate::mysql::{Endpoint, Pool, binlog, grants};

const LOCK_RETRIES: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::ZERO).with_max_times(3);

pub struct Preflight<'a> {
    endpoint: &'a Endpoint,
    pool: Pool,
}

impl<'a> Preflight<'a> {
    pub(in crate::mysql) fn new(endpoint: &'a Endpoint) -> Self {
        Self { endpoint, pool: endpoint.create_admin_pool() }
    }

    /// Appends the checks of the server to `checks`, and returns whether it is reachable.
    pub async fn check_server(&self, checks: &mut CheckList) -> bool {
        let pool = &self.pool;
        let variables = pool.run(async |connection| Variables::read(connection).await).await;
        let Some(variables) = checks.record_required("MySQL connection", variables) else { return false };
        let coverage = pool.run(async |connection| check_binlog_coverage(connection).await).await;
        let only_writer =
            checks.record_required("MySQL as the only writer", self.check_only_writer(&variables).await);
        let settings = checks.record_required("MySQL binlog settings", check_settings(&variables));
        let coverage = checks.record_required("MySQL binlog coverage", coverage);
        if only_writer.and(settings).and(coverage).is_some() {
            checks
                .record_required("MySQL replication grant", binlog::check_access(self.endpoint, pool).await);
            self.check_retention(&variables, checks).await;
            checks.record(
                Severity::Note,
                "writes in statement format",
                pool.run(grants::check_program_grants).await,
            );
            self.check_process_grant(checks).await;
        }
        true
    }

    /// Reads the schema of `config`, with retries for a brief table lock. The outer error is a failure to read it.
    pub async fn inspect_table(&self, config: &ResourceConfig) -> Result<Result<Table, Unservable>> {
        let inspect = || Table::inspect(&self.pool, &self.endpoint.database, config);
        inspect.retry(LOCK_RETRIES).when(|error| error.is::<LockedTable>()).await
    }

    /// Fails with the missing grant unless the account may select the columns of `projection`. A table lock can
    /// make it time out.
    pub async fn check_select_grant(&self, projection: &Projection) -> Result<()> {
        let outcome = self.pool.run(async |connection| projection.prepare(&mut connection.sql).await).await;
        self.explain_denial(outcome, "SELECT", projection).await
    }

    /// Fails with the missing grant unless the account may write the rows of `projection`.
    pub async fn check_write_grants(&self, projection: &Projection) -> Result<()> {
        let outcome =
            self.pool.run(async |connection| write::prepare_all(&mut connection.sql, projection).await).await;
        self.explain_denial(outcome, "INSERT, UPDATE, DELETE", projection).await
    }

    async fn check_only_writer(&self, variables: &Variables) -> Result<()> {
        let sources = &self.pool.get_primary().unrelated_sources;
        let violation = self
            .pool
            .run(async |connection| only_writer::find_violation(connection, variables, sources).await);
        violation.await?.map_or(Ok(()), |violation| Err(anyhow!(violation)))
    }

    async fn check_retention(&self, variables: &Variables, checks: &mut CheckList) {
        let (severity, outcome) = match check_retention(&self.pool, variables).await {
            Ok(Retention::Sufficient) => (Severity::Warning, Ok(())),
            Ok(Retention::Short(advice)) => (Severity::Warning, Err(anyhow!(advice))),
            Ok(Retention::Unknown(advice)) => (Severity::Note, Err(anyhow!(advice))),
            Err(error) => (Severity::Note, Err(error)),
        };
        checks.record(severity, "MySQL binlog retention", outcome);
    }

    async fn check_process_grant(&self, checks: &mut CheckList) {
        let (severity, error) = match self.pool.run(find_missing_process_grant).await {
            Ok(None) => return,
            Ok(Some(missing)) if missing.was_idle => (Severity::Note, anyhow!(missing.advice)),
            Ok(Some(missing)) => (Severity::Warning, anyhow!(missing.advice)),
            Err(error) => (Severity::Warning, error),
        };
        checks.record::<()>(severity, "MariaDB's PROCESS grant", Err(error));
    }

    /// Replaces a denial in `outcome` with the statement that grants `privileges` on the table.
    async fn explain_denial(
        &self,
        outcome: Result<()>,
        privileges: &str,
        projection: &Projection,
    ) -> Result<()> {
        match outcome {
            Err(error) if is_denied(&error) => {
                let grant = self
                    .pool
                    .format_grant_advice(&format!("{privileges} ON {}", projection.table.name.to_quoted()))
                    .await?;
                Err(anyhow!("this account lacks a privilege. {grant}"))
            }
            other => other,
        }
    }
}
