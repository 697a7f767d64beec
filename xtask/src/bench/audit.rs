//! The duration of one audit pass, and its load on MySQL.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xtask::origin::Origin;
use xtask::stack::USERS_CONFIG;

use super::{Bench, ROWS};

const SAMPLE_DURATION: Duration = Duration::from_secs(15);

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let origin = bench.stack.start_origin(USERS_CONFIG).await?;
    let (idle_load, _) = sample_load(bench, &origin).await?;
    bench.stack.mysql.run_sql("UPDATE users SET email = UUID() WHERE id = 1").await?;
    let (pass_load, keys_per_second) = sample_load(bench, &origin).await?;
    bench.report.add_figure(
        "A paced pass of the audit over 1M keys",
        format!(
            "{:.0} s; MySQL uses {:.1}% of a core, and {:.1}% beside an idle origin",
            ROWS as f64 / keys_per_second,
            100.0 * pass_load,
            100.0 * idle_load
        ),
    );
    let started_at = Instant::now();
    let (exit_code, output) = origin.installation.run_command("verify").await?;
    ensure!(exit_code == 0, "verify failed: {output}");
    bench.report.add_figure("`nullgate verify` of 1M keys", format!("{:.1?}", started_at.elapsed()));
    Ok(())
}

/// Returns the fraction of a core that MySQL uses, and the keys that the audit checks each second.
async fn sample_load(bench: &Bench<'_>, origin: &Origin) -> Result<(f64, f64)> {
    let read_counters = async || {
        let key_count = origin.sum_metric(&["nullgate_audit_checked_total", "filter"]).await?;
        anyhow::Ok((bench.stack.mysql.process.get_cpu_time()?, key_count))
    };
    let (cpu_before, keys_before) = read_counters().await?;
    tokio::time::sleep(SAMPLE_DURATION).await;
    let (cpu_after, keys_after) = read_counters().await?;
    let load = cpu_after.saturating_sub(cpu_before).div_duration_f64(SAMPLE_DURATION);
    Ok((load, (keys_after - keys_before) / SAMPLE_DURATION.as_secs_f64()))
}
