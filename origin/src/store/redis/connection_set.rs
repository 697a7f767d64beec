//! One connection to each Redis primary, and the identity of the servers that they reach.
//!
//! The client library's cluster and reconnecting connections switch servers silently. After a restore or a
//! failover a server may have invalidated rows, so here any switch closes the set, and the next has another id.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use nullgate_shared::journal::Id;
use parking_lot::{Mutex, RwLock};
use redis::aio::MultiplexedConnection;
use redis::{
    Cmd, ErrorKind, FromRedisValue, InfoDict, Pipeline, RedisResult, ScriptInvocation, ServerErrorKind,
    Value, cmd,
};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::layout::KeyNames;
use super::state::{LastWrite, StateReader};
use super::topology::{Discovery, Endpoint, Topology};
use crate::base::id;
use crate::model::resource_spec::ResourceSpec;
use crate::store::contract::Unreachable;

const SLOT_COUNT: u16 = 16_384;
/// The most keys in one command to a server that is not a cluster.
const KEYS_PER_COMMAND: usize = 1_000;

#[derive(Debug, thiserror::Error)]
#[error("Redis is at its `maxmemory`")]
pub struct OutOfMemory;

#[derive(Debug, thiserror::Error)]
#[error("the value exceeds Redis's `proto-max-bulk-len`")]
pub struct StringTooLong;

/// The announced resources as last read.
pub struct Announcements {
    pub specs: Vec<ResourceSpec>,
    /// Including those that `specs` omits.
    pub count: usize,
    pub read_at: Instant,
}

pub struct ConnectionSet {
    /// A fingerprint of the `run_id` of every primary.
    pub store_id: Id,
    pub endpoint: Arc<Endpoint>,
    pub closed: CancellationToken,
    pub state_reader: Mutex<StateReader>,
    pub last_write: Mutex<Option<LastWrite>>,
    /// The epoch fields whose shapes were last seen to have separate key names.
    pub separate_shapes: RwLock<HashSet<String>>,
    pub announcements: Mutex<Option<Announcements>>,
    /// Locked for each upload, so that two don't count on the same free memory.
    pub upload_lock: tokio::sync::Mutex<()>,
    topology: Topology,
    discovery: tokio::sync::Mutex<Discovery>,
    primaries: Vec<MultiplexedConnection>,
    /// The index of the primary that has the leader's keys, which all share one slot.
    leader_primary: usize,
}

/// Commands for several slots, sent as one pipeline per primary.
pub struct Pipelines<'a> {
    redis: &'a ConnectionSet,
    pipelines: Vec<Pipeline>,
    /// The primary of each command, in order.
    routes: Vec<usize>,
}

impl ConnectionSet {
    /// Each command will fail after `timeout`.
    pub async fn open(endpoint: Arc<Endpoint>, timeout: Duration) -> Result<Self> {
        let (discovery, topology) = endpoint.discover_topology().await?;
        let connecting = topology.primaries.iter().map(|address| endpoint.connect_to_node(address, timeout));
        let primaries = try_join_all(connecting).await?;
        Ok(Self {
            store_id: read_store_id(&primaries).await?,
            leader_primary: find_primary(&topology, &endpoint.names.state()),
            endpoint,
            closed: CancellationToken::new(),
            state_reader: Mutex::default(),
            last_write: Mutex::default(),
            separate_shapes: RwLock::default(),
            announcements: Mutex::default(),
            upload_lock: tokio::sync::Mutex::default(),
            topology,
            discovery: discovery.into(),
            primaries,
        })
    }

    pub fn names(&self) -> &KeyNames {
        &self.endpoint.names
    }

