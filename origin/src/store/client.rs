//! The configured store, and clients that reconnect to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwapOption;
use serde::{Deserialize, Serialize};
use strum::Display;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::contract::{Connection, Connector};
use super::memory::MemoryStore;
use super::redis::Endpoint;
use crate::config::Config;
use crate::telemetry::logging::warn_throttled;

const RECONNECT_DELAY: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoreKind {
    #[default]
    Redis,
    /// Private to this process.
    #[strum(to_string = "in-memory")]
    Memory,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "origins that read from another MySQL database were first to use the Redis namespace `{0}`, so this deployment \
     has no filter and no cache. Set `redis_namespace` to a name of its own. After a MySQL failover this ends within 10 s"
)]
pub struct NamespaceTaken(String);

/// Whether this process may use the namespace. Unless it may, it uses only the claims.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NamespaceAccess {
    /// The store has not been reached yet.
    Unchecked,
    Owned,
    /// Another deployment owns it.
    Taken,
}

pub struct Store {
    pub kind: StoreKind,
    connector: Arc<dyn Connector>,
    namespace: String,
    /// A [`NamespaceAccess`].
    access: AtomicU8,
}

impl Store {
    /// Redis if `config` names one, and otherwise a new in-memory store. It opens no connection.
    pub fn new(config: &Config, default_namespace: &str) -> Result<Arc<Self>> {
        let namespace =
            config.redis_namespace.as_deref().filter(|name| !name.is_empty()).unwrap_or(default_namespace);
        let (kind, connector): (_, Arc<dyn Connector>) = match &config.redis_url {
            Some(url) => {
                (StoreKind::Redis, Arc::new(Endpoint::new(url, config.redis_sentinel.as_ref(), namespace)?))
            }
            None => (StoreKind::Memory, Arc::new(MemoryStore::new(config.max_cache_bytes.0))),
        };
        Ok(Arc::new(Self {
            kind,
            connector,
            namespace: namespace.to_owned(),
            access: AtomicU8::new(NamespaceAccess::Unchecked as u8),
        }))
    }

    /// Opens one connection, on which each operation fails after `timeout`.
    pub async fn connect(&self, timeout: Duration) -> Result<Arc<dyn Connection>> {
        self.connector.clone().connect(timeout).await
    }

    pub fn set_access(&self, access: NamespaceAccess) {
        self.access.store(access as u8, Ordering::Relaxed);
    }

    pub fn has_access(&self, access: NamespaceAccess) -> bool {
        self.access.load(Ordering::Relaxed) == access as u8
    }

    /// Fails while another deployment owns the namespace.
    pub fn ensure_namespace_owned(&self) -> Result<(), NamespaceTaken> {
        if self.has_access(NamespaceAccess::Taken) { Err(self.describe_namespace_conflict()) } else { Ok(()) }
    }

    pub fn describe_namespace_conflict(&self) -> NamespaceTaken {
        NamespaceTaken(self.namespace.clone())
    }
}

type CurrentConnection = ArcSwapOption<Arc<dyn Connection>>;

/// A connection that is replaced in the background when it closes. Meanwhile callers fail at once.
pub struct StoreClient {
    pub store: Arc<Store>,
    current: Arc<CurrentConnection>,
    _task: AbortOnDropHandle<()>,
}

impl StoreClient {
    /// Returns after one attempt to connect, even if that fails. Each operation will fail after `timeout`.
    pub async fn connect(store: &Arc<Store>, timeout: Duration) -> Self {
        let current = Arc::new(CurrentConnection::empty());
        replace_connection(&current, store, timeout).await;
        let task = tokio::spawn(reconnect_when_closed(current.clone(), store.clone(), timeout));
        Self { store: store.clone(), current, _task: AbortOnDropHandle::new(task) }
    }

    /// Fails while the store is unreachable, or this deployment is not known to own the namespace.
    pub fn get_connection(&self) -> Result<Arc<dyn Connection>> {
        self.store.ensure_namespace_owned()?;
        let connection = self.get_unchecked_connection()?;
        ensure!(self.store.has_access(NamespaceAccess::Owned), "the store's namespace is not claimed yet");
        Ok(connection)
    }

    /// Ignores who owns the namespace. For the claims, and for releasing the lock.
    pub fn get_unchecked_connection(&self) -> Result<Arc<dyn Connection>> {
        let connection = self.current.load().as_deref().filter(|connection| !connection.is_closed()).cloned();
        connection.with_context(|| format!("{} is unreachable", self.store.kind))
    }
}

async fn reconnect_when_closed(current: Arc<CurrentConnection>, store: Arc<Store>, timeout: Duration) {
    loop {
        if let Some(connection) = current.load_full() {
            connection.monitor_health().await;
        }
        replace_connection(&current, &store, timeout).await;
        sleep(RECONNECT_DELAY).await;
    }
}

/// Logs a failure, and then leaves `current` as it is.
async fn replace_connection(current: &CurrentConnection, store: &Store, timeout: Duration) {
    match store.connect(timeout).await {
        Ok(connection) => current.store(Some(Arc::new(connection))),
        Err(error) => warn_throttled!("{error:#}"),
    }
}
