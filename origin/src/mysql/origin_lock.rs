//! Prevents an origin with writable resources from running concurrently with another, when each has an
//! in-memory store.
//! Neither would wait for the other's cache to reflect a write.
//!
//! Each such origin holds one of the database's slot locks, and one that writes also holds the writer lock.
//! An origin takes its own locks before it reads the others', so of two that start together, one sees the other.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use super::endpoint::Endpoint;
use super::pool::Pool;
use crate::base::id;

const SLOT_COUNT: usize = 64;
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// MySQL frees the locks of a host that has crashed after this long without a statement.
const IDLE_TIMEOUT_SECONDS: u32 = 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum LockOwner {
    Unlocked,
    ThisOrigin,
    OtherOrigin,
}

pub struct OriginLock {
    /// Has one connection, since the locks belong to a session.
    pool: Pool,
    /// The writer lock's name, and then the slots'. Names are global to the server.
    names: Vec<String>,
}

impl OriginLock {
    pub(super) fn new(endpoint: &Endpoint) -> Self {
        let database = id::compute_fingerprint(&endpoint.database);
        let names = Vec::from_fn(SLOT_COUNT + 1, |index| format!("nullgate:{database}:{index}"));
        Self { pool: endpoint.create_pool(1, QUERY_TIMEOUT), names }
    }

    /// Acquires or renews the locks that `is_writable` needs. Returns `false` if another origin conflicts.
    pub async fn try_acquire(&self, is_writable: bool) -> Result<bool> {
        let acquire = self.pool.run(async |connection| {
            let sql = &mut connection.sql;
            let (writer, slots) = self.read_owners(sql).await?;
            if !slots.contains(&LockOwner::ThisOrigin) {
                let free_index = slots.iter().position(|owner| *owner == LockOwner::Unlocked);
                let free_index = free_index
                    .with_context(|| format!("{SLOT_COUNT} origins already run without `redis_url`"))?;
                let slot = &self.names[free_index + 1];
                sql.execute(AssertSqlSafe(format!(
                    "SET wait_timeout = {IDLE_TIMEOUT_SECONDS}; DO GET_LOCK('{slot}', 0)"
                )))
                .await?;
            }
            let writer_lock = &self.names[0];
            if is_writable && writer == LockOwner::Unlocked {
                sql.execute(AssertSqlSafe(format!("DO GET_LOCK('{writer_lock}', 0)"))).await?;
            } else if !is_writable && writer == LockOwner::ThisOrigin {
                sql.execute(AssertSqlSafe(format!("DO RELEASE_LOCK('{writer_lock}')"))).await?;
            }
            self.read_owners(sql).await
        });
        let (writer, slots) = acquire.await?;
        ensure!(slots.contains(&LockOwner::ThisOrigin), "another origin took the same slot lock");
        Ok(writer != LockOwner::OtherOrigin
            && !(is_writable && (writer == LockOwner::Unlocked || slots.contains(&LockOwner::OtherOrigin))))
    }

    pub async fn release(&self) -> Result<()> {
        self.pool
            .run(async |connection| Ok(connection.sql.execute("DO RELEASE_ALL_LOCKS()").await.map(drop)?))
            .await
    }

    /// Reads the owner of the writer lock and of each slot lock.
    async fn read_owners(&self, sql: &mut MySqlConnection) -> Result<(LockOwner, Vec<LockOwner>)> {
        let expressions: Vec<_> = self
            .names
            .iter()
            .map(|name| format!("COALESCE(IS_USED_LOCK('{name}') = CONNECTION_ID(), '-')"))
            .collect();
        let statement = AssertSqlSafe(format!("SELECT CAST(CONCAT({}) AS CHAR)", expressions.join(", ")));
        let flags: String = sqlx::query_scalar(statement).fetch_one(sql).await?;
        let mut owners = flags.chars().map(|flag| match flag {
            '-' => LockOwner::Unlocked,
            '1' => LockOwner::ThisOrigin,
            _ => LockOwner::OtherOrigin,
        });
        let writer = owners.next().context("MySQL returned no lock owners")?;
        Ok((writer, owners.collect()))
    }
}
