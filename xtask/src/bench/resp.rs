//! Application code's use of the origin, against RedisBloom and against its own SELECTs.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use redis::cmd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use xtask::http::HttpClient;
use xtask::mysql::{USERS_TABLE, execute};
use xtask::origin::{INTERNAL_TOKEN, Origin};
use xtask::process::{Process, Signal, find_free_port};
use xtask::python::build_python_command;
use xtask::resp::{RENAMED_KEYS_CONFIG, RESP_CONFIG};
use xtask::stack::USERS_CONFIG;
use xtask::tools::capture_output;

use super::origin::fill_peer_filter;
use super::report::Goal;
use super::resp_load::{CONNECTION_COUNT, RespLoad, measure_select_rate};
use super::{Bench, HOT_ROWS, ROWS, median};

/// A 1 followed by the digits of `__rand_int__`, so that no key has a leading zero.
const FIRST_HOT_ID: u64 = 1_000_000_000_000;
const UNPIPELINED_REQUESTS: u64 = 150_000;

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let origin = bench.stack.start_origin(&[RESP_CONFIG, USERS_CONFIG, RENAMED_KEYS_CONFIG].concat()).await?;
    compare_single_thread(bench, &origin).await?;
    compare_bulk_checks(bench, &origin).await?;
    if xtask::redis::get_module_path().is_some() {
        fill_peer_filter(bench).await?;
        compare_filter_checks(bench, &origin).await?;
        compare_cached_rows(bench).await?;
    } else {
        eprintln!("SKIPPED: the comparisons with RedisBloom. Set {}.", xtask::redis::MODULE_VARIABLE);
    }
    flood_textbook_application(bench, &origin).await?;
    super::ensure_nothing_was_shed(&origin).await
}

/// The median of each of the rates that `measure` returns, over the runs. Each is reported under its name.
async fn measure_rates<const N: usize>(
    bench: &Bench<'_>,
    names: [&str; N],
    measure: impl AsyncFn() -> Result<[f64; N]>,
) -> Result<[f64; N]> {
    eprintln!("Measuring: {}", names[0]);
    let mut runs = Vec::new();
    for _ in 0..bench.options.runs {
        runs.push(measure().await?);
    }
    let rates = std::array::from_fn(|index| median(runs.iter().map(|run| run[index]).collect()));
    for (name, rate) in names.into_iter().zip(rates) {
        bench.report.add_figure(name, format!("{rate:.0} keys/s"));
    }
    Ok(rates)
}

async fn compare_single_thread(bench: &Bench<'_>, origin: &Origin) -> Result<()> {
    let mut script = build_python_command("python")?;
    let ports = [bench.stack.mysql.port, origin.resp.port, origin.internal.port];
    script.arg("xtask/peers/latency.py").args(ports.map(|port| port.to_string())).arg(INTERNAL_TOKEN);
    let latencies: serde_json::Value = serde_json::from_str(&capture_output(script).await?)?;
    let get_seconds =
        |method: &str| latencies[method].as_f64().with_context(|| format!("no latency for {method}"));
    let select_seconds = get_seconds("select")?;
    bench
        .report
        .add_figure("One Python thread's SELECT of an absent id", format!("{:.0} µs", select_seconds * 1e6));
    for (method, name, goal) in [("resp", "the Redis protocol", 1.3), ("http", "HTTP", 2.0)] {
        let name = format!("one thread, latency of an absent id by {name}, against its own SELECT");
        bench.report.add_ratio(&name, get_seconds(method)? / select_seconds, Goal::AtMost(goal));
    }
    Ok(())
}

