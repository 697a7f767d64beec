//! Building a generation in the background: a scan into memory, and an upload. Each step is retried until it
//! succeeds.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use backon::{ExponentialBuilder, Retryable};
use futures_util::FutureExt;
use nullgate_shared::filter::FilterKind;
use nullgate_shared::journal::Change;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::context::SessionContext;
use super::scan::{ScanResult, Scanner};
use super::swap::Swap;
use crate::base::clock;
use crate::base::task::run_blocking;
use crate::model::backing::Backing;
use crate::model::generation::Generation;
use crate::model::state::BuildProgress;
use crate::mysql::BinlogPosition;
use crate::mysql::schema::table::Table;
use crate::store::Commit;
use crate::store::filters::{MainForms, upload_filters};
use crate::telemetry::logging::warn_throttled;

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(Duration::from_secs(16))
    .without_max_times();

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct FilterSettings {
    pub kind: FilterKind,
    pub backing: Backing,
    pub error_rate: f64,
}

pub(super) struct Build {
    builder: Arc<Builder>,
    pub missed_deletes: bool,
    _task: AbortOnDropHandle<Result<()>>,
}

struct Builder {
    context: SessionContext,
    table: Arc<Table>,
    backing: Backing,
    scanner: Scanner,
    /// The upload, and the server's position at the end of the scan.
    result: Mutex<Option<(Swap, BinlogPosition)>>,
}

impl Build {
    pub fn start(
        context: SessionContext,
        table: Arc<Table>,
        settings: FilterSettings,
        last_key_count: u64,
        inherits_cache: bool,
    ) -> Self {
        let builder = Arc::new(Builder {
            context,
            table,
            backing: settings.backing,
            scanner: Scanner::new(settings.kind, settings.error_rate, last_key_count, inherits_cache),
            result: Mutex::default(),
        });
        let task = AbortOnDropHandle::new(tokio::spawn(builder.clone().run()));
        Self { builder, missed_deletes: false, _task: task }
    }

    pub fn report_progress(&self, progress: &mut BuildProgress) {
        self.builder.scanner.report_progress(progress);
        progress.failure = self.builder.scanner.failure.lock().clone();
        progress.is_delayed = false;
    }

    pub fn record_changes(&self, changes: &[Change]) {
        self.builder.scanner.backlog.lock().record_changes(changes);
    }

    /// Keeps a finished upload from expiring while it waits for the checkpoint.
    pub fn renew_upload(&self, commit: &mut Commit) {
        if let Some((swap, _)) = &*self.builder.result.lock() {
            commit.renew_upload(&swap.upload);
        }
    }

    /// The upload with the rest of the backlog, once `checkpoint` has passed the end of the scan. From then on,
    /// every delete in the binlog is of a key that the new filter has.
    pub fn take_swap_if_ready(&self, checkpoint: &BinlogPosition) -> Option<Swap> {
        let (mut swap, _) =
            self.builder.result.lock().take_if(|(_, scan_end)| checkpoint.includes(scan_end))?;
        swap.generation.missed_deletes = self.missed_deletes;
        swap.record_changes(&self.builder.scanner.backlog.lock().take_changes());
        Some(swap)
    }
}

impl Builder {
    async fn run(self: Arc<Self>) -> Result<()> {
        let (replicator, failure) = (&self.context.replicator, &self.scanner.failure);
        let scan = || self.scanner.scan_until_sized(replicator, &self.table);
        let scanned = retry_step("scan", failure, scan).await?;
        let scan_end = retry_step("scan", failure, || replicator.read_position()).await?;
        // Retried separately, so that a full store doesn't cost MySQL another scan.
        let scanned = tokio::sync::Mutex::new(scanned);
        let swap = retry_step("upload", failure, || self.upload_generation(&scanned)).await?;
        *self.result.lock() = Some((swap, scan_end));
        self.context.has_work.notify_one();
        Ok(())
    }

    async fn upload_generation(&self, scanned: &tokio::sync::Mutex<ScanResult>) -> Result<Swap> {
        let scanned = &mut *scanned.lock().await;
        run_blocking(|| self.scanner.apply_backlog(scanned));
        let forms = MainForms {
            snapshot: self.backing.needs_snapshot(self.scanner.kind),
            native: self.backing.is_native(),
        };
        let upload = upload_filters(&self.context.transfers, &scanned.filters, forms).await?;
        let now = clock::get_wall_time().as_secs();
        let generation = Generation {
            built_at: now,
            published_at: now,
            scanned: scanned.key_count,
            table_version: scanned.table_version,
            inherits_cache: self.scanner.inherits_cache,
            added: scanned.added_count,
            removed: scanned.removed_count,
            ..Generation::new(
                self.scanner.kind,
                self.backing,
                scanned.capacity,
                self.scanner.error_rate,
                upload.main,
            )
        };
        Ok(Swap::new(generation, upload))
    }
}

/// Retries `attempt` with backoff until it succeeds. Meanwhile `failure` has its last error or panic.
async fn retry_step<T, F: Future<Output = Result<T>>>(
    step_name: &str,
    failure: &Mutex<Option<String>>,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let catch_panic = || {
        AssertUnwindSafe(attempt())
            .catch_unwind()
            .map(|outcome| outcome.unwrap_or_else(|_| Err(anyhow!("it panicked"))))
    };
    let record_failure = |error: &anyhow::Error, _| {
        let message = format!("the {step_name} failed: {error:#}");
        warn_throttled!("a build will be retried: {message}");
        *failure.lock() = Some(message);
    };
    let outcome = catch_panic.retry(BACKOFF).notify(record_failure).await;
    *failure.lock() = None;
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_panic_is_reported_as_a_failure_until_an_attempt_succeeds() {
        let failure = Mutex::new(None::<String>);
        let attempt = || async { Ok(failure.lock().clone().expect("the first attempt panics")) };
        assert_eq!(retry_step("scan", &failure, attempt).await.unwrap(), "the scan failed: it panicked");
        assert_eq!(*failure.lock(), None);
    }
}
