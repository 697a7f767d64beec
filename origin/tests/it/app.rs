//! The `App` fixture and the helpers that the integration tests share.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

pub use anyhow::Result;
pub use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
pub use xtask::application::Application;
pub use xtask::edge::Worker;
pub use xtask::http::{Flood, HttpClient, Reply, format_batch_query};
pub use xtask::mysql::{Mysql, TOKENS_TABLE, execute};
pub use xtask::origin::{Installation, Origin};
pub use xtask::process::Signal;
pub use xtask::proxy::{Proxy, Traffic};
pub use xtask::redis::{LEADER_KEYS, Redis, Topology};
pub use xtask::resp::{RESP_CONFIG, RespClient};
pub use xtask::server::Server;
pub use xtask::stack::{HIGH_RATE_LIMIT_CONFIG, Stack, TRUST_LOOPBACK_CONFIG, USERS_CONFIG};
pub use xtask::wait::wait_until;

pub const TIMEOUT: Duration = Duration::from_secs(30);
/// The initial user count of most tests. [`ABSENT_USER`] is deleted before the origin starts.
pub const ROWS: u64 = 200;
pub const ABSENT_USER: &str = "/users/150";
pub const MANY_ROWS: u64 = 12_000;

pub const ROW_KEYS: &str = "nullgate:v1:app:row";

/// SQL fragments that occur only in the SELECTs of a scan.
pub const FIRST_PAGE: &str = "IS NOT NULL ORDER BY";
pub const LATER_PAGE: &str = "> ?) ORDER BY";

pub const ABSENT_TOKEN: &str = "/tokens/00000000-0000-4000-8000-000000000000";

pub fn get_binary_path() -> &'static Path {
    static OVERRIDE_PATH: LazyLock<Option<String>> =
        LazyLock::new(|| std::env::var(xtask::origin::BINARY_VARIABLE).ok());
    Path::new(OVERRIDE_PATH.as_deref().unwrap_or(env!("CARGO_BIN_EXE_nullgate")))
}

/// Formats the config section of a public resource. All `columns` are writable.
pub fn format_resource(name: &str, table: &str, key: &str, columns: &[&str], extra_settings: &str) -> String {
    format!(
        "\n[resources.{name}]\ntable = {table:?}\nkey = {key:?}\ncolumns = {columns:?}\nwritable = {columns:?}\npublic = true\n{extra_settings}\n"
    )
}

pub fn build_tokens_config() -> String {
    format_resource("tokens", "tokens", "id", &["id", "name"], "")
}

pub fn build_users_config() -> String {
    [USERS_CONFIG, HIGH_RATE_LIMIT_CONFIG].concat()
}

pub fn build_users_config_with_filter(filter: &str) -> String {
    format!("{HIGH_RATE_LIMIT_CONFIG}{USERS_CONFIG}filter = {filter:?}\n")
}

pub fn format_user_paths(ids: impl IntoIterator<Item = u64>) -> impl Iterator<Item = String> {
    ids.into_iter().map(|id| format!("/users/{id}"))
}

pub fn format_user_batch(ids: impl IntoIterator<Item = u64>) -> String {
    format!("/users{}", format_batch_query(ids))
}

pub fn list_existing_user_paths() -> impl Iterator<Item = String> {
    format_user_paths(1..=ROWS).filter(|path| path != ABSENT_USER)
}

pub async fn start_servers() -> Result<Stack> {
    Stack::start(get_binary_path(), Topology::from_env()?, &[]).await
}

/// Starts servers with the `users` table, for a test that is specific to `server`.
pub async fn start_servers_on(server: Server, flags: &[&str]) -> Result<Stack> {
    add_users(Stack::start_on(server, get_binary_path(), Topology::from_env()?, flags).await?).await
}

pub async fn add_users(stack: Stack) -> Result<Stack> {
    stack.mysql.create_users(ROWS).await?;
    stack.mysql.run_sql("DELETE FROM users WHERE id = 150").await?;
    Ok(stack)
}

pub async fn start_servers_with_users() -> Result<Stack> {
    add_users(start_servers().await?).await
}

/// With enough users that their filter takes a bulk insert of 50,000 without a rebuild.
pub async fn start_servers_with_many_users() -> Result<Stack> {
    let stack = start_servers_with_users().await?;
    stack.mysql.insert_rows("users (id, name)", &format!("n + {ROWS}, ''"), MANY_ROWS - ROWS).await?;
    Ok(stack)
}