async fn compare_bulk_checks(bench: &Bench<'_>, origin: &Origin) -> Result<()> {
    const KEY_COUNT: usize = 200_000;
    const BATCH_SIZE: usize = 10_000;
    let mut random = Rng::with_seed(1);
    let ids = Vec::from_fn(KEY_COUNT, |_| random.u64(2 * ROWS..10_000_000_000).to_string());
    let encode_command = |ids| cmd("BF.MEXISTS").arg("bf:user_ids").arg(ids).get_packed_command();
    let commands: Vec<_> = ids.chunks(BATCH_SIZE).map(encode_command).collect();
    let statements: Vec<_> = ids
        .chunks(BATCH_SIZE)
        .map(|ids| format!("SELECT id FROM users WHERE id IN ({})", ids.join(",")))
        .collect();
    let measure = async || {
        let mut session = bench.stack.mysql.open_session().await?;
        let mut stream = origin.resp.open_stream().await?;
        let mut reply = vec![0; format!("*{BATCH_SIZE}\r\n").len() + BATCH_SIZE * ":0\r\n".len()];
        let (started_at, mut absent_count) = (Instant::now(), 0);
        for command in &commands {
            stream.write_all(command).await?;
            stream.read_exact(&mut reply).await?;
            absent_count += memchr::memmem::find_iter(&reply, ":0").count();
        }
        ensure!(absent_count > KEY_COUNT - 100, "the filter stopped only {absent_count} absent ids");
        let filter_time = started_at.elapsed();
        for statement in &statements {
            execute(&mut session, statement).await?;
        }
        Ok([filter_time, started_at.elapsed() - filter_time]
            .map(|time| KEY_COUNT as f64 / time.as_secs_f64()))
    };
    let names = ["`BF.MEXISTS`, batches of 10,000", "`SELECT … IN`, batches of 10,000"];
    let [filter, selects] = measure_rates(bench, names, measure).await?;
    bench.report.add_ratio(
        "200,000 keys by BF.MEXISTS, against SELECT … IN",
        filter / selects,
        Goal::AtLeast(10.0),
    );
    Ok(())
}

fn build_peer_load<'a>(bench: &Bench<'_>, command: &'a str, key_count: u64) -> RespLoad<'a> {
    let port = bench.stack.redis.nodes[0].port;
    RespLoad { port, has_password: false, command, key_count, depth: 1, request_count: UNPIPELINED_REQUESTS }
}

async fn compare_filter_checks(bench: &Bench<'_>, origin: &Origin) -> Result<()> {
    let peer = build_peer_load(bench, "BF.EXISTS bf:user_ids 9__rand_int__", 1_000_000_000);
    let own = RespLoad { port: origin.resp.port, has_password: true, ..peer };
    let measure_pipelined = |load| RespLoad { depth: 100, request_count: 3_000_000, ..load }.measure_rate();
    let measure = async || Ok([measure_pipelined(own).await?, measure_pipelined(peer).await?]);
    let names = ["`BF.EXISTS`, 100 deep, Nullgate", "`BF.EXISTS`, 100 deep, RedisBloom"];
    let [own_rate, peer_rate] = measure_rates(bench, names, measure).await?;
    let scenario = format!("BF.EXISTS, {CONNECTION_COUNT} connections");
    let report = &bench.report;
    report.add_ratio(
        &format!("{scenario}, 100 deep, against RedisBloom"),
        own_rate / peer_rate,
        Goal::AtLeast(2.0),
    );

    let select = "SELECT id, name, email FROM users WHERE id = 9000123456789";
    let measure = async || {
        let select_rate =
            measure_select_rate(bench.stack.mysql.port, select, UNPIPELINED_REQUESTS / 2).await?;
        Ok([own.measure_rate().await?, peer.measure_rate().await?, select_rate])
    };
    let names = [
        "`BF.EXISTS`, no pipeline, Nullgate",
        "`BF.EXISTS`, no pipeline, RedisBloom",
        "Absent SELECTs, MySQL",
    ];
    let [own_rate, peer_rate, select_rate] = measure_rates(bench, names, measure).await?;
    report.add_ratio(
        &format!("{scenario}, no pipeline, against RedisBloom"),
        own_rate / peer_rate,
        Goal::AtLeast(0.8),
    );
    report.add_ratio(
        &format!("{scenario}, no pipeline, against SELECTs"),
        own_rate / select_rate,
        Goal::AtLeast(2.0),
    );
    Ok(())
}

