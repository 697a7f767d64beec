//! `cargo xtask demo` and `cargo xtask up`.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use comfy_table::{Table, presets};
use tokio::task::spawn_blocking;
use xtask::edge::{self, Worker};
use xtask::http::{Flood, HttpClient};
use xtask::mysql::Mysql;
use xtask::origin::{self, INTERNAL_TOKEN, Origin};
use xtask::redis::{self, Redis, Topology};
use xtask::stack::{Stack, USERS_CONFIG};
use xtask::tools;

use crate::peers::Peer;

const ROW_COUNT: u64 = 1_000_000;
const REQUEST_COUNT: usize = 100_000;
const CONNECTIONS: usize = 512;

/// Starts MySQL and Redis and inserts the users while the origin and the Worker compile. Returns the stack
/// and the directory of the binaries.
async fn start_servers() -> Result<(Stack, PathBuf)> {
    eprintln!("Building the origin and the Worker, and loading {ROW_COUNT} users into MySQL");
    let origin = spawn_blocking(origin::build_dev);
    let worker = spawn_blocking(edge::build);
    let (mysql, redis) = tokio::try_join!(
        Mysql::start(&[]),
        Redis::start(Topology::Single, redis::get_module_path(), false, "")
    )?;
    mysql.create_users(ROW_COUNT).await?;
    tools::build_node_command("wrangler")?;
    let binary_directory = origin.await??;
    worker.await??;
    edge::get_bundle()?;
    Ok((Stack::new(&binary_directory.join("nullgate"), mysql, redis), binary_directory))
}

async fn start_nullgate(stack: &Stack) -> Result<(Origin, Worker)> {
    eprintln!("Starting the origin and the Worker");
    // Requests sent directly to the origin carry the client address in a header, as from a proxy.
    let origin = stack.start_origin(&format!("trusted_proxies = [\"127.0.0.1\"]\n{USERS_CONFIG}")).await?;
    let worker = Worker::start_edge(origin.public.port).await?;
    worker.warm_up(&format!("/users/{}", ROW_COUNT + 1)).await?;
    Ok((origin, worker))
}

/// Runs the whole stack until the process is interrupted.
pub async fn run_stack() -> Result<()> {
    let (stack, _) = start_servers().await?;
    let (origin, worker) = start_nullgate(&stack).await?;
    let (edge, internal) = (worker.api.format_url(""), origin.internal.format_url(""));
    println!(
        "\nNullgate is up with {ROW_COUNT} users. Try:\n\n  \
         curl -i {edge}/users/42            # a row\n  \
         curl -i {edge}/users/987654321     # 404 from the edge\n  \
         curl -i {edge}/users/007           # 400\n  \
         curl '{edge}/users?keys=1,2,3000000'\n  \
         curl -i {internal}/users -H 'Authorization: Bearer {INTERNAL_TOKEN}' -d '{{\"name\": \"new\"}}'\n\n\
         Status page: {internal}/status (any user name; the password is {INTERNAL_TOKEN})\n\
         MySQL: root@127.0.0.1:{}, database app. Redis: 127.0.0.1:{}.\n\nCtrl-C stops it all.",
        stack.mysql.port, stack.redis.nodes[0].port,
    );
    std::future::pending().await
}

