//! The writers and readers of a run.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use sqlx::{AssertSqlSafe, MySqlPool};
use tokio::task::JoinSet;

use super::check::{FILLER_VERSION, History, Outcome, Read, Write};
use super::endpoints::{Endpoint, Observation};
use super::faults::{FIRST_GENERATED_ID, System};
use super::neighbor::assert_own_response;
use crate::app::*;

const WRITER_COUNT: u64 = 6;
/// Each reader uses one endpoint, so that the edge's lower sync rate delays no reader of an origin.
const READER_COUNT: u64 = 30;
const BULK_ROW_COUNT: u64 = 500;
const WRITES_PER_KEY: usize = 6;
/// Readers request this many of the most recent keys, so that they race with the writers.
const HOT_KEY_COUNT: usize = 12;
/// Longer than any request timeout plus the longest pause of an origin.
const READ_TIMEOUT: Duration = Duration::from_secs(12);

pub struct Clients {
    pub history: Mutex<History>,
    start: Instant,
    /// The internal listeners.
    internal_apis: Vec<HttpClient>,
    endpoints: Vec<Endpoint>,
    neighbor: HttpClient,
    mysql: MySqlPool,
    /// The path of each write so far.
    written_paths: Mutex<Vec<String>>,
    next_number: AtomicU64,
    max_id: AtomicU64,
    operation_count: AtomicU64,
}

impl Clients {
    pub fn new(system: &System) -> Self {
        Self {
            history: Mutex::default(),
            start: Instant::now(),
            internal_apis: system.origins.iter().map(|origin| origin.internal.clone()).collect(),
            endpoints: Endpoint::list_all(system),
            neighbor: system.neighbor.origin.public.clone(),
            mysql: system.stack.mysql.pool.clone(),
            written_paths: Mutex::new(vec!["/users/1".to_owned()]),
            next_number: AtomicU64::new(2),
            max_id: AtomicU64::new(FIRST_GENERATED_ID),
            operation_count: AtomicU64::new(0),
        }
    }

    pub fn get_elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn get_operation_count(&self) -> u64 {
        self.operation_count.load(Relaxed)
    }

    /// Spawns the clients, which run until the returned set is shut down.
    pub fn start(self: &Arc<Self>, seed: u64) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        for number in 0..WRITER_COUNT + READER_COUNT {
            let (clients, mut random) = (self.clone(), Rng::with_seed(seed << 8 | number));
            tasks.spawn(async move {
                loop {
                    if number < WRITER_COUNT {
                        clients.run_key_lifecycle(&mut random).await
                    } else {
                        clients.read_random_key(number as usize, &mut random).await
                    }
                }
            });
        }
        let (clients, mut random) = (self.clone(), Rng::with_seed(seed));
        tasks.spawn(async move {
            loop {
                assert_own_response(
                    &clients.neighbor,
                    &clients.choose_recent_path(HOT_KEY_COUNT, &mut random),
                )
                .await;
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        });
        tasks
    }

    async fn run_key_lifecycle(&self, random: &mut Rng) {
        // If `key` is `None`, MySQL generates it. The next write of a deleted key reinserts it.
        let (table, mut key) = match random.u8(..20) {
            0..2 => ("users", Some(self.next_number.fetch_add(1, Relaxed).to_string())),
            2 => ("users", Some(self.allocate_sparse_id().to_string())),
            3..10 => ("users", None),
            _ => ("tokens", Some(uuid::Uuid::from_u128(random.u128(..)).to_string())),
        };
        let mut exists = false;
        for _ in 0..WRITES_PER_KEY {
            self.written_paths.lock().unwrap().extend(key.as_ref().map(|key| format!("/{table}/{key}")));
            tokio::time::sleep(Duration::from_millis(random.u64(..30))).await;
            let version = (!exists || random.u8(..3) > 0).then(|| self.next_number.fetch_add(1, Relaxed));
            // Each write is first recorded as `Unknown`, since the run may end before it completes.
            let mut write =
                Write { span: self.get_elapsed()..Duration::MAX, version, outcome: Outcome::Unknown };
            match &key {
                Some(key) => self
                    .history
                    .lock()
                    .unwrap()
                    .writes
                    .entry(format!("/{table}/{key}"))
                    .or_default()
                    .push(write.clone()),
                None => self.history.lock().unwrap().unresolved_inserts.extend(version),
            }
            write.outcome = self.write(table, &mut key, exists, version, random).await;
            self.operation_count.fetch_add(1, Relaxed);

            write.span.end = self.get_elapsed();
            if write.outcome == Outcome::Unknown {
                return;
            }
            let mut history = self.history.lock().unwrap();
            let writes = history.writes.entry(format!("/{table}/{}", key.as_deref().unwrap())).or_default();
            writes.pop();
            writes.push(write);
            history.unresolved_inserts.remove(&version.unwrap_or_default());
            exists = version.is_some();
        }
    }