async fn compare_cached_rows(bench: &Bench<'_>) -> Result<()> {
    let (stack, redis) = (&bench.stack, &bench.stack.redis.nodes[0]);
    stack.mysql.run_sql(&USERS_TABLE.replace("users", "hot_users")).await?;
    let values = format!("{FIRST_HOT_ID} + n - 1, CONCAT('user ', n), CONCAT('user', n, '@example.com')");
    stack.mysql.insert_rows("hot_users", &values, HOT_ROWS).await?;
    let resource = "[resources.users]\ntable = 'hot_users'\nkey = 'id'\ncolumns = ['id', 'name', 'email']\n";
    let origin =
        Origin::start(stack.install_without_redis(&[RESP_CONFIG, resource, RENAMED_KEYS_CONFIG].concat())?)
            .await?;
    origin.wait_until_protected().await?;
    let ids = Vec::from_iter(FIRST_HOT_ID..FIRST_HOT_ID + HOT_ROWS);
    let names: Vec<_> = ids.iter().map(|id| format!("user:{id}")).collect();
    let rows: Vec<String> = origin.resp.query(cmd("MGET").arg(&names)).await?;
    ensure!(rows.iter().all(|row| row.contains("@example.com")), "a row is missing");
    redis.query::<()>(cmd("MSET").arg(Vec::from_iter(names.iter().zip(&rows)))).await?;
    redis.query::<()>(cmd("BF.MADD").arg("bf:user_ids").arg(&ids)).await?;

    let peer_check = build_peer_load(bench, "BF.EXISTS bf:user_ids 1__rand_int__", HOT_ROWS);
    let peer_get = RespLoad { command: "GET user:1__rand_int__", ..peer_check };
    let own_get = RespLoad { port: origin.resp.port, has_password: true, ..peer_get };
    let measure = async || {
        let seconds_per_row =
            peer_check.measure_rate().await?.recip() + peer_get.measure_rate().await?.recip();
        Ok([own_get.measure_rate().await?, seconds_per_row.recip()])
    };
    let names = ["Cached rows by `GET`, in-memory store", "Cached rows by `BF.EXISTS` and `GET`, Redis"];
    let [own_rate, peer_rate] = measure_rates(bench, names, measure).await?;
    let name = "cached row by one GET from memory, against BF.EXISTS and GET on Redis";
    bench.report.add_ratio(name, own_rate / peer_rate, Goal::AtLeast(1.8));
    stack.mysql.run_sql("DROP TABLE hot_users").await.map(drop)
}

/// Runs an application that was written for RedisBloom, with only its connection settings changed.
async fn flood_textbook_application(bench: &Bench<'_>, origin: &Origin) -> Result<()> {
    const REQUEST_COUNT: u64 = 100_000;
    eprintln!("Measuring: the textbook application");
    let (mysql, port) = (&bench.stack.mysql, find_free_port());
    let mut server = build_python_command("gunicorn")?;
    server.args(
        format!("--chdir xtask/peers --workers 2 --threads 4 --bind 127.0.0.1:{port} article:app").split(' '),
    );
    server.env("REDIS_PORT", origin.resp.port.to_string()).env("REDIS_PASSWORD", INTERNAL_TOKEN);
    server.env("MYSQL_PORT", mysql.port.to_string()).env("MYSQL_DATABASE", "app");
    let mut process = Process::spawn(server, origin.installation.directory.path().join("gunicorn.log"))?;
    process.stop_signal = Signal::SIGTERM;
    process.wait_for_port(port).await?;

    let (application, reads_before) = (HttpClient::new(port), mysql.count_table_reads("users").await?);
    let flood = application
        .flood(8, (0..REQUEST_COUNT).map(|index| format!("/users/{}", 2 * ROWS + 7 * index)))
        .await?;
    ensure!(flood.count_by_status(404) == REQUEST_COUNT, "{:?}", flood.replies);
    let table_reads = mysql.count_table_reads("users").await? - reads_before;
    let name = "the textbook application on Nullgate, table reads for 100,000 absent ids";
    bench.report.add_ratio(name, table_reads as f64, Goal::AtMost(9.0));

    let id = mysql.run_sql("INSERT INTO users (name) VALUES ('just inserted')").await?.last_insert_id();
    let reply = application.get(format!("/users/{id}")).await?;
    ensure!(reply.body.contains("just inserted"), "the application did not serve a new row: {reply:?}");
    mysql.run_sql(&format!("DELETE FROM users WHERE id = {id}")).await.map(drop)
}