/// Sends the same flood without and with Nullgate, and prints the comparison.
pub async fn run_demo() -> Result<()> {
    let (stack, binary_directory) = start_servers().await?;
    let peer = Peer::start_axum(&binary_directory, &stack).await?;
    let proxy = Worker::start_peer("proxy", peer.port).await?;
    let direct = measure_flood(&stack, "no defence", &HttpClient::new(peer.port), "cache-aside").await?;
    let proxied = measure_flood(&stack, "no defence, behind a Worker", &proxy.api, "cache-aside").await?;
    drop((proxy, peer));

    let (origin, worker) = start_nullgate(&stack).await?;
    let at_origin = measure_flood(&stack, "Nullgate's origin", &origin.public, "users").await?;
    let at_edge = measure_flood(&stack, "Nullgate's Worker and origin", &worker.api, "users").await?;
    println!("\nStraight to the service:\n\n{}", build_comparison_table(&direct, &at_origin));
    println!(
        "\nThrough a Worker, which without Nullgate only forwards:\n\n{}\n",
        build_comparison_table(&proxied, &at_edge)
    );
    println!(
        "The load generator shares the cores, and this is a quick build. docs/benchmarks.md has the speeds.\n"
    );

    let single_client_flood = worker
        .api
        .with_client_address("203.0.113.9")
        .flood(4, (0..150).map(|_| "/users/42".to_owned()))
        .await?;
    println!(
        "One noisy client sends 150 requests: {} get 200 and {} get 429.",
        single_client_flood.count_by_status(200),
        single_client_flood.count_by_status(429)
    );

    let next_path = format!("/users/{}", ROW_COUNT + 1);
    let before = worker.api.get(&next_path).await?;
    stack.mysql.run_sql(&format!("INSERT INTO users VALUES ({}, 'new user', NULL)", ROW_COUNT + 1)).await?;
    let after = worker.api.get(&next_path).await?;
    println!(
        "GET {next_path} is {} from the {}. Another program inserts that row.",
        before.status,
        before.get_responder()
    );
    println!("The very next GET is {}: {}", after.status, after.body);
    Ok(())
}

/// A label and a value for each row of a comparison.
type Measurements = Vec<(&'static str, String)>;

fn build_comparison_table(baseline: &Measurements, protected: &Measurements) -> Table {
    let mut table = Table::new();
    let title = format!("{REQUEST_COUNT} absent ids, {CONNECTIONS} connections");
    table.load_style(presets::ASCII_MARKDOWN).set_header([&title, "no defence", "Nullgate"]);
    for ((label, baseline), (_, protected)) in baseline.iter().zip(protected) {
        table.add_row([*label, baseline, protected]);
    }
    table
}

/// Requests `REQUEST_COUNT` absent ids of `resource`, each from a random address, and returns the
/// measurements.
async fn measure_flood(stack: &Stack, name: &str, api: &HttpClient, resource: &str) -> Result<Measurements> {
    eprintln!("Sending {REQUEST_COUNT} absent ids to: {name}");
    let mysql = &stack.mysql;
    let read_counters =
        async || anyhow::Ok((mysql.count_table_reads("users").await?, mysql.get_status("Questions").await?));
    let (reads_before, statements_before) = read_counters().await?;
    let cpu_before = mysql.process.get_cpu_time()?;
    let mut random = fastrand::Rng::with_seed(1);
    let requests = (0..REQUEST_COUNT).map(|_| {
        let request =
            api.build_request("GET", &format!("/{resource}/{}", random.u64(ROW_COUNT + 1..=10_000_000_000)));
        let address = Ipv4Addr::from_bits(random.u32(..)).to_string();
        request.header("cf-connecting-ip", &address).header("x-forwarded-for", address)
    });
    let flood = Flood::run(CONNECTIONS, requests).await?;
    let cpu = mysql.process.get_cpu_time()?.saturating_sub(cpu_before);
    let (reads, statements) = read_counters().await?;
    ensure!(
        flood.count_by_status(404) == REQUEST_COUNT as u64,
        "expected only status 404: {:?}",
        flood.replies
    );

    Ok(vec![
        ("MySQL's CPU time", format!("{:.2} s", cpu.as_secs_f64())),
        ("table reads, as MySQL counts them", (reads - reads_before).to_string()),
        ("all MySQL statements", (statements - statements_before).to_string()),
        ("stopped at the edge", flood.count_by_responder("edge").to_string()),
        (
            "stopped at the origin",
            (flood.count_by_responder("origin") - flood.count_by_responder("origin mysql")).to_string(),
        ),
        ("requests a second", format!("{:.0}", flood.get_requests_per_second())),
        ("p99", format!("{:.0?}", flood.get_latency_percentile(99))),
    ])
}
