//! `nullgate doctor`.

use anyhow::Result;
use nullgate_shared::guard::Guard;

use crate::app::{Backends, Preflight};
use crate::config::Config;
use crate::model::check::{Check, Severity};
use crate::telemetry::metrics::PositionReads;

/// Prints each preflight check, and returns whether none failed or warned.
pub async fn run(config: &Config) -> Result<bool> {
    let checks = Preflight::run(config, &Backends::new(config, PositionReads::default())?).await.checks.0;
    for Check { name, fault, severity } in &checks {
        match fault {
            None => println!("ok    {name}"),
            Some(fault) => {
                let label = match severity {
                    Severity::Fatal | Severity::Degraded => "FAIL",
                    Severity::Warning => "warn",
                    Severity::Note => "note",
                };
                println!("{label}  {name}");
                for line in fault.lines() {
                    println!("      {line}");
                }
            }
        }
    }
    print_guards(config);
    Ok(checks.iter().all(|check| check.fault.is_none() || check.severity == Severity::Note))
}

/// Lists the guards. They need no check, since an invalid one fails the loading of the configuration.
fn print_guards(config: &Config) {
    let guards = &config.guards.policy().guards;
    let mode = if config.guards.get_settings().observe { "observes" } else { "refuses" };
    for Guard { template, resource, .. } in guards {
        println!("ok    guard `{template}` {mode} the absent keys of `{resource}`");
    }
    if !guards.is_empty() && config.trusted_proxies.is_empty() {
        println!("note  only a Worker can use the guards. A proxy's address must be in `trusted_proxies`.");
    }
}
