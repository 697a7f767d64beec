//! The origin on MySQL without GTIDs and on MariaDB, against the origin on MySQL with them.

use std::time::Duration;

use anyhow::Result;
use xtask::mysql::{Mysql, execute};
use xtask::origin::Origin;
use xtask::redis::Topology;
use xtask::server::Server;
use xtask::stack::{HIGH_RATE_LIMIT_CONFIG, Stack, USERS_CONFIG};

use super::comparison::{ABSENT_IDS, Candidate, HOT_IDS, skip_preparation};
use super::origin::{FLOOD, LOAD};
use super::{BUFFER_POOL, Bench, HOT_ROWS, ROWS};

const NAMES: [&str; 3] = ["Nullgate, GTIDs", "Nullgate, no GTIDs", "Nullgate, MariaDB"];
const WRITE_INTERVAL: Duration = Duration::from_millis(20);

pub async fn run(bench: &Bench<'_>) -> Result<()> {
    let (no_gtids, mariadb) =
        (start_stack(bench, Server::NoGtids).await?, start_stack(bench, Server::Mariadb).await?);
    let stacks = [&bench.stack, &no_gtids, &mariadb];
    let mut origins = Vec::new();
    for stack in stacks {
        let origin = stack.start_origin(&[USERS_CONFIG, HIGH_RATE_LIMIT_CONFIG].concat()).await?;
        origin.public.flood(32, (1..=HOT_ROWS).map(|id| format!("/users/{id}"))).await?;
        origins.push(origin);
    }
    tokio::select! {
        result = compare_servers(bench, stacks, &origins) => result?,
        result = futures_util::future::try_join_all(stacks.map(|stack| write_periodically(&stack.mysql))) => drop(result?),
    }
    for origin in &origins {
        super::ensure_nothing_was_shed(origin).await?;
    }
    Ok(())
}

/// Starts a stack on `server` with `ROWS` users.
async fn start_stack(bench: &Bench<'_>, server: Server) -> Result<Stack> {
    let stack =
        Stack::start_on(server, &bench.binary_directory.join("nullgate"), Topology::Single, &[BUFFER_POOL])
            .await?;
    stack.mysql.create_users(ROWS).await?;
    Ok(stack)
}

/// Commits an update every `WRITE_INTERVAL`, because the servers differ most in how the origin verifies that
/// a commit is visible.
async fn write_periodically(mysql: &Mysql) -> Result<()> {
    let (mut session, mut ticks) = (mysql.open_session().await?, tokio::time::interval(WRITE_INTERVAL));
    loop {
        ticks.tick().await;
        execute(&mut session, &format!("UPDATE users SET email = UUID() WHERE id = {ROWS}")).await?;
    }
}

async fn compare_servers(bench: &Bench<'_>, stacks: [&Stack; 3], origins: &[Origin]) -> Result<()> {
    // `compare_candidates` already counts the CPU time of the first stack's servers.
    let get_server_processes =
        |index: usize| [&stacks[index].mysql.process, &stacks[index].redis.nodes[0].process];
    let processes = [0, 1, 2].map(|index| {
        let extra_processes = get_server_processes(index).into_iter().filter(|_| index > 0);
        [&origins[index].process].into_iter().chain(extra_processes).collect::<Vec<_>>()
    });
    for (scenario, load, keys, status) in
        [("absent id", FLOOD, ABSENT_IDS, 404), ("cached row", LOAD, HOT_IDS, 200)]
    {
        let candidates = [0, 1, 2].map(|index| Candidate {
            name: NAMES[index],
            port: origins[index].public.port,
            prefix: "/users",
            keys,
            status,
            processes: &processes[index],
        });
        let [gtids, others @ ..] = bench
            .compare_candidates(&format!("each server, {scenario}"), load, candidates, skip_preparation)
            .await?;
        let [no_gtids, mariadb] =
            others.map(|summary| format!("{:.2}", summary.requests_per_second / gtids.requests_per_second));
        let with_gtids = format!("{:.0}", gtids.requests_per_second);
        bench.report.add_row(
            "Servers",
            [
                ("Path", scenario.to_owned()),
                ("Requests/s with GTIDs", with_gtids),
                ("Without", no_gtids),
                ("MariaDB", mariadb),
            ],
        );
    }
    Ok(())
}
