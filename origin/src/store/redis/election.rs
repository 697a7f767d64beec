//! The leader's lock, and the deployments' claims on the namespace.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use nullgate_shared::journal::Id;
use redis::{Script, cmd};

use super::connection_set::ConnectionSet;
use super::out_of_memory::run_even_if_full;
use crate::model::claim::Claim;
use crate::store::contract::{Election, LOCK_TTL};

fn format_claim_field(claim: &Claim) -> String {
    format!("{}@{}", claim.source.location, claim.source.started_at)
}

impl ConnectionSet {
    /// A `ttl` of zero releases the lock. Returns whether `leader` had or got it.
    async fn set_lock_ttl(&self, leader: Id, ttl: Duration) -> Result<bool> {
        static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/lock.lua")));
        self.run_script(SCRIPT.key(self.names().lock()).arg(leader.to_string()).arg(ttl.as_millis() as u64))
            .await
    }
}

#[async_trait]
impl Election for ConnectionSet {
    async fn acquire_lock(&self, leader: Id) -> Result<bool> {
        self.set_lock_ttl(leader, LOCK_TTL).await
    }

    async fn release_lock(&self, leader: Id) -> Result<()> {
        self.set_lock_ttl(leader, Duration::ZERO).await.map(drop)
    }

    async fn read_claims(&self) -> Result<(Vec<Claim>, Duration)> {
        let (key, mut pipelines) = (self.names().claims(), self.start_pipelines());
        pipelines.push(&key, cmd("HVALS").arg(&key).take());
        pipelines.push(&key, cmd("TIME"));
        let (stored, (seconds, microseconds)): (Vec<String>, (u64, u64)) =
            redis::from_redis_value(redis::Value::Array(pipelines.send().await?))?;
        let claims = stored.iter().filter_map(|json| serde_json::from_str(json).ok()).collect();
        Ok((claims, Duration::from_secs(seconds) + Duration::from_micros(microseconds)))
    }

    async fn write_claim(&self, claim: &Claim) -> Result<()> {
        let field_and_value = (format_claim_field(claim), serde_json::to_string(claim)?);
        run_even_if_full(self, "HSET", &self.names().claims(), field_and_value).await
    }

    async fn delete_claim(&self, claim: &Claim) -> Result<()> {
        self.run_command(cmd("HDEL").arg(self.names().claims()).arg(format_claim_field(claim))).await
    }
}
