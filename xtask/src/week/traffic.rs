//! The background traffic of `cargo xtask week`: a flood, readers and writers, behind a load balancer that
//! polls `/readyz`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sqlx::{AssertSqlSafe, MySqlPool};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};
use xtask::http::{HttpClient, Reply};

use super::fleet::Fleet;

/// Above every id that the run inserts.
const ABSENT_IDS: std::ops::Range<u64> = 5_000_000_000..10_000_000_000;
const HOT_IDS: std::ops::RangeInclusive<u64> = 1..=50;
const SLOT_DURATION: Duration = Duration::from_millis(100);
/// A time slot is unprotected if MySQL answered more than 1 in this many of its requests for absent keys.
const UNPROTECTED_THRESHOLD_DIVISOR: u64 = 20;

#[derive(Clone, Copy)]
enum ClientKind {
    Flood,
    /// Requests absent keys of `tags`, which no operation touches.
    UnaffectedFlood,
    HotReader,
    ColdReader,
    Inserter,
    Updater,
}

/// Each entry is a client kind, the number of such clients, and each one's operations per second.
const CLIENTS: [(ClientKind, u32, u32); 6] = [
    (ClientKind::Flood, 200, 10),
    (ClientKind::UnaffectedFlood, 10, 10),
    (ClientKind::HotReader, 10, 20),
    (ClientKind::ColdReader, 10, 10),
    (ClientKind::Inserter, 4, 25),
    (ClientKind::Updater, 4, 25),
];

/// Per time slot: the absent keys that MySQL answered, and all absent keys answered.
#[derive(Default)]
pub struct AbsentKeys(BTreeMap<u128, (u64, u64)>);

#[derive(Default)]
pub struct Counts {
    pub users: AbsentKeys,
    pub tags: AbsentKeys,
    pub shed_requests: u64,
    pub false_404s: u64,
    pub hot_reads: u64,
    pub hot_cache_hits: u64,
    pub max_404_latency: Duration,
}

impl AbsentKeys {
    fn record_reply(&mut self, reply: &Reply, received_at: Duration) {
        let (at_mysql, total) =
            self.0.entry(received_at.as_millis() / SLOT_DURATION.as_millis()).or_default();
        *at_mysql += u64::from(reply.get_responder() == "origin mysql");
        *total += 1;
    }

    pub fn format_share_at_mysql(&self) -> String {
        let (at_mysql, total) = self.0.values().fold((0, 0), |sums, slot| (sums.0 + slot.0, sums.1 + slot.1));
        format!("{at_mysql} of {total}")
    }

    pub fn get_unprotected_duration(&self) -> Duration {
        SLOT_DURATION
            * self
                .0
                .values()
                .filter(|(at_mysql, total)| at_mysql * UNPROTECTED_THRESHOLD_DIVISOR > *total)
                .count() as u32
    }
}

struct Backend {
    public: HttpClient,
    internal: HttpClient,
    is_ready: AtomicBool,
}

struct TrafficState {
    backends: [Backend; 2],
    mysql: MySqlPool,
    row_count: u64,
    started_at: Instant,
    is_paused: AtomicBool,
    counts: Mutex<Counts>,
}

pub struct Traffic {
    state: Arc<TrafficState>,
    _tasks: JoinSet<()>,
}

