//! [`ConnectionSet`] as a store's connection.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use nullgate_shared::journal::Id;

use super::checks::{check_eviction_policy, check_scripts};
use super::connection_set::ConnectionSet;
use super::topology::Endpoint;
use crate::model::check::CheckList;
use crate::store::contract::{Connection, Connector};

/// How soon a failover is detected when it closes no connection.
const TOPOLOGY_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[async_trait]
impl Connector for Endpoint {
    async fn connect(self: Arc<Self>, timeout: Duration) -> Result<Arc<dyn Connection>> {
        Ok(Arc::new(ConnectionSet::open(self, timeout).await?))
    }
}

#[async_trait]
impl Connection for ConnectionSet {
    fn get_store_id(&self) -> Id {
        self.store_id
    }

    async fn open_dedicated_connection(&self, timeout: Duration) -> Result<Arc<dyn Connection>> {
        let other = Self::open(self.endpoint.clone(), timeout).await?;
        ensure!(other.store_id == self.store_id, "Redis restarted or failed over");
        Ok(Arc::new(other))
    }

    fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    async fn wait_until_closed(&self) {
        self.closed.cancelled().await;
    }

    async fn monitor_health(&self) {
        self.closed.run_until_cancelled(self.wait_for_topology_change(TOPOLOGY_POLL_INTERVAL)).await;
        self.closed.cancel();
    }

    async fn run_checks(&self, checks: &mut CheckList) {
        checks.record_required("Redis scripts", check_scripts(self).await);
        checks.record_recommended("Redis eviction policy", check_eviction_policy(self).await);
    }
}
