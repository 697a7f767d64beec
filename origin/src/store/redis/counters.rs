//! The origins' shared counts: a hash of rate-limit counts per client and window, a stream of traffic samples,
//! and a hash of each origin's latest report. All of it expires.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use nullgate_shared::journal::Id;
use nullgate_shared::limit::{Limits, MAX_EXCHANGE_SUBJECTS, SubjectCounts, TICKS_PER_WINDOW};
use redis::{Value, cmd};

use super::connection_set::ConnectionSet;
use crate::base::clock;
use crate::store::contract::Counters;

/// An hour of five origins. In a larger fleet, a new origin starts with a shorter history.
const MAX_SAMPLES: usize = 18_000;
const PAGE_SAMPLES: usize = 500;
/// Reports go into a new hash this often, so that those of stopped origins expire.
const REPORT_PERIOD_SECONDS: u64 = 5;

/// An entry's id, and its one field with that field's value.
type StreamEntry = (String, (String, Vec<u8>));

fn get_report_period() -> u64 {
    clock::get_wall_time().as_secs() / REPORT_PERIOD_SECONDS
}

#[async_trait]
impl Counters for ConnectionSet {
    async fn exchange_rate_counts(
        &self,
        limits: &Limits,
        reports: &[SubjectCounts],
    ) -> Result<Vec<SubjectCounts>> {
        let reports = &reports[..reports.len().min(MAX_EXCHANGE_SUBJECTS)];
        let now = limits.get_tick(clock::get_wall_time());
        // One tick ahead allows for a clock that runs slightly fast.
        let recent_ticks = now.saturating_sub(TICKS_PER_WINDOW - 1)..=now + 1;
        let windows = [now / TICKS_PER_WINDOW - 1, now / TICKS_PER_WINDOW];
        let ttl_millis = (limits.window * 2).as_millis() as u64;

        let mut pipelines = self.start_pipelines();
        for report in reports {
            for (tick, count) in report.counts.iter().filter(|(tick, _)| recent_ticks.contains(tick)) {
                let key = self.names().rate_counts(report.subject, tick / TICKS_PER_WINDOW);
                pipelines.push(&key, cmd("HINCRBY").arg(&key).arg(tick).arg(count).take());
                pipelines.push(&key, cmd("PEXPIRE").arg(&key).arg(ttl_millis).take());
            }
            for key in windows.map(|window| self.names().rate_counts(report.subject, window)) {
                pipelines.push(&key, cmd("HGETALL").arg(&key).take());
            }
        }
        let hashes = pipelines.send().await?.into_iter().filter(|reply| !matches!(reply, Value::Int(_)));
        let hashes = hashes.map(redis::from_redis_value::<Vec<(u64, u64)>>).collect::<Result<Vec<_>, _>>()?;

        let build_total = |(report, hashes): (&SubjectCounts, &[Vec<(u64, u64)>])| {
            let counts = hashes.iter().flatten().filter(|(tick, _)| recent_ticks.contains(tick));
            SubjectCounts {
                subject: report.subject,
                known_total: 0,
                counts: counts.map(|&(tick, count)| (tick, count.try_into().unwrap_or(u32::MAX))).collect(),
            }
        };
        Ok(reports.iter().zip(hashes.chunks(windows.len())).map(build_total).collect())
    }

    async fn publish_traffic(
        &self,
        origin: Id,
        samples: Vec<Vec<u8>>,
        retention: Duration,
        report: Vec<u8>,
    ) -> Result<()> {
        let (stream, mut pipelines) = (self.names().traffic(), self.start_pipelines());
        for sample in samples {
            let add = cmd("XADD")
                .arg(&stream)
                .arg(("MAXLEN", "~", MAX_SAMPLES))
                .arg(("*", "sample", sample))
                .take();
            pipelines.push(&stream, add);
        }
        let oldest = clock::get_wall_time().saturating_sub(retention).as_millis() as u64;
        pipelines.push(&stream, cmd("XTRIM").arg(&stream).arg(("MINID", "~", oldest)).take());
        pipelines.push(&stream, cmd("EXPIRE").arg(&stream).arg(retention.as_secs()).take());

        let reports = self.names().reports(get_report_period());
        pipelines.push(&reports, cmd("HSET").arg(&reports).arg(origin.to_string()).arg(report).take());
        pipelines.push(&reports, cmd("EXPIRE").arg(&reports).arg(2 * REPORT_PERIOD_SECONDS).take());
        pipelines.send().await.map(drop)
    }

    async fn read_traffic_reports(&self, origin: Id) -> Result<Vec<Vec<u8>>> {
        let (now, mut latest) = (get_report_period(), HashMap::new());
        for period in [now - 1, now] {
            let read = cmd("HGETALL").arg(self.names().reports(period)).take();
            latest.extend(self.run_command::<Vec<(String, Vec<u8>)>>(&read).await?);
        }
        latest.remove(&origin.to_string());
        Ok(latest.into_values().collect())
    }

    async fn read_traffic_samples(&self, cursor: &mut Option<String>) -> Result<Vec<Vec<u8>>> {
        let mut read = cmd("XREAD");
        read.arg((
            "COUNT",
            PAGE_SAMPLES,
            "STREAMS",
            self.names().traffic(),
            cursor.as_deref().unwrap_or("0"),
        ));
        let streams: Option<Vec<(String, Vec<StreamEntry>)>> = self.run_command(&read).await?;
        let (_, page) = streams.into_iter().flatten().next().unwrap_or_default();
        if let Some((last_id, _)) = page.last() {
            *cursor = Some(last_id.clone());
        }
        Ok(page.into_iter().map(|(_, (_, sample))| sample).collect())
    }
}