    async fn write(
        &self,
        table: &str,
        key: &mut Option<String>,
        exists: bool,
        version: Option<u64>,
        random: &mut Rng,
    ) -> Outcome {
        let (name, id) =
            (version.unwrap_or_default().to_string(), key.clone().unwrap_or_else(|| "0".to_owned()));
        let (outcome, generated_id) = if let Some(origin) =
            self.internal_apis.get(random.usize(..=self.internal_apis.len()))
        {
            let reply = match (exists, version) {
                (false, _) => {
                    origin.send("POST", &format!("/{table}"), json!({"id": id, "name": name})).await
                }
                (true, Some(_)) => {
                    origin.send("PATCH", &format!("/{table}/{id}"), json!({"name": name})).await
                }
                (true, None) => origin.send("DELETE", &format!("/{table}/{id}"), "").await,
            };
            let Some(reply) = reply.ok().filter(|reply| reply.status != 503) else { return Outcome::Unknown };
            assert!((200..=204).contains(&reply.status), "{reply:?}");
            (
                if reply.status == 202 { Outcome::Committed } else { Outcome::Confirmed },
                reply.json()["id"].as_u64().unwrap_or(0),
            )
        } else if key.is_none() && random.u8(..4) == 0 {
            let Ok(id) = self.bulk_insert(&name).await else { return Outcome::Unknown };
            (Outcome::Committed, id)
        } else {
            let statement = match (exists, version) {
                (false, _) => format!("INSERT INTO {table} (id, name) VALUES ('{id}', '{name}')"),
                (true, Some(_)) => format!("UPDATE {table} SET name = '{name}' WHERE id = '{id}'"),
                (true, None) => format!("DELETE FROM {table} WHERE id = '{id}'"),
            };
            let (image, compression) = (if random.bool() { "FULL" } else { "MINIMAL" }, random.u8(..2));
            let statement = format!(
                "SET binlog_row_image = {image} /*!80020 , binlog_transaction_compression = {compression} */; {statement}"
            );
            let Ok(result) = sqlx::raw_sql(AssertSqlSafe(statement)).execute(&self.mysql).await else {
                return Outcome::Unknown;
            };
            (Outcome::Committed, result.last_insert_id())
        };
        self.max_id.fetch_max(generated_id, Relaxed);
        key.get_or_insert_with(|| generated_id.to_string());
        outcome
    }

    /// Inserts many rows in one statement, and returns the id of the last, which is named `name`.
    async fn bulk_insert(&self, name: &str) -> sqlx::Result<u64> {
        let insert = format!(
            "INSERT INTO users (name) WITH RECURSIVE t (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t WHERE n < {BULK_ROW_COUNT}) \
             SELECT IF(n = {BULK_ROW_COUNT}, '{name}', '{FILLER_VERSION}') FROM t"
        );
        let first = sqlx::raw_sql(AssertSqlSafe(insert)).execute(&self.mysql).await?.last_insert_id();
        let last = sqlx::query_scalar("SELECT id FROM users WHERE id >= ? AND name = ?");
        last.bind(first).bind(name).fetch_one(&self.mysql).await
    }

    /// Returns an explicit id far above the auto-increment counter, like a snowflake id. Each is a higher
    /// multiple of a step that generated ids never span, so no two writers collide.
    fn allocate_sparse_id(&self) -> u64 {
        (self.next_number.fetch_add(1, Relaxed) + 1) * FIRST_GENERATED_ID
    }

    fn choose_recent_path(&self, count: usize, random: &mut Rng) -> String {
        random.choice(self.written_paths.lock().unwrap().iter().rev().take(count)).cloned().unwrap()
    }

    async fn read_random_key(&self, reader_index: usize, random: &mut Rng) {
        let max_id = self.max_id.load(Relaxed);
        let path = match random.u8(..10) {
            0 => format!("/users/{}", max_id + random.u64(..3)),
            1 | 2 => self.choose_recent_path(usize::MAX, random),
            _ => self.choose_recent_path(HOT_KEY_COUNT, random),
        };
        self.read(&self.endpoints[reader_index % self.endpoints.len()], path).await;
    }

    /// Reads each key that was written after `start`. This detects an inconsistency from a fault,
    /// even in a cold key, before the next fault can repair it.
    pub async fn read_written_since(&self, start: Duration) {
        let is_recent =
            |(_, writes): &(&String, &Vec<Write>)| writes.last().is_some_and(|write| write.span.end >= start);
        let paths: Vec<_> = self
            .history
            .lock()
            .unwrap()
            .writes
            .iter()
            .filter(is_recent)
            .map(|(path, _)| path.clone())
            .collect();
        for (path, endpoint) in
            paths.into_iter().zip(self.endpoints[..self.internal_apis.len()].iter().cycle())
        {
            self.read(endpoint, path).await;
        }
    }

    /// Reads `path` and records the result, alternating between single and batch requests.
    async fn read(&self, endpoint: &Endpoint, path: String) {
        let start = self.get_elapsed();
        let observation = endpoint.query(&path, self.get_operation_count().is_multiple_of(2)).await;
        let span = start..self.get_elapsed();
        assert!(span.end - span.start < READ_TIMEOUT, "{path} hung");
        match observation {
            Observation::State(version, answered_by) => {
                self.history.lock().unwrap().reads.push(Read { path, span, version, answered_by });
                self.operation_count.fetch_add(1, Relaxed);
                return;
            }
            Observation::NoResponse => self.history.lock().unwrap().unanswered_count += 1,
            Observation::NotMissing => {}
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
