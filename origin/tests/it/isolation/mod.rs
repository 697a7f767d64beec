//! The fault of one table, transaction, link or clock must not affect the other resources, or stop the origin.

mod builds;
mod large_events;
mod many_resources;
mod start_up;
mod tables;

use crate::app::*;
use crate::probes::*;

const ABSENT_OTHER: &str = "/others/150";

/// Copies `users` to the table `others`, and returns the configuration of both.
async fn add_other_resource(stack: &Stack) -> Result<String> {
    stack.mysql.run_sql("CREATE TABLE others LIKE users; INSERT INTO others SELECT * FROM users").await?;
    Ok(build_users_config() + &format_resource("others", "others", "id", &["name"], ""))
}

/// Asserts that `origin` follows the binlog, and that the filter of `users` stops absent ids.
async fn assert_users_protected(stack: &Stack, origin: &Origin) -> Result<()> {
    let id = stack.mysql.run_sql("INSERT INTO users (name) VALUES ('new')").await?.last_insert_id();
    assert_eq!(origin.public.get(format!("/users/{id}")).await?.status, 200);
    wait_for_replication(origin, ABSENT_USER).await?;
    wait_until_all_stopped(origin, 10, || format_user_paths(5_000..5_100)).await
}

/// Repeats a flood of absent keys until the filter stops all of them. A stall of the machine may fail one flood.
async fn wait_until_all_stopped<P: Iterator<Item = String>>(
    origin: &Origin,
    concurrency: usize,
    list_paths: impl Fn() -> P,
) -> Result<()> {
    let is_stopped = |flood: Flood| flood.count_by_responder("origin filter") == flood.latencies.len() as u64;
    let outcome = wait_until(TIMEOUT, async || {
        origin.public.flood(concurrency, list_paths()).await.is_ok_and(is_stopped)
    });
    outcome.await.map(drop).map_err(|error| error.context(origin.process.read_log()))
}
