//! What Nullgate requires of a Redis.
//!
//! A Redis that is sharded behind one address is refused: a shard could fail over undetected, and restore the
//! sentinel of a row that exists.

use anyhow::{Context, Result, bail};
use redis::{InfoDict, Script, cmd};

use super::connection_set::ConnectionSet;

pub async fn check_scripts(redis: &ConnectionSet) -> Result<()> {
    let outcome = redis.run_script(&Script::new("return 1").prepare_invoke()).await;
    outcome.context("Redis refuses a script without keys, as serverless ones that hide their shards do")
}

/// No policy can cause a wrong answer. Those that fail this check cost rebuilds, or stop the caching of rows.
pub async fn check_eviction_policy(redis: &ConnectionSet) -> Result<()> {
    for info in redis.run_on_each_primary::<InfoDict>(cmd("INFO").arg("memory")).await? {
        let policy: String = info.get("maxmemory_policy").unwrap_or_default();
        let consequence = match policy.as_str() {
            "noeviction" if info.get("maxmemory") != Some(0_u64) => "stops caching rows once memory is full",
            _ if policy.starts_with("allkeys") => "can evict the filter, which then has to be rebuilt",
            "volatile-ttl" => "evicts the leader's lock first",
            _ => continue,
        };
        bail!(
            "Redis's policy {policy} {consequence}. Choose volatile-lru in a managed service's settings, or run:\n  \
             CONFIG SET maxmemory-policy volatile-lru"
        );
    }
    Ok(())
}
