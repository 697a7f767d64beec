//! Leader election, and running sessions while this origin is the leader.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::anyhow;
use futures_util::future::join;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use super::context::ReplicatorContext;
use super::ownership::{self, Ownership};
use super::recovery::{RecoveryMode, SessionError};
use super::session::Session;
use crate::model::check::CheckList;
use crate::model::resource_spec::ResourceSpec;
use crate::mysql::Source;
use crate::store::{Conflict, Connection, LOCK_TTL, NamespaceAccess, Store, StoreClient};
use crate::telemetry::logging::warn_throttled;

const RETRY_DELAY: Duration = Duration::from_millis(250);
/// Longer than any timeout by which a session can fail without ever having worked.
const MIN_HEALTHY_SESSION: Duration = Duration::from_secs(15);
const LOCK_RENEWAL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Replicator {
    context: Arc<ReplicatorContext>,
    client: StoreClient,
    ownership: tokio::sync::Mutex<Ownership>,
    is_leader: AtomicBool,
    failure: Mutex<Option<String>>,
}

impl Replicator {
    /// Tries to claim the store's namespace, which nothing in this process uses until that has succeeded.
    pub async fn new(source: Arc<dyn Source>, store: &Arc<Store>, resources: Vec<ResourceSpec>) -> Arc<Self> {
        let replicator = Self {
            context: Arc::new(ReplicatorContext::new(source.clone(), resources)),
            client: StoreClient::connect(store, LOCK_TTL).await,
            ownership: Ownership::new(source).into(),
            is_leader: AtomicBool::new(false),
            failure: Mutex::default(),
        };
        replicator.renew_claim().await;
        Arc::new(replicator)
    }

    pub fn is_leader(&self) -> bool {
        self.is_leader.load(Ordering::Relaxed)
    }

    /// Why this origin last lost the leadership or failed to gain it, unless there has been a leader since.
    pub fn get_last_failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    pub fn set_resources(&self, resources: Vec<ResourceSpec>) {
        self.context.resources.store(Arc::new(resources));
    }

    /// The receiver is notified of each commit that this process makes.
    pub fn subscribe_to_commits(&self) -> watch::Receiver<()> {
        self.context.commits.subscribe()
    }

    /// Takes part in the election until `stop`, and then releases the lock.
    pub async fn run(self: Arc<Self>, stop: CancellationToken) {
        stop.run_until_cancelled(join(self.run_election(), self.maintain_claim())).await;
        self.release_lock().await;
    }

    async fn maintain_claim(&self) {
        loop {
            sleep(ownership::RENEWAL_INTERVAL).await;
            self.renew_claim().await;
        }
    }

    /// Logs a failure, after which the access stays as it is.
    async fn renew_claim(&self) {
        match self.determine_access().await {
            Ok(access) => self.client.store.set_access(access),
            Err(error) => warn_throttled!("can't renew the claim on the store's namespace: {error:#}"),
        }
    }

    async fn determine_access(&self) -> anyhow::Result<NamespaceAccess> {
        let connection = self.client.get_unchecked_connection()?;
        // The store may have been down during the start-up checks.
        if self.client.store.has_access(NamespaceAccess::Unchecked) {
            let mut checks = CheckList::default();
            connection.run_checks(&mut checks).await;
            checks.ensure_no_fatal_fault()?;
        }
        let is_taken = self.ownership.lock().await.renew_claim(&*connection).await?;
        Ok(if is_taken { NamespaceAccess::Taken } else { NamespaceAccess::Owned })
    }

    async fn release_lock(&self) {
        if let Ok(connection) = self.client.get_unchecked_connection() {
            // The lock expires if this fails.
            connection.release_lock(self.context.id).await.ok();
        }
    }

    async fn run_election(self: &Arc<Self>) {
        let (mut mode, mut early_failure_count) = (RecoveryMode::ResumeAll, 0);
        loop {
            let started_at = Instant::now();
            let outcome = self.lead_if_elected(mode).await;
            *self.failure.lock() = outcome.as_ref().err().map(ToString::to_string);
            match outcome {
                // Another origin is the leader, and is responsible for the stored data.
                Ok(()) => {
                    mode = RecoveryMode::ResumeAll;
                    early_failure_count = 0;
                }
                Err(error) => {
                    warn_throttled!("the replicator stopped: {error}");
                    let has_committed = self.is_leader.swap(false, Ordering::Relaxed);
                    mode = mode.get_next_mode(&error, has_committed);
                    let is_early = started_at.elapsed() < MIN_HEALTHY_SESSION;
                    early_failure_count = if is_early { early_failure_count + 1 } else { 0 };
                }
            }
            // The fault may be this origin's own, so the others get time to take over.
            if early_failure_count >= 2 {
                self.release_lock().await;
                sleep(RETRY_DELAY).await;
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// Returns `Ok` at once if another origin has the lock. Otherwise it replicates until a failure.
    async fn lead_if_elected(self: &Arc<Self>, mode: RecoveryMode) -> Result<(), SessionError> {
        let connection = self.client.get_connection()?;
        if !connection.acquire_lock(self.context.id).await? {
            return Ok(());
        }
        // A task of its own, so that a panic in the binlog decoder ends only the session.
        let session =
            AbortOnDropHandle::new(tokio::spawn(self.clone().run_session(connection.clone(), mode)));
        let Err(error) = tokio::select! {
            outcome = session => outcome?,
            outcome = self.maintain_lock(&*connection) => outcome,
        };
        Err(error)
    }

    async fn run_session(
        self: Arc<Self>,
        connection: Arc<dyn Connection>,
        mode: RecoveryMode,
    ) -> Result<!, SessionError> {
        let session = Session::start(self.context.clone(), connection, mode).await?;
        self.is_leader.store(true, Ordering::Relaxed);
        *self.failure.lock() = None;
        info!("this origin is now the leader");
        session.run().await
    }

    async fn maintain_lock(&self, connection: &dyn Connection) -> Result<!, SessionError> {
        loop {
            tokio::select! {
                () = sleep(LOCK_RENEWAL_INTERVAL) => {}
                () = connection.wait_until_closed() => return Err(anyhow!("the connection to the store closed").into()),
            }
            self.client.store.ensure_namespace_owned().map_err(anyhow::Error::from)?;
            if !connection.acquire_lock(self.context.id).await? {
                return Err(Conflict::LockLost.into());
            }
        }
    }
}
