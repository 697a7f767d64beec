//! The keys of an upload, which expire unless a commit installs them. Large strings are written in chunks, so
//! that Redis is never blocked for long.

use std::sync::Arc;

use anyhow::{Result, ensure};
use redis::cmd;

use super::connection_set::{ConnectionSet, StringTooLong};
use super::out_of_memory::run_even_if_full;
use crate::base::id;

pub const CHUNK_BYTES: usize = 1 << 20;
/// Long enough for the largest upload, and short enough that a crashed leader's is soon freed.
pub const TTL_SECONDS: u64 = 300;

/// A key that is deleted when this is dropped, unless a commit has renamed it.
pub struct StagingKey {
    redis: Arc<ConnectionSet>,
    pub name: String,
}

pub struct StagedGeneration {
    pub main_parts: Vec<StagingKey>,
    pub compact_parts: Vec<StagingKey>,
    pub filter: Option<StagingKey>,
    /// It exists only after a commit has appended an entry.
    pub journal: StagingKey,
}

impl StagingKey {
    /// Chooses a name, and writes nothing.
    pub fn new(redis: &Arc<ConnectionSet>) -> Self {
        Self { redis: redis.clone(), name: redis.names().staging(id::generate_random()) }
    }

    /// Sets the TTL of the existing key to [`TTL_SECONDS`].
    pub async fn set_ttl(&self) -> Result<()> {
        self.redis.run_command(cmd("EXPIRE").arg(&self.name).arg(TTL_SECONDS)).await
    }

    async fn create_string(redis: &Arc<ConnectionSet>, bytes: &[u8]) -> Result<Self> {
        let (key, last_index) = (Self::new(redis), bytes.len() - 1);
        // The last byte is written first, since Redis overallocates a string that grows.
        run_even_if_full(redis, "SETRANGE", &key.name, (last_index, &bytes[last_index..])).await?;
        key.set_ttl().await?;
        for (index, chunk) in bytes.chunks(CHUNK_BYTES).enumerate() {
            run_even_if_full(redis, "SETRANGE", &key.name, (index * CHUNK_BYTES, chunk)).await?;
        }
        // A key that was evicted meanwhile has been recreated with leading zeros, and no TTL.
        let ttl: i64 = redis.run_command(cmd("TTL").arg(&key.name)).await?;
        ensure!(ttl > 0, "Redis evicted an upload; it needs more memory");
        Ok(key)
    }
}

impl Drop for StagingKey {
    fn drop(&mut self) {
        let (redis, unlink) = (self.redis.clone(), cmd("UNLINK").arg(&self.name).take());
        tokio::spawn(async move { redis.run_command::<()>(&unlink).await });
    }
}

/// Stores `bytes` in strings of at most `max_part_bytes`, or in shorter ones if Redis refuses that length.
pub async fn upload_parts(
    redis: &Arc<ConnectionSet>,
    mut bytes: &[u8],
    mut max_part_bytes: usize,
) -> Result<Vec<StagingKey>> {
    let mut parts = Vec::new();
    while !bytes.is_empty() {
        let (part, rest) = bytes.split_at(max_part_bytes.min(bytes.len()));
        match StagingKey::create_string(redis, part).await {
            Err(error) if error.is::<StringTooLong>() && max_part_bytes > CHUNK_BYTES => {
                max_part_bytes = max_part_bytes.div_ceil(2);
            }
            key => {
                parts.push(key?);
                bytes = rest;
            }
        }
    }
    Ok(parts)
}