impl Traffic {
    pub fn start(fleet: &Fleet) -> Self {
        let state = Arc::new(TrafficState {
            backends: fleet.origins.each_ref().map(|origin| Backend {
                public: origin.public.clone(),
                internal: origin.internal.clone(),
                is_ready: AtomicBool::new(true),
            }),
            mysql: fleet.stack.mysql.pool.clone(),
            row_count: fleet.row_count,
            started_at: Instant::now(),
            is_paused: AtomicBool::new(false),
            counts: Mutex::default(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(state.clone().poll_readiness());
        for (client, count, per_second) in CLIENTS {
            for index in 0..count {
                let period = Duration::from_secs(1) / per_second;
                tasks.spawn(state.clone().run_client(client, period * index / count, period));
            }
        }
        Self { state, _tasks: tasks }
    }

    /// Returns the counts since the previous call, and resets them.
    pub fn take_counts(&self) -> Counts {
        std::mem::take(&mut self.state.counts.lock().unwrap())
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.state.is_paused.store(is_paused, Ordering::Relaxed);
    }
}

impl TrafficState {
    async fn poll_readiness(self: Arc<Self>) {
        let mut ticks = interval(SLOT_DURATION);
        loop {
            ticks.tick().await;
            for backend in &self.backends {
                let is_ready = backend.internal.get("/readyz").await.is_ok_and(|reply| reply.status == 200);
                backend.is_ready.store(is_ready, Ordering::Relaxed);
            }
        }
    }

    /// Runs one operation of `client` every `period`, starting after `offset`, unless paused.
    async fn run_client(self: Arc<Self>, client: ClientKind, offset: Duration, period: Duration) {
        tokio::time::sleep(offset).await;
        let mut ticks = interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            if !self.is_paused.load(Ordering::Relaxed) {
                self.run_operation(client).await;
            }
        }
    }

    /// Runs one operation of `client`. Returns `None` if it failed.
    async fn run_operation(&self, client: ClientKind) -> Option<()> {
        let write =
            async |statement: String| sqlx::raw_sql(AssertSqlSafe(statement)).execute(&self.mysql).await.ok();
        match client {
            ClientKind::Flood => self.read_absent().await?,
            ClientKind::UnaffectedFlood => {
                let reply = self.send_request(format!("/tags/{}", fastrand::u64(ABSENT_IDS))).await?;
                self.counts.lock().unwrap().tags.record_reply(&reply, self.started_at.elapsed());
            }
            ClientKind::HotReader => {
                let is_cached =
                    self.read_existing(fastrand::u64(HOT_IDS)).await?.get_responder() == "origin cache";
                let mut counts = self.counts.lock().unwrap();
                counts.hot_reads += 1;
                counts.hot_cache_hits += u64::from(is_cached);
            }
            ClientKind::ColdReader => {
                self.read_existing(fastrand::u64(1..=self.row_count)).await?;
            }
            ClientKind::Inserter => {
                let inserted = write("INSERT INTO users (name) VALUES ('new')".to_owned()).await?;
                self.read_existing(inserted.last_insert_id()).await?;
            }
            ClientKind::Updater => {
                write(format!("UPDATE users SET clicks = clicks + 1 WHERE id = {}", fastrand::u64(HOT_IDS)))
                    .await?;
            }
        }
        Some(())
    }

    async fn read_absent(&self) -> Option<()> {
        let sent_at = Instant::now();
        let reply = self.send_request(format!("/users/{}", fastrand::u64(ABSENT_IDS))).await?;
        let mut counts = self.counts.lock().unwrap();
        counts.max_404_latency = counts.max_404_latency.max(sent_at.elapsed());
        counts.users.record_reply(&reply, self.started_at.elapsed());
        Some(())
    }

    async fn read_existing(&self, id: u64) -> Option<Reply> {
        let reply = self.send_request(format!("/users/{id}")).await?;
        self.counts.lock().unwrap().false_404s += u64::from(reply.status == 404);
        Some(reply)
    }

    /// Requests `path` from a random ready origin. Returns `None` and counts a shed request on a 503, or
    /// if no origin responds, for which a load balancer would return 503.
    async fn send_request(&self, path: String) -> Option<Reply> {
        let ready: Vec<_> =
            self.backends.iter().filter(|backend| backend.is_ready.load(Ordering::Relaxed)).collect();
        let reply = match fastrand::choice(ready) {
            Some(backend) => backend.public.get(path).await.ok(),
            None => None,
        };
        let reply = reply.filter(|reply| reply.status != 503);
        self.counts.lock().unwrap().shed_requests += u64::from(reply.is_none());
        reply
    }
}
