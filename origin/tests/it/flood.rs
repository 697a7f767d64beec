//! Floods of absent keys against a table of a million rows.

use crate::app::*;

const MILLION: u64 = 1_000_000;

#[tokio::test]
async fn a_flood_of_absent_ids_does_not_reach_a_table_of_a_million_rows() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_users(MILLION).await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let edge = start_warm_edge(&origin, &format!("/users/{}", MILLION + 1)).await?;
    let mut random = fastrand::Rng::with_seed(1);

    let before = stack.mysql.count_table_reads("users").await?;
    let statements_before = stack.mysql.get_status("Questions").await?;
    let flood = edge
        .api
        .flood(512, format_user_paths((0..100_000).map(|_| random.u64(MILLION + 1..=10_000_000_000))))
        .await?;
    let statement_count = stack.mysql.get_status("Questions").await? - statements_before;
    let after_flood = stack.mysql.count_table_reads("users").await?;
    assert_eq!(flood.count_by_status(404), 100_000);
    assert!(flood.count_by_responder("edge") >= 99_000, "{:?}", flood.replies);
    assert!(after_flood - before < 10, "{} table reads", after_flood - before);
    // One position read per 100 keys, plus the origin's background statements.
    let max_statements = 1_000 + 12 * flood.elapsed.as_secs();
    assert!(statement_count < max_statements, "{statement_count} statements in {:?}", flood.elapsed);

    let adjacent_flood = edge.api.flood(512, format_user_paths(MILLION + 1..=MILLION + 100_000)).await?;
    let read_count = stack.mysql.count_table_reads("users").await? - after_flood;
    assert_eq!(adjacent_flood.count_by_status(404), 100_000);
    assert!(read_count < 20, "{read_count} table reads");

    let origin = &origin;
    let read_quarter = async |quarter: u64| {
        for first in (quarter * MILLION / 4..(quarter + 1) * MILLION / 4).step_by(100) {
            let reply = origin.public.get(format_user_batch(first + 1..=first + 100)).await?;
            assert_eq!(reply.body.matches("\"id\"").count(), 100, "{reply:?}");
        }
        anyhow::Ok(())
    };
    futures_util::future::try_join_all((0..4).map(read_quarter)).await?;
    let sample = edge.api.flood(32, format_user_paths((1..=MILLION).step_by(97))).await?;
    assert_eq!(sample.count_by_status(200), sample.latencies.len() as u64);
    Ok(())
}

#[tokio::test]
async fn a_flood_of_absent_uuids_shares_syncs_and_read_barriers() -> Result<()> {
    let stack = start_servers().await?;
    stack.mysql.create_tokens(MILLION).await?;
    let origin = stack.start_origin(&(build_tokens_config() + HIGH_RATE_LIMIT_CONFIG)).await?;
    let edge = start_warm_edge(&origin, ABSENT_TOKEN).await?;
    let mut random = fastrand::Rng::with_seed(1);

    let before = stack.mysql.count_table_reads("tokens").await?;
    for (api, series, max_rate) in [
        (&edge.api, ["edge_calls_total", "catch_up"], 4.0),
        (&origin.public, ["position_reads_total", "catch_up"], 200.0),
    ] {
        let (start, calls_before) = (std::time::Instant::now(), origin.sum_metric(&series).await?);
        let flood = api
            .flood(256, (0..50_000).map(|_| format!("/tokens/{}", uuid::Uuid::from_u128(random.u128(..)))))
            .await?;
        let call_count = origin.sum_metric(&series).await? - calls_before;
        assert_eq!(flood.count_by_status(404), 50_000, "{:?}", flood.replies);
        assert!(
            call_count <= max_rate * start.elapsed().as_secs_f64().ceil() + 50_000.0 / 100.0,
            "{call_count} syncs or read barriers in {:?}",
            start.elapsed()
        );
    }
    let read_count = stack.mysql.count_table_reads("tokens").await? - before;
    assert!(read_count <= 20, "{read_count} table reads");

    for _ in 0..12 {
        let id = uuid::Uuid::from_u128(random.u128(..));
        assert_eq!(edge.api.get(format!("/tokens/{id}")).await?.status, 404);
        stack.mysql.run_sql(&format!("INSERT INTO tokens VALUES ('{id}', 'new')")).await?;
        assert_eq!(edge.api.get(format!("/tokens/{id}")).await?.status, 200);
    }
    Ok(())
}
