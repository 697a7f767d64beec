//! With the in-memory store, an origin that has writable resources must be the database's only one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use backon::{ConstantBuilder, Retryable};
use tokio::sync::Mutex;
use tokio::time::sleep;

use crate::mysql::OriginLock;
use crate::telemetry::logging::warn_throttled;

/// MySQL takes a moment to free the locks of an origin that has just stopped.
const BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(200)).with_max_times(10).with_jitter();
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error(
    "another origin serves this database from its own in-memory store, and one of the two has writable \
     resources, so a write through one would not be read at once through the other. Set `redis_url` on both, \
     or stop one; the lock of a crashed host expires after 30 s"
)]
pub struct OriginConflict;

pub struct Exclusion {
    lock: OriginLock,
    /// `None` until the first acquisition. Locked during each one, so that a renewal doesn't undo a reload.
    is_writable: Mutex<Option<bool>>,
    /// Another origin may start while this one has no connection, and so no lock.
    has_conflict: AtomicBool,
}

impl Exclusion {
    pub async fn acquire(lock: OriginLock, is_writable: bool) -> Result<Arc<Self>> {
        let exclusion = Self { lock, is_writable: Mutex::new(None), has_conflict: AtomicBool::new(false) };
        exclusion.set_writable(is_writable).await?;
        Ok(Arc::new(exclusion))
    }

    /// Fails, and keeps the previous mode, if another origin conflicts with the new one.
    pub async fn set_writable(&self, is_writable: bool) -> Result<()> {
        let mut mode = self.is_writable.lock().await;
        let previous = *mode;
        let try_change = async || {
            let outcome = self.acquire_once(is_writable).await;
            // Otherwise these attempts would look like a lasting conflict to the other origin.
            match previous {
                _ if outcome.is_ok() => {}
                Some(was_writable) => drop(self.lock.try_acquire(was_writable).await),
                None => drop(self.lock.release().await),
            }
            outcome
        };
        try_change.retry(BACKOFF).await?;
        *mode = Some(is_writable);
        Ok(())
    }

    /// Keeps the lock's connection alive, and acquires the lock again after MySQL restarts.
    pub async fn maintain_lock(self: Arc<Self>) {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            let mode = self.is_writable.lock().await;
            let renew = || self.acquire_once(*mode == Some(true));
            match renew.retry(BACKOFF).when(|error| error.is::<OriginConflict>()).await {
                Ok(()) => self.has_conflict.store(false, Ordering::Relaxed),
                Err(error) if error.is::<OriginConflict>() => {
                    self.has_conflict.store(true, Ordering::Relaxed)
                }
                Err(error) => warn_throttled!("can't renew this origin's lock in MySQL: {error:#}"),
            }
        }
    }

    /// Fails if the last renewal found a conflict.
    pub fn ensure_no_conflict(&self) -> Result<(), OriginConflict> {
        if self.has_conflict.load(Ordering::Relaxed) { Err(OriginConflict) } else { Ok(()) }
    }

    async fn acquire_once(&self, is_writable: bool) -> Result<()> {
        ensure!(self.lock.try_acquire(is_writable).await?, OriginConflict);
        Ok(())
    }
}
