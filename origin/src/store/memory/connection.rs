//! The in-memory store is its own connection, which never closes.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use nullgate_shared::journal::Id;

use super::data::MemoryStore;
use crate::model::check::CheckList;
use crate::store::contract::{Connection, Connector};

#[async_trait]
impl Connector for MemoryStore {
    async fn connect(self: Arc<Self>, _timeout: Duration) -> Result<Arc<dyn Connection>> {
        Ok(self)
    }
}

#[async_trait]
impl Connection for MemoryStore {
    fn get_store_id(&self) -> Id {
        self.0.id
    }

    async fn open_dedicated_connection(&self, _timeout: Duration) -> Result<Arc<dyn Connection>> {
        Ok(Arc::new(self.clone()))
    }

    fn is_closed(&self) -> bool {
        false
    }

    async fn wait_until_closed(&self) {
        pending().await
    }

    async fn monitor_health(&self) {
        pending().await
    }

    async fn run_checks(&self, _: &mut CheckList) {}
}
