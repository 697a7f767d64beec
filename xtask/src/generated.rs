//! A mock origin that serves a compact filter of generated keys, to measure the edge's memory with more keys
//! than a test could load into MySQL.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::Router;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use nullgate_shared::filter::CompactBuilder;
use nullgate_shared::journal::{Id, Position};
use nullgate_shared::key::{Key, KeyKind};
use nullgate_shared::layer::{Hop, Layer};
use nullgate_shared::limit::Limits;
use nullgate_shared::protocol::{
    self, Policy, ReplicaUpdate, ResourcePolicy, SNAPSHOTS_PATH, SYNC_PATH, SyncReply, SyncRequest,
    get_snapshot_part_range,
};
use nullgate_shared::snapshot::{Snapshot, SnapshotInfo};
use tokio::task::JoinSet;

use crate::edge::{Worker, copy_and_edit_bundle};
use crate::http::Flood;
use crate::origin::EDGE_SECRET;

const RESOURCE: &str = "keys";
/// Nonzero, so that the measurement covers the filters and not waiting requests, which the empty Worker never
/// has.
const MAX_STALENESS: Duration = Duration::from_secs(1);
const PAGE_KEYS: u64 = 10_000;
/// Above this many keys, a Bloom filter is sized for its expected key count, regardless of its contents.
const FIXED_SIZE_THRESHOLD: u64 = 4_200_000;

/// Appended to the Worker, so that it answers a POST with the size of the module's memory.
const REPORT_MEMORY_SCRIPT: &str = "
const { fetch: answer } = worker_default;
worker_default.fetch = (request, env, ctx) =>
  request.method === 'POST' ? Response.json(wasm.memory.buffer.byteLength) : answer(request, env, ctx);";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeySet {
    /// Ascending integers, with about one in twenty skipped.
    Ids,
    Uuids,
    /// Only enough UUIDs to give the filter its full size.
    PartialUuids,
}

#[derive(Debug)]
pub struct MemoryUsage {
    /// In bytes: the WASM module's memory, which holds the filters and never shrinks.
    pub module_bytes: u64,
    /// workerd's peak memory minus that of an empty Worker under the same requests.
    pub peak_overhead_bytes: u64,
    pub snapshot_bytes: u64,
    /// The fraction of absent keys that the last filter rejected.
    pub rejected_fraction: f64,
}

impl KeySet {
    /// Generates the next key. For `Ids`, it advances `last_id`.
    fn generate_key(self, random: &mut fastrand::Rng, last_id: &mut u64) -> Key {
        if self == Self::Ids {
            *last_id += if random.u8(..20) == 0 { 2 } else { 1 };
            return Key::integer(*last_id);
        }
        Key::text(uuid::Uuid::from_u128(random.u128(..)).hyphenated().encode_lower(&mut [0; 36]), false)
    }

    fn generate_absent_path(self) -> String {
        let mut beyond_all_ids = fastrand::u64(1 << 40..1 << 41);
        format!("/{RESOURCE}/{}", self.generate_key(&mut fastrand::Rng::new(), &mut beyond_all_ids))
    }

    fn get_key_kind(self) -> KeyKind {
        match self {
            Self::Ids => KeyKind::Integer { min: 0, max: u64::MAX.into() },
            Self::Uuids | Self::PartialUuids => KeyKind::Uuid { fold_case: true },
        }
    }
}

/// The encoded snapshot that the mock origin currently serves.
struct ServedSnapshot {
    kind: KeyKind,
    info: SnapshotInfo,
    bytes: Bytes,
}

impl ServedSnapshot {
    fn generate(key_set: KeySet, key_count: u64) -> Self {
        let mut builder = CompactBuilder::new(key_count, key_set == KeySet::Ids);
        let (mut random, mut last_id) = (fastrand::Rng::with_seed(1), 0);
        let inserted_count =
            if key_set == KeySet::PartialUuids { key_count.min(FIXED_SIZE_THRESHOLD) } else { key_count };
        for _ in 0..inserted_count / PAGE_KEYS {
            builder.extend(&Vec::from_fn(PAGE_KEYS as usize, |_| {
                key_set.generate_key(&mut random, &mut last_id)
            }));
        }
        let snapshot = Snapshot::new(Position::start(Id(key_count)), builder.finish().0, &Default::default());
        let (position, bytes) = (snapshot.position, snapshot.encode());
        let info = SnapshotInfo { position, bytes: bytes.len() as u64, footprint: snapshot.get_footprint() };
        Self { kind: key_set.get_key_kind(), info, bytes: bytes.into() }
    }
}

type SharedSnapshot = Arc<Mutex<ServedSnapshot>>;

