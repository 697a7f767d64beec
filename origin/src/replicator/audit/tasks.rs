//! Sampling the stats of all tables, and running each resource's checks on the samples.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{MissedTickBehavior, interval};

use super::auditor::{Auditor, Sample};
use super::context::{AuditContext, Committed};
use super::filter_check::FilterChecker;
use super::handle::AuditHandle;
use super::monitor::Monitor;
use super::pass::PassRunner;
use super::tail::TailChecker;
use crate::mysql::{Source, Workload};
use crate::replicator::context::SessionContext;
use crate::telemetry::logging::warn_throttled;

/// The stats' timestamps have a resolution of one second.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// Audits the resources until it is dropped. It returns only if one of its tasks panics.
pub async fn run_audit(
    session: SessionContext,
    handles: Vec<Arc<AuditHandle>>,
    committed: watch::Receiver<Arc<Committed>>,
) -> JoinError {
    let source = session.replicator.source.clone();
    let context = Arc::new(AuditContext::new(session, committed));
    let (mut tasks, mut subscribers) = (JoinSet::new(), Vec::new());
    for handle in handles {
        let (sender, samples) = watch::channel(Sample::default());
        tasks.spawn(run_checks(Arc::new(Auditor::new(context.clone(), handle.clone())), samples));
        subscribers.push((handle, sender));
    }
    tasks.spawn(async move {
        let mut ticks = interval(SAMPLE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            if let Err(error) = publish_samples(&*source, &subscribers).await {
                warn_throttled!("the audit can't read the tables' stats: {error:#}");
            }
        }
    });
    loop {
        if let Some(Err(panic)) = tasks.join_next().await {
            return panic;
        }
    }
}

async fn publish_samples(
    source: &dyn Source,
    subscribers: &[(Arc<AuditHandle>, watch::Sender<Sample>)],
) -> Result<()> {
    let tables: Vec<_> = subscribers.iter().map(|(handle, _)| &handle.configs[0].table).collect();
    let logged: Vec<_> = subscribers.iter().map(|(handle, _)| handle.lock_state().logged).collect();
    let stats = source.read_table_stats(Workload::Monitoring, &tables).await?;
    for (((_, sender), table), logged) in subscribers.iter().zip(tables).zip(logged) {
        sender.send_replace(Sample { stats: stats[table], logged });
    }
    Ok(())
}

/// The checks run concurrently, so that a long pass delays neither of the others.
async fn run_checks(auditor: Arc<Auditor>, samples: watch::Receiver<Sample>) {
    let filters = Arc::new(FilterChecker::new(auditor.clone()));
    let mut monitor = Monitor::new(auditor.clone(), filters.clone());
    let mut tail = TailChecker::new(auditor.clone(), filters.clone());
    let mut passes = PassRunner::new(auditor.clone(), filters, samples.clone());
    tokio::join!(
        check_each_sample(&auditor, samples.clone(), async move |sample| monitor.check_sample(sample).await),
        check_each_sample(&auditor, samples.clone(), async move |sample| tail.check_sample(sample).await),
        check_each_sample(&auditor, samples.clone(), async move |sample| passes.check_sample(sample).await),
    );
}

/// Samples that arrive during a check are skipped, except for the last.
async fn check_each_sample(
    auditor: &Auditor,
    mut samples: watch::Receiver<Sample>,
    mut check: impl AsyncFnMut(Sample) -> Result<()>,
) {
    while samples.changed().await.is_ok() {
        let sample = *samples.borrow_and_update();
        if let Err(error) = check(sample).await {
            auditor.log_failure(&error);
        }
    }
}
