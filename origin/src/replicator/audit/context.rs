//! What the audits of all resources share: the session's progress, and the rate limit on passes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use super::handle::Inconclusive;
use crate::model::state::ResourceState;
use crate::mysql::binlog::BinlogMark;
use crate::replicator::context::SessionContext;

const BARRIER_TIMEOUT: Duration = Duration::from_secs(5);

/// What the session has committed.
#[derive(Default)]
pub struct Committed {
    pub resources: BTreeMap<String, ResourceState>,
    /// The resources reflect every transaction before this.
    pub drained_mark: Option<BinlogMark>,
}

pub(super) struct AuditContext {
    pub session: SessionContext,
    committed: watch::Receiver<Arc<Committed>>,
    next_page_at: Mutex<Instant>,
}

impl AuditContext {
    pub fn new(session: SessionContext, committed: watch::Receiver<Arc<Committed>>) -> Self {
        Self { session, committed, next_page_at: Mutex::new(Instant::now()) }
    }

    pub fn get_committed(&self) -> Arc<Committed> {
        self.committed.borrow().clone()
    }

    pub async fn wait_for_commit(&self, is_reached: impl Fn(&Committed) -> bool) -> Result<()> {
        self.committed.clone().wait_for(|committed| is_reached(committed)).await?;
        Ok(())
    }

    /// Waits until the session has applied every commit that a read before this call can have seen. That
    /// takes the end of the binlog, since a commit can be visible before the server's position includes it.
    /// Fails with [`Inconclusive`] after `BARRIER_TIMEOUT`.
    pub async fn wait_for_barrier(&self) -> Result<()> {
        let position = self.session.replicator.read_position().await?;
        let is_reached = |committed: &Committed| {
            committed.drained_mark.as_ref().is_some_and(|mark| mark.has_reached_end_of(&position))
        };
        timeout(BARRIER_TIMEOUT, self.wait_for_commit(is_reached)).await.context(Inconclusive)?
    }

    /// Reserves the next `duration` of the one schedule that all paced passes share, and waits for its end.
    pub async fn wait_for_page_interval(&self, duration: Duration) {
        let end = {
            let mut next_page_at = self.next_page_at.lock();
            // The page itself counts towards its interval.
            *next_page_at = (*next_page_at + duration).max(Instant::now() + duration / 2);
            *next_page_at
        };
        sleep_until(end).await;
    }
}