pub struct GeneratedOrigin {
    port: u16,
    served: SharedSnapshot,
    _server: JoinSet<std::io::Result<()>>,
}

impl GeneratedOrigin {
    async fn start(key_set: KeySet) -> Result<Self> {
        let served = Arc::new(Mutex::new(ServedSnapshot::generate(key_set, 0)));
        let router = Router::new()
            .route(SYNC_PATH, post(handle_sync))
            .route(&format!("{SNAPSHOTS_PATH}/{RESOURCE}/{{id}}/{{offset}}"), get(handle_snapshot_part))
            .fallback(async || {
                (StatusCode::NOT_FOUND, [("cache-status", Layer::Filter.get_cache_status(Hop::Origin))])
            });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let (port, mut server) = (listener.local_addr()?.port(), JoinSet::new());
        server.spawn(axum::serve(listener, router.with_state(served.clone())).into_future());
        Ok(Self { port, served, _server: server })
    }

    /// Measures the edge's memory while it loads a filter and replaces it three times, ending at `key_count`
    /// keys. Each generation is an eighth larger than the previous one, as for a growing table. Each request
    /// has a new client address, so that the limiter's table fills between replacements.
    pub async fn measure_edge_memory(key_set: KeySet, key_count: u64) -> Result<MemoryUsage> {
        let origin = Self::start(key_set).await?;
        let bundle = copy_and_edit_bundle(|script| script + REPORT_MEMORY_SCRIPT)?;
        let edge = Worker::start(bundle.path(), &Worker::build_variables(origin.port, EDGE_SECRET)).await?;
        let empty = Worker::start_peer("empty", origin.port).await?;
        let mut addresses = (1..).map(|bits| Ipv4Addr::from_bits(bits).to_string());
        let mut last_fraction = 0.0;
        for size in [key_count * 70 / 100, key_count * 79 / 100, key_count * 89 / 100, key_count] {
            let generation_key_set =
                if key_set == KeySet::Uuids && size < key_count { KeySet::PartialUuids } else { key_set };
            *origin.served.lock().unwrap() = ServedSnapshot::generate(generation_key_set, size);
            // Until `MAX_STALENESS` elapses, the previous generation could answer.
            tokio::time::sleep(MAX_STALENESS).await;
            edge.warm_up_with(|| key_set.generate_absent_path()).await?;
            for worker in [&empty, &edge] {
                let request = |address: String| {
                    worker
                        .api
                        .with_client_address(&address)
                        .build_request("GET", &key_set.generate_absent_path())
                };
                let flood = Flood::run(64, addresses.by_ref().take(5_000).map(request)).await?;
                ensure!(flood.count_by_status(404) == 5_000, "{:?}", flood.replies);
                last_fraction = flood.count_by_responder("edge filter") as f64 / 5_000.0;
            }
        }
        let snapshot_bytes = origin.served.lock().unwrap().info.bytes;
        Ok(MemoryUsage {
            module_bytes: edge.api.send("POST", "/", "").await?.body.parse()?,
            peak_overhead_bytes: edge.process.get_peak_memory()? - empty.process.get_peak_memory()?,
            snapshot_bytes,
            rejected_fraction: last_fraction,
        })
    }
}

async fn handle_snapshot_part(
    State(served): State<SharedSnapshot>,
    Path((_, offset)): Path<(Id, usize)>,
) -> Bytes {
    let bytes = &served.lock().unwrap().bytes;
    bytes.slice(get_snapshot_part_range(offset, bytes.len()).unwrap_or_default())
}

async fn handle_sync(State(served): State<SharedSnapshot>, request: Bytes) -> Vec<u8> {
    let request: SyncRequest = protocol::decode(&request).expect("the edge sends a sync request");
    let ServedSnapshot { kind, info, .. } = *served.lock().unwrap();
    let build_update =
        |from| if from == Some(info.position) { ReplicaUpdate::Current } else { ReplicaUpdate::Load(info) };
    let limits = Limits {
        requests: std::num::NonZeroU32::MAX,
        window: Duration::from_secs(10),
        per_user: None,
        misses: None,
        allow: Vec::new(),
    };
    let resource = ResourcePolicy { rule: kind.into(), max_staleness: MAX_STALENESS, is_public: true };
    let resources = [(RESOURCE.to_owned(), resource)].into();
    protocol::encode(&SyncReply {
        policy_version: Id(1),
        policy: Some(Policy { resources, limits, cors: Default::default(), guards: Default::default() }),
        replicas: request.replicas.into_iter().map(|(name, from)| (name, build_update(from))).collect(),
        subject_counts: Vec::new(),
    })
}