pub async fn start_single_redis_with_users() -> Result<Stack> {
    add_users(Stack::start(get_binary_path(), Topology::Single, &[]).await?).await
}

/// Doesn't wait for a filter, since `proxy` may be blocking the scan.
pub async fn start_origin_through(proxy: &Proxy, stack: &Stack, config: &str) -> Result<Origin> {
    Origin::start(
        stack.install(config)?.with_variable("NULLGATE_MYSQL_URL", &xtask::mysql::format_url(proxy.port)),
    )
    .await
}

/// Starts an origin that connects to MySQL through a proxy, and waits for its filters.
pub async fn start_origin_behind_proxy(stack: &Stack, config: &str) -> Result<(Origin, Proxy)> {
    let proxy = Proxy::start(stack.mysql.port).await?;
    let origin = start_origin_through(&proxy, stack, config).await?;
    origin.wait_until_protected().await?;
    Ok((origin, proxy))
}

pub async fn start_warm_edge(origin: &Origin, absent_path: &str) -> Result<Worker> {
    let edge = Worker::start_edge(origin.public.port).await?;
    edge.warm_up(absent_path).await?;
    Ok(edge)
}

/// Servers with the `users` table, a leader that connects to MySQL through `proxy`, and a warm edge.
pub struct App {
    pub edge: Worker,
    pub origin: Origin,
    pub proxy: Proxy,
    pub stack: Stack,
}

impl App {
    pub async fn start() -> Result<Self> {
        Self::start_on_stack(start_servers_with_users().await?, &build_users_config()).await
    }

    pub async fn start_on_server(server: Server) -> Result<Self> {
        Self::start_on_stack(start_servers_on(server, &[]).await?, &build_users_config()).await
    }

    /// For tests that manipulate the Redis server directly, and so need a single node.
    pub async fn start_on_single_redis() -> Result<Self> {
        Self::start_on_stack(
            add_users(Stack::start(get_binary_path(), Topology::Single, &[]).await?).await?,
            &build_users_config(),
        )
        .await
    }

    pub async fn start_on_stack(stack: Stack, config: &str) -> Result<Self> {
        let (origin, proxy) = start_origin_behind_proxy(&stack, config).await?;
        Ok(Self { edge: start_warm_edge(&origin, ABSENT_USER).await?, origin, proxy, stack })
    }

    pub async fn run_sql(&self, statements: &str) -> Result<u64> {
        Ok(self.stack.mysql.run_sql(statements).await?.last_insert_id())
    }

    pub async fn get(&self, path: &str) -> Result<Reply> {
        self.edge.api.get(path).await
    }

    /// Waits until the replicator has applied all committed transactions.
    pub async fn wait_for_replication(&self) -> Result<()> {
        let is_confirmed = async || {
            self.origin
                .internal
                .send("PATCH", "/users/199", "{}")
                .await
                .is_ok_and(|reply| reply.status == 200)
        };
        wait_until(TIMEOUT, is_confirmed).await.map(drop)
    }

    pub async fn get_generation(&self) -> serde_json::Value {
        self.origin.get_resource_status("users").await["filter"]["generation"].clone()
    }

    /// Waits until a generation other than `old_generation` serves.
    pub async fn wait_for_rebuild(&self, old_generation: &serde_json::Value) -> Result<()> {
        wait_until(TIMEOUT, async || ![old_generation, &json!(null)].contains(&&self.get_generation().await))
            .await?;
        self.origin.wait_until_protected().await.map(drop)
    }

    /// Requests `path` at the edge until the cache serves it, as a row or a sentinel.
    pub async fn warm_cache(&self, path: &str) -> Result<Reply> {
        let is_cached =
            |reply: Reply| ["origin cache", "origin sentinel"].contains(&reply.get_responder().as_str());
        wait_until(TIMEOUT, async || self.get(path).await.is_ok_and(is_cached)).await?;
        self.get(path).await
    }

    /// Waits until the filter and the cache both serve again, asserting that no existing user gets 404.
    pub async fn wait_for_recovery(&self, fault: &str) -> Result<()> {
        let elapsed = wait_until(TIMEOUT, async || {
            let flood = self.edge.api.flood(8, list_existing_user_paths().step_by(8)).await.unwrap();
            flood.assert_served_or_shed();
            flood.count_by_responder("origin cache") == flood.latencies.len() as u64
                && self.is_edge_filter_serving().await
        });
        let elapsed = elapsed.await.inspect_err(|_| eprintln!("{}", self.origin.process.read_log()))?;
        println!("recovered from {fault} in {elapsed:.1?}");
        Ok(())
    }

