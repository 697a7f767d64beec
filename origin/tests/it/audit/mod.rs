//! The audit: unlogged changes, and logged changes that resemble them.

mod false_alarms;
mod repairs;

use std::time::Duration;

use crate::app::*;

/// A paced pass over this many rows takes longer than `REPAIR_TIMEOUT`.
const LARGE_ROW_COUNT: u64 = 100_000;
/// The audit's upper bound of 5 s, plus a margin for a loaded machine.
const REPAIR_TIMEOUT: Duration = Duration::from_secs(12);

async fn run_unlogged(mysql: &Mysql, statements: &str) -> Result<u64> {
    Ok(mysql.run_sql(&format!("SET sql_log_bin = 0; {statements}")).await?.last_insert_id())
}

async fn count_mismatches(origin: &Origin, kind: &str) -> Result<f64> {
    origin.sum_metric(&["nullgate_audit_mismatches_total", kind]).await
}

/// Waits until each table's audit baseline is current, and its update time is not in the current second.
async fn wait_until_audited(stack: &Stack, origin: &Origin) -> Result<()> {
    let is_audited = async || {
        let stored = stack
            .redis
            .run_command::<[String; 2]>(&format!("HMGET {LEADER_KEYS}:state document recent"))
            .await;
        let Ok([document, recent]) =
            stored.map(|fields| fields.map(|json| json.parse::<serde_json::Value>().unwrap()))
        else {
            return false;
        };
        let mut resources = document["resources"].as_object().unwrap().clone();
        resources.extend(recent["resources"].as_object().unwrap().clone());
        resources.values().map(|resource| &resource["audit"]).all(|audit| {
            audit["baseline"]["stats"]["is_recent"] == false && audit["baseline"]["logged"] == audit["logged"]
        })
    };
    // The next sample may be the first to show the last statement.
    tokio::time::sleep(Duration::from_millis(1_500)).await;
    wait_until(TIMEOUT, is_audited).await?;
    origin.wait_until_protected().await.map(drop)
}
