//! The checks that `serve` must pass, which `doctor` reports one by one.

use std::time::Duration;

use anyhow::{Result, anyhow};

use super::backends::Backends;
use super::registry::InspectedResource;
use crate::config::{Config, ResourceConfig};
use crate::lookup::ResourceDefinition;
use crate::model::check::{Check, CheckList, Severity};
use crate::mysql::schema::table::Unservable;
use crate::mysql::{MysqlServer, ServerPreflight, is_timeout};
use crate::replicator::Ownership;
use crate::store::{StoreKind, Unreachable};

const STORE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Preflight {
    pub checks: CheckList,
    resources: Vec<InspectedResource>,
}

impl Preflight {
    pub async fn run(config: &Config, backends: &Backends) -> Self {
        let mut preflight = Self::default();
        let is_mysql_reachable = preflight.check_mysql(config, &backends.mysql).await;
        preflight.check_store(backends, is_mysql_reachable).await;
        preflight
    }

    /// Logs the warnings and outages, and returns the resources unless a fatal check failed.
    pub fn into_resources(self) -> Result<Vec<InspectedResource>> {
        for Check { name, fault, severity } in &self.checks.0 {
            match (fault, severity) {
                (Some(fault), Severity::Degraded) => tracing::warn!("degraded: {name}: {fault}"),
                (Some(fault), Severity::Warning) => tracing::warn!("{fault}"),
                _ => {}
            }
        }
        self.checks.ensure_no_fatal_fault()?;
        Ok(self.resources)
    }

    /// Returns whether the server is reachable.
    async fn check_mysql(&mut self, config: &Config, mysql: &MysqlServer) -> bool {
        let (checks, server) = (&mut self.checks, mysql.start_preflight());
        if !server.check_server(checks).await {
            return false;
        }
        for (name, config) in &config.resources {
            let check_name = format!("resource `{name}`");
            let definition = match read_definition(&server, config).await {
                Ok(definition) => definition,
                Err(error) => {
                    checks.record_required::<()>(check_name, Err(error));
                    continue;
                }
            };
            match &definition {
                Ok(definition) => check_grants(&server, name, definition, checks).await,
                Err(unservable) => {
                    let severity = if unservable.is_temporary { Severity::Degraded } else { Severity::Fatal };
                    checks.record::<()>(severity, check_name, Err(anyhow!("{unservable}")));
                }
            }
            self.resources.push(InspectedResource { name: name.clone(), config: config.clone(), definition });
        }
        true
    }

    async fn check_store(&mut self, Backends { mysql, store }: &Backends, is_mysql_reachable: bool) {
        if store.kind == StoreKind::Memory {
            return self.checks.record_recommended("in-memory store, since `redis_url` is not set", Ok(()));
        }
        let connection = store.connect(STORE_TIMEOUT).await;
        let is_outage = connection.as_ref().is_err_and(|error| error.is::<Unreachable>());
        let severity = if is_outage { Severity::Degraded } else { Severity::Fatal };
        let Some(connection) = self.checks.record(severity, "Redis connection", connection) else { return };
        connection.run_checks(&mut self.checks).await;
        // A failure to read the claims has been reported by another check.
        if is_mysql_reachable
            && let Ok(is_taken) = Ownership::new(mysql.clone()).check_is_taken(&*connection).await
        {
            let outcome = if is_taken { Err(store.describe_namespace_conflict().into()) } else { Ok(()) };
            self.checks.record_recommended("Redis namespace", outcome);
        }
    }
}

/// The outer error is a failure to read the schema for any reason but a table lock.
async fn read_definition(
    server: &ServerPreflight<'_>,
    config: &ResourceConfig,
) -> Result<Result<ResourceDefinition, Unservable>> {
    Ok(match server.inspect_table(config).await {
        Ok(table) => table.and_then(|table| ResourceDefinition::new(table, config)),
        Err(error) => Err(Unservable::from_lock_timeout(config, error)?),
    })
}

/// Appends the checks of the account's privileges on the table of the resource `name`.
async fn check_grants(
    server: &ServerPreflight<'_>,
    name: &str,
    definition: &ResourceDefinition,
    checks: &mut CheckList,
) {
    let outcome = server.check_select_grant(&definition.projection).await;
    let severity = if outcome.as_ref().is_err_and(is_timeout) { Severity::Degraded } else { Severity::Fatal };
    let may_select = checks.record(severity, format!("resource `{name}`"), outcome).is_some();
    if may_select && !definition.config.writable.is_empty() {
        let outcome = server.check_write_grants(&definition.projection).await;
        checks.record_recommended(format!("write grants for `{name}`"), outcome);
    }
}