    /// Runs a command on the leader's keys.
    pub async fn run_command<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.run_on_primary(self.leader_primary, command).await
    }

    pub async fn run_on_primary<T: FromRedisValue>(&self, index: usize, command: &Cmd) -> Result<T> {
        self.check_reply(command.query_async(&mut self.primaries[index].clone()).await)
    }

    pub async fn run_on_each_primary<T: FromRedisValue>(&self, command: &Cmd) -> Result<Vec<T>> {
        try_join_all((0..self.primaries.len()).map(|index| self.run_on_primary(index, command))).await
    }

    pub fn count_primaries(&self) -> usize {
        self.primaries.len()
    }

    /// Runs a script on the leader's keys. Its text is sent only if Redis lacks it.
    pub async fn run_script<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> Result<T> {
        self.check_reply(script.invoke_async(&mut self.primaries[self.leader_primary].clone()).await)
    }

    /// Deletes keys of any slots.
    pub async fn delete_keys(&self, names: &[String]) -> Result<()> {
        let mut pipelines = self.start_pipelines();
        for chunk in self.chunk_keys(names) {
            pipelines.push(&chunk[0], cmd("DEL").arg(chunk).take());
        }
        pipelines.send().await.map(drop)
    }

    pub fn start_pipelines(&self) -> Pipelines<'_> {
        Pipelines { redis: self, pipelines: vec![Pipeline::new(); self.primaries.len()], routes: Vec::new() }
    }

    /// Splits `items`, which each name one key, into chunks that one command may name together.
    pub fn chunk_keys<'a, T>(&self, items: &'a [T]) -> std::slice::Chunks<'a, T> {
        items.chunks(if self.topology.slots.is_empty() { KEYS_PER_COMMAND } else { 1 })
    }

    /// Returns once a primary is unreachable, restarted or demoted. It polls every `interval`.
    pub async fn wait_for_topology_change(&self, interval: Duration) {
        loop {
            tokio::time::sleep(interval).await;
            let topology = self.endpoint.query_topology(&mut *self.discovery.lock().await).await;
            let is_same_run = read_store_id(&self.primaries).await.is_ok_and(|id| id == self.store_id);
            if !is_same_run || !topology.is_ok_and(|topology| topology == self.topology) {
                return;
            }
        }
    }

    /// Converts the error, and closes the set unless only the command itself is at fault.
    fn check_reply<T>(&self, reply: RedisResult<T>) -> Result<T> {
        let is_command_error = |kind| {
            use ServerErrorKind::{NoPerm, ResponseError};
            matches!(
                kind,
                ErrorKind::Extension
                    | ErrorKind::UnexpectedReturnType
                    | ErrorKind::Server(ResponseError | NoPerm)
            )
        };
        if reply.as_ref().is_err_and(|error| !is_command_error(error.kind())) {
            self.closed.cancel();
        }
        reply.map_err(|error| match (error.code(), error.detail()) {
            (Some("OOM"), _) => OutOfMemory.into(),
            (_, Some(detail)) if detail.starts_with("string exceeds maximum") => StringTooLong.into(),
            _ => anyhow::anyhow!("Redis: {error}"),
        })
    }
}

impl Pipelines<'_> {
    /// Adds a command for the slot of `key`.
    pub fn push(&mut self, key: &str, command: Cmd) {
        let primary = find_primary(&self.redis.topology, key);
        self.pipelines[primary].add_command(command);
        self.routes.push(primary);
    }

    /// Sends the commands, and returns the replies in their order.
    pub async fn send(self) -> Result<Vec<Value>> {
        let replies = self.pipelines.iter().zip(&self.redis.primaries).map(send_pipeline);
        let mut replies = self.redis.check_reply(try_join_all(replies).await)?;
        let mut ordered = Vec::with_capacity(self.routes.len());
        for primary in self.routes {
            ordered.push(replies[primary].next().context("Redis sent fewer replies than commands")?);
        }
        Ok(ordered)
    }
}

async fn send_pipeline(
    (pipeline, primary): (&Pipeline, &MultiplexedConnection),
) -> RedisResult<std::vec::IntoIter<Value>> {
    let replies: Vec<Value> =
        if pipeline.is_empty() { Vec::new() } else { pipeline.query_async(&mut primary.clone()).await? };
    Ok(replies.into_iter())
}

async fn read_store_id(primaries: &[MultiplexedConnection]) -> Result<Id> {
    Ok(id::compute_fingerprint(&BTreeSet::from_iter(try_join_all(primaries.iter().map(read_run_id)).await?)))
}

async fn read_run_id(primary: &MultiplexedConnection) -> Result<String> {
    let info: InfoDict = cmd("INFO").query_async(&mut primary.clone()).await?;
    ensure!(info.get("loading") != Some(1), Unreachable("Redis is loading its data".to_owned()));
    let is_primary = info.get::<String>("role").is_some_and(|role| role == "master");
    ensure!(is_primary, "that Redis is not a primary; name the primary, or set `redis_sentinel`");
    info.get("run_id").context("Redis's INFO has no run_id")
}

/// The index of the primary that serves the slot of `key`.
fn find_primary(topology: &Topology, key: &str) -> usize {
    if topology.slots.is_empty() {
        return 0;
    }
    let hash_tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    let hashed = hash_tag.filter(|tag| !tag.is_empty()).unwrap_or(key);
    let slot = crc16::State::<crc16::XMODEM>::calculate(hashed.as_bytes()) % SLOT_COUNT;
    let range = topology.slots.partition_point(|(last, _)| *last < slot);
    topology.slots.get(range).map_or(0, |(_, primary)| *primary)
}
