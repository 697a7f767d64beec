//! The origin's periodic tasks.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arc_swap::ArcSwap;
use tokio::time::{Instant, sleep, sleep_until};

use super::faults::ServerFaults;
use super::limiter::FleetLimiter;
use super::readiness::Readiness;
use super::registry::Registry;
use crate::mysql::Source;
use crate::store::{ANNOUNCEMENT_INTERVAL, StoreClient};
use crate::telemetry::logging::warn_throttled;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const FAULT_INTERVAL: Duration = Duration::from_secs(1);

pub async fn announce_resources(registry: Arc<ArcSwap<Registry>>, client: Arc<StoreClient>) {
    loop {
        let announcement = async { registry.load_full().announce_resources(&client).await };
        run_for_period(ANNOUNCEMENT_INTERVAL, announcement, |error| {
            warn_throttled!("can't announce this origin's resources to the leader: {error:#}")
        })
        .await;
    }
}

pub async fn refresh_schemas(registry: Arc<ArcSwap<Registry>>, source: Arc<dyn Source>) {
    loop {
        let registry = registry.load_full();
        run_for_period(POLL_INTERVAL, registry.refresh_schemas(&*source), |error| {
            warn_throttled!("can't read the schema: {error:#}")
        })
        .await;
    }
}

/// Latches readiness as soon as it is reached, even if nothing requests `/readyz`.
pub async fn poll_readiness(readiness: Arc<Readiness>) {
    loop {
        readiness.update_latch();
        sleep(POLL_INTERVAL).await;
    }
}

/// Logs each fault when it begins, and the end of the last.
pub async fn log_faults(faults: Arc<ServerFaults>) {
    let mut logged_causes = Vec::new();
    loop {
        sleep(FAULT_INTERVAL).await;
        let current = faults.list_faults();
        for fault in current.iter().filter(|fault| !logged_causes.contains(&fault.cause)) {
            tracing::warn!("degraded: {fault}");
        }
        if current.is_empty() && !logged_causes.is_empty() {
            tracing::info!("MySQL, the store and the leader are available again");
        }
        logged_causes = current.into_iter().map(|fault| fault.cause).collect();
    }
}

pub async fn exchange_counts(limiter: Arc<ArcSwap<FleetLimiter>>, client: Arc<StoreClient>) {
    loop {
        let limiter = limiter.load_full();
        run_for_period(limiter.limits.get_exchange_interval(), limiter.exchange_counts(&client), |error| {
            warn_throttled!("can't share rate-limit counts: {error:#}")
        })
        .await;
    }
}

/// Runs `task` and sleeps for the rest of `period`. The caller logs a failure, so that it has its own throttle.
async fn run_for_period(
    period: Duration,
    task: impl Future<Output = Result<()>>,
    log_failure: fn(anyhow::Error),
) {
    let next_start = Instant::now() + period;
    if let Err(error) = task.await {
        log_failure(error);
    }
    sleep_until(next_start).await;
}
