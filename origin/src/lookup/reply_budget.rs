//! The limit on the bytes of in-flight replies from the store. A reply's size is known only once it is in memory,
//! so each counts as its maximum possible size.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

/// Smaller replies aren't counted, so that narrow tables never queue behind wide ones.
const MIN_COUNTED_BYTES: usize = 1 << 20;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct ReplyBudget {
    pub capacity_bytes: usize,
    available: Semaphore,
}

impl ReplyBudget {
    pub fn new(bytes: usize) -> Self {
        let bytes = bytes.min(u32::MAX as usize);
        Self { capacity_bytes: bytes, available: Semaphore::new(bytes) }
    }

    /// Waits until `bytes` of the budget are available. A request for more than the capacity reserves all of it.
    /// Returns `None` if `bytes` is too small to count, and fails after `QUEUE_TIMEOUT`.
    pub async fn reserve_bytes(&self, bytes: usize) -> Result<Option<SemaphorePermit<'_>>> {
        if bytes < MIN_COUNTED_BYTES {
            return Ok(None);
        }
        let permit =
            timeout(QUEUE_TIMEOUT, self.available.acquire_many(bytes.min(self.capacity_bytes) as u32)).await;
        Ok(Some(permit.context("too many reads of large rows are waiting for the store")??))
    }
}
