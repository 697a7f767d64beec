//! Writing to a Redis that is at its `maxmemory`.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use redis::{InfoDict, Script, ToRedisArgs, Value, cmd};

use super::connection_set::{ConnectionSet, OutOfMemory};
use crate::telemetry::logging::warn_throttled;

const SCAN_COUNT: usize = 1_000;

#[derive(Debug, thiserror::Error)]
#[error(
    "the filter needs {needed_bytes} bytes in Redis, where at most {available_bytes} can be freed; \
     raise its `maxmemory`, or the resource's `error_rate`"
)]
struct InsufficientMemory {
    needed_bytes: u64,
    available_bytes: u64,
}

/// Runs the command `name` on `key`, one of the leader's. It must add only a few bytes, or reserved ones.
pub async fn run_even_if_full(
    redis: &ConnectionSet,
    name: &str,
    key: &str,
    arguments: impl ToRedisArgs,
) -> Result<()> {
    static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/even_if_full.lua")));
    match redis.run_command(cmd(name).arg(key).arg(&arguments)).await {
        Err(error) if error.is::<OutOfMemory>() => {
            redis
                .run_script(SCRIPT.key(redis.names().state()).key(key).arg(name).arg(key).arg(arguments))
                .await
        }
        outcome => outcome,
    }
}

/// Makes sure that the leader's primary can take `content_bytes` more. If evicting can't free that much, it fails
/// and evicts nothing, since Redis would otherwise evict every cached row, and then the leader's lock.
pub async fn reserve_memory(redis: &ConnectionSet, content_bytes: usize) -> Result<()> {
    // Redis's allocator rounds a size up by as much as a quarter.
    let needed_bytes = (content_bytes + content_bytes / 4) as u64;
    let memory = MemoryInfo::read(redis).await?;
    if memory.limit == 0 || memory.used + needed_bytes <= memory.limit {
        return Ok(());
    }
    let evictable = sample_evictable_keys(redis, &memory.policy).await?;
    let available_bytes = (memory.limit + evictable.total_bytes).saturating_sub(memory.used);
    ensure!(needed_bytes <= available_bytes, InsufficientMemory { needed_bytes, available_bytes });
    if memory.policy == "noeviction" {
        let missing_bytes = memory.used + needed_bytes - memory.limit;
        evict_rows(redis, missing_bytes.div_ceil(evictable.mean_bytes.max(1))).await?;
    }
    Ok(())
}

struct MemoryInfo {
    used: u64,
    /// 0 if there is none.
    limit: u64,
    policy: String,
}

impl MemoryInfo {
    async fn read(redis: &ConnectionSet) -> Result<Self> {
        let info: InfoDict = redis.run_command(cmd("INFO").arg("memory")).await?;
        let [used, limit] = ["used_memory", "maxmemory"].map(|field| info.get(field).unwrap_or(0));
        Ok(Self { used, limit, policy: info.get("maxmemory_policy").unwrap_or_default() })
    }
}

/// Estimates for the keys that can be evicted.
struct EvictableKeys {
    total_bytes: u64,
    mean_bytes: u64,
}

/// Under `noeviction` only cached rows count, and under another `policy` all that it evicts but the leader's keys.
async fn sample_evictable_keys(redis: &ConnectionSet, policy: &str) -> Result<EvictableKeys> {
    // The order is by hash, so the first page is a random sample.
    let (_, sample): (u64, Vec<Vec<u8>>) =
        redis.run_command(cmd("SCAN").arg(0).arg(("COUNT", SCAN_COUNT))).await?;
    let (leader_key, mut pipelines) = (redis.names().state(), redis.start_pipelines());
    for key in &sample {
        pipelines.push(&leader_key, cmd("PTTL").arg(key).take());
        pipelines.push(&leader_key, cmd("MEMORY").arg("USAGE").arg(key).take());
    }
    let replies: Vec<(i64, Option<u64>)> = redis::from_redis_value(Value::Array(pipelines.send().await?))?;
    let is_evictable = |key: &str, ttl: i64| match policy {
        "noeviction" => redis.names().parse_row(key).is_some(),
        _ => !redis.names().is_leader_key(key) && (ttl > 0 || policy.starts_with("allkeys")),
    };
    let sizes: Vec<_> = sample
        .iter()
        .zip(replies)
        .filter_map(|(key, (ttl, size))| size.filter(|_| is_evictable(&String::from_utf8_lossy(key), ttl)))
        .collect();
    let (sampled_bytes, key_count): (u64, u64) =
        (sizes.iter().sum(), redis.run_command(&cmd("DBSIZE")).await?);
    Ok(EvictableKeys {
        total_bytes: sampled_bytes * key_count / sample.len().max(1) as u64,
        mean_bytes: sampled_bytes / sizes.len().max(1) as u64,
    })
}

/// Deletes about `row_count` cached rows. It doesn't wait for free memory, since origins keep caching rows.
async fn evict_rows(redis: &ConnectionSet, row_count: u64) -> Result<()> {
    warn_throttled!("Redis is full, so cached rows are evicted for a filter");
    let (pattern, mut cursor, mut deleted_count) = (redis.names().build_namespace_row_pattern(), 0_u64, 0);
    loop {
        let scan = cmd("SCAN").arg(cursor).arg(("MATCH", &pattern, "COUNT", SCAN_COUNT)).take();
        let (next_cursor, names): (u64, Vec<String>) = redis.run_command(&scan).await?;
        let names = &names[..names.len().min((row_count - deleted_count) as usize)];
        redis.delete_keys(names).await?;
        cursor = next_cursor;
        deleted_count += names.len() as u64;
        if cursor == 0 || deleted_count == row_count {
            return Ok(());
        }
    }
}
