//! The overhead of commits that change no resource, or one of many.

use std::time::{Duration, Instant};

use super::*;

const RESOURCE_COUNT: usize = 50;

async fn start_origin() -> Result<(Stack, Origin)> {
    let stack = start_single_redis_with_users().await?;
    stack.mysql.run_sql("CREATE TABLE unserved (id SERIAL); CREATE TABLE idle LIKE users").await?;
    let idle = (1..RESOURCE_COUNT)
        .map(|number| format_resource(&format!("idle{number}"), "idle", "id", &["name"], "filter = 'exact'"));
    let origin = stack.start_origin(&(build_users_config() + &idle.collect::<String>())).await?;
    Ok((stack, origin))
}

#[tokio::test]
async fn commits_to_other_tables_are_cheap_without_waiters_and_do_not_delay_read_barriers() -> Result<()> {
    let (stack, origin) = start_origin().await?;
    let count_position_reads = async || origin.sum_metric(&["position_reads_total"]).await;
    let (reads, bytes, started_at) =
        (count_position_reads().await?, stack.redis.nodes[0].get_received_bytes().await?, Instant::now());
    let mut session = stack.mysql.open_session().await?;
    let mut ticks = tokio::time::interval(Duration::from_millis(2));
    for _ in 0..2_500 {
        ticks.tick().await;
        execute(&mut session, "INSERT INTO unserved VALUES ()").await?;
    }
    let (reads, bytes) =
        (count_position_reads().await? - reads, stack.redis.nodes[0].get_received_bytes().await? - bytes);
    let [reads, bytes] = [reads, bytes].map(|count| count / started_at.elapsed().as_secs_f64());
    println!("{reads:.1} position reads and {bytes:.0} bytes a second");
    assert!(reads <= 20.0 && bytes <= 100_000.0, "{reads} reads and {bytes} bytes a second");

    // A leader that advanced its checkpoint only once per round would need a round for each request.
    let count_rounds = async || stack.redis.nodes[0].count_calls("smembers").await;
    let before = count_rounds().await?;
    for _ in 0..100 {
        execute(&mut session, "INSERT INTO unserved VALUES ()").await?;
        assert_eq!(origin.public.get(ABSENT_USER).await?.get_responder(), "origin filter");
    }
    assert!(count_rounds().await? - before < 50);
    Ok(())
}

#[tokio::test]
async fn a_commit_to_one_resource_does_not_rewrite_the_state_of_the_others() -> Result<()> {
    let (stack, origin) = start_origin().await?;
    let get_field_size =
        async |name| stack.redis.run_command::<usize>(&format!("HSTRLEN {LEADER_KEYS}:state {name}")).await;
    let (bytes, started_at) = (stack.redis.nodes[0].get_received_bytes().await?, Instant::now());
    for _ in 0..200 {
        assert_eq!(origin.internal.send("POST", "/users", json!({"name": "new"})).await?.status, 201);
    }
    let max_bytes = 200.0 * 4_000.0 + started_at.elapsed().as_secs_f64() * 100_000.0;
    let bytes = stack.redis.nodes[0].get_received_bytes().await? - bytes;
    assert!(bytes < max_bytes, "{bytes} bytes for 200 commits");
    // The audit's first passes also change some resources.
    assert!(get_field_size("document").await? > 3 * get_field_size("recent").await?);
    Ok(())
}
