//! The results of the start-up checks, which `doctor` prints one by one.

use anyhow::{Result, ensure};

use crate::telemetry::logging::describe_error;

pub struct Check {
    pub name: String,
    /// The failure with its fix, or `None` if the check passed.
    pub fault: Option<String>,
    pub severity: Severity,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Severity {
    /// Nullgate refuses to start.
    Fatal,
    /// An outage. Nullgate starts, serves what it can, and recovers by itself.
    Degraded,
    Warning,
    /// It affects only some deployments, and doesn't fail `doctor`.
    Note,
}

#[derive(Default)]
pub struct CheckList(pub Vec<Check>);

impl CheckList {
    /// Appends `outcome` as the check `name`, and returns its value if it succeeded.
    pub fn record<T>(
        &mut self,
        severity: Severity,
        name: impl Into<String>,
        outcome: Result<T>,
    ) -> Option<T> {
        let fault = outcome.as_ref().err().map(describe_error);
        self.0.push(Check { name: name.into(), fault, severity });
        outcome.ok()
    }

    /// Records a check whose failure is fatal.
    pub fn record_required<T>(&mut self, name: impl Into<String>, outcome: Result<T>) -> Option<T> {
        self.record(Severity::Fatal, name, outcome)
    }

    /// Fails with every fatal fault, one per line.
    pub fn ensure_no_fatal_fault(&self) -> Result<()> {
        let fatal_checks = self.0.iter().filter(|check| check.severity == Severity::Fatal);
        let faults: Vec<_> = fatal_checks
            .filter_map(|check| Some(format!("{}: {}", check.name, check.fault.as_ref()?)))
            .collect();
        ensure!(faults.is_empty(), faults.join("\n"));
        Ok(())
    }

    /// Records a check whose failure is a warning.
    pub fn record_recommended(&mut self, name: impl Into<String>, outcome: Result<()>) {
        self.record(Severity::Warning, name, outcome);
    }
}