    /// A 404 from the edge's filter requires a successful sync and read barrier.
    async fn is_edge_filter_serving(&self) -> bool {
        self.get(ABSENT_USER).await.is_ok_and(|reply| reply.get_responder() == "edge filter")
    }
}

/// Whether `future` is still pending after 300 ms. Use it only to assert that an operation blocks.
pub async fn is_still_pending<T>(future: &mut (impl Future<Output = T> + Unpin)) -> bool {
    tokio::time::timeout(Duration::from_millis(300), future).await.is_err()
}

/// Runs `fault` during concurrent reads and direct inserts, asserting that no existing row gets 404.
pub async fn run_under_load<T>(
    edge: &HttpClient,
    writer: &sqlx::MySqlPool,
    fault: impl Future<Output = Result<T>>,
) -> Result<T> {
    let load = async {
        for _ in 0..100_000 {
            let inserted = sqlx::raw_sql("INSERT INTO users (name) VALUES ('load')").execute(writer).await;
            let paths = list_existing_user_paths()
                .step_by(25)
                .chain(format_user_paths(inserted.map(|result| result.last_insert_id())));
            edge.flood(4, paths).await?.assert_served_or_shed();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        anyhow::bail!("the fault never ended")
    };
    tokio::select! {
        outcome = fault => outcome,
        failure = load => failure,
    }
}

/// For exact counts. MySQL's own count also includes the audit's reads of a table that has just changed.
pub async fn count_lookup_selects(origin: &Origin) -> Result<u64> {
    Ok(origin.sum_metric(&["nullgate_table_reads_total"]).await? as u64)
}

pub async fn wait_until_degraded(origin: &Origin) -> Result<()> {
    wait_until(TIMEOUT, async || origin.get_status().await["healthy"] == false).await.map(drop)
}

pub async fn assert_all_served(edge: &Worker) -> Result<()> {
    let flood = edge.api.flood(8, list_existing_user_paths()).await?;
    assert_eq!(flood.count_by_status(200), ROWS - 1, "{:?}", flood.replies);
    Ok(())
}

/// Runs `command`, and asserts that it exits with `expected_code` and prints all `phrases`.
pub async fn assert_output(
    installation: &Installation,
    command: &str,
    expected_code: i32,
    phrases: &[&str],
) -> Result<String> {
    let (actual_code, output) = installation.run_command(command).await?;
    assert!(
        actual_code == expected_code && phrases.iter().all(|phrase| output.contains(phrase)),
        "{phrases:?}: exit {actual_code}\n{output}"
    );
    Ok(output)
}

/// Waits for a 200 from `path`. A schema change may cause a 503, but never another status.
pub async fn wait_until_served(api: &HttpClient, path: &str) -> Result<()> {
    let is_served = async || {
        let reply = api.get(path).await.unwrap();
        assert!([200, 503].contains(&reply.status), "{path}: {reply:?}");
        reply.status == 200
    };
    wait_until(TIMEOUT, is_served).await.map(drop)
}

/// Sends `request` without an HTTP client's normalization, and reads until the connection closes.
pub async fn send_raw_request(port: u16, request: &str) -> Result<String> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
    // The server may reject the request and close the connection before it has read all of it.
    stream.write_all(request.as_bytes()).await.ok();
    let mut reply = Vec::new();
    tokio::time::timeout(TIMEOUT, stream.read_to_end(&mut reply)).await?.ok();
    Ok(String::from_utf8_lossy_owned(reply))
}

pub fn format_request_head(method: &str, target: &str, headers: &str) -> String {
    format!("{method} {target} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{headers}\r\n")
}

/// Builds a Worker whose first `waitUntil` throws, so that its first call to the origin panics.
pub fn build_trapping_bundle() -> Result<tempfile::TempDir> {
    let fault_injection =
        "if (!globalThis.trapped) { globalThis.trapped = true; throw new Error() } arg0.waitUntil(";
    xtask::edge::copy_and_edit_bundle(|script| script.replace("arg0.waitUntil(", fault_injection))
}

/// Sends a check for a GET of `target`, as nginx, Caddy and Traefik do.
pub async fn send_check(public: &HttpClient, target: &str) -> Result<Reply> {
    public.with_forwarded_target(target).get("/_nullgate/check").await
}

pub async fn post_exists(internal: &HttpClient, resource: &str, keys: serde_json::Value) -> Result<Reply> {
    internal.send("POST", &format!("/_nullgate/exists/{resource}"), json!({"keys": keys})).await
}
