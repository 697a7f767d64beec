//! The read barrier, with a fake source and a paused clock.

use std::time::Duration;

use futures_util::future::join_all;
use nullgate_shared::filter::FilterKind;
use nullgate_shared::key::Key;
use nullgate_shared::layer::Layer;
use tokio::time::{Instant, sleep, timeout};

use super::barrier::{BARRIER_TIMEOUT, MAX_CACHE_LAG};
use super::runner::ROUNDS_PER_SECOND;
use crate::app::harness::{ABSENT_ID, Deployment, expect_row};
use crate::lookup::Lookup;

#[tokio::test(start_paused = true)]
async fn a_miss_waits_until_the_leader_has_applied_earlier_commits() {
    let deployment = Deployment::new(FilterKind::Exact);
    let origin = deployment.start_protected_origin().await;
    deployment.source.modify(|server| server.is_stream_paused = true);
    deployment.commit_row(ABSENT_ID, Some("inserted"));
    let mut read = Box::pin(origin.read_row(ABSENT_ID));
    assert!(timeout(BARRIER_TIMEOUT / 2, &mut read).await.is_err());
    deployment.source.modify(|server| server.is_stream_paused = false);
    assert_eq!(read.await, expect_row("inserted", Layer::Mysql));
}

#[tokio::test(start_paused = true)]
async fn while_the_leader_lags_the_table_answers_and_only_the_first_miss_waits() {
    let deployment = Deployment::new(FilterKind::Exact);
    let origin = deployment.start_protected_origin().await;
    deployment.source.modify(|server| server.is_stream_paused = true);
    deployment.commit_row(ABSENT_ID, Some("inserted"));
    assert_eq!(origin.read_row(ABSENT_ID).await, expect_row("inserted", Layer::Mysql));
    sleep(BARRIER_TIMEOUT).await;
    let started_at = Instant::now();
    assert_eq!(origin.read_row(ABSENT_ID + 1).await, Ok((None, Layer::Mysql)));
    assert!(started_at.elapsed() < BARRIER_TIMEOUT / 10);
}

#[tokio::test(start_paused = true)]
async fn during_an_import_the_replica_advances_and_a_late_miss_waits_for_the_end() {
    let deployment = Deployment::new(FilterKind::Exact);
    let origin = deployment.start_protected_origin().await;
    let get_sequence = || origin.resource.replica.lock_filter().get_position().unwrap().sequence;
    // Each transaction takes the fake source a millisecond.
    for id in 1_000..2_500 {
        deployment.commit_row(id, Some("imported"));
    }
    assert_eq!(origin.read_row(ABSENT_ID).await, Ok((None, Layer::Mysql)));
    assert!(get_sequence() > 500, "{}", get_sequence());
    sleep(BARRIER_TIMEOUT / 5).await;
    assert_eq!(origin.read_row(ABSENT_ID + 1).await, Ok((None, Layer::Filter)));
}

#[tokio::test(start_paused = true)]
async fn concurrent_misses_share_one_round() {
    let deployment = Deployment::new(FilterKind::Exact);
    let origin = deployment.start_protected_origin().await;
    let count_before = deployment.source.inspect(|server| server.barrier_count);
    let answers = join_all((1_000..2_000).map(|id| origin.read_row(id))).await;
    assert!(answers.iter().all(|answer| *answer == Ok((None, Layer::Filter))));
    assert_eq!(deployment.source.inspect(|server| server.barrier_count) - count_before, 1);
}

#[tokio::test(start_paused = true)]
async fn public_misses_are_rate_limited_and_confirmations_are_not() {
    let deployment = Deployment::new(FilterKind::Exact);
    let origin = deployment.start_protected_origin().await;
    let round_count = 2 * ROUNDS_PER_SECOND;
    let started_at = Instant::now();
    for _ in 0..round_count {
        origin.read_row(ABSENT_ID).await.unwrap();
    }
    assert!(started_at.elapsed() > Duration::from_millis(1_900), "{:?}", started_at.elapsed());
    let started_at = Instant::now();
    for _ in 0..round_count {
        origin.followed.barrier.wait_for_commit().await;
    }
    assert!(started_at.elapsed() < Duration::from_secs(1), "{:?}", started_at.elapsed());
}

#[tokio::test(start_paused = true)]
async fn cached_rows_are_served_for_ten_seconds_after_the_last_successful_round() {
    let deployment = Deployment::new(FilterKind::Bloom);
    let origin = deployment.start_protected_origin().await;
    origin.read_row(1).await.unwrap();
    deployment.source.modify(|server| server.is_stream_paused = true);
    deployment.commit_row(1, Some("updated"));
    sleep(MAX_CACHE_LAG - Duration::from_secs(1)).await;
    assert_eq!(origin.read_row(1).await, expect_row("initial", Layer::Cache));
    sleep(Duration::from_secs(1)).await;
    assert_eq!(origin.read_row(1).await, expect_row("updated", Layer::Mysql));
}

#[tokio::test(start_paused = true)]
async fn without_mysql_no_key_is_reported_absent() {
    let deployment = Deployment::new(FilterKind::Exact);
    let origin = deployment.start_protected_origin().await;
    deployment.source.modify(|server| server.is_down = true);
    assert_eq!(origin.read_row(ABSENT_ID).await.unwrap_err().layer, Layer::Shed);
    deployment.source.modify(|server| server.is_down = false);
    origin.wait_until_protected().await;
}

#[tokio::test(start_paused = true)]
async fn max_staleness_lets_a_miss_use_an_earlier_round() {
    let mut deployment = Deployment::new(FilterKind::Exact);
    deployment.config.max_staleness = Duration::from_secs(2);
    let origin = deployment.start_protected_origin().await;
    deployment.source.modify(|server| server.is_stream_paused = true);
    deployment.commit_row(ABSENT_ID, Some("inserted"));
    assert_eq!(origin.read_row(ABSENT_ID).await, Ok((None, Layer::Filter)));
    sleep(deployment.config.max_staleness).await;
    assert_eq!(origin.read_row(ABSENT_ID).await, expect_row("inserted", Layer::Mysql));
}

#[tokio::test(start_paused = true)]
async fn internal_misses_wait_only_for_their_round_and_leave_the_public_rate_as_it_is() {
    let deployment = Deployment::new(FilterKind::Exact);
    let origin = deployment.start_protected_origin().await;
    let measure_misses = async |is_urgent| {
        let started_at = Instant::now();
        for _ in 0..ROUNDS_PER_SECOND {
            let lookup = Lookup { is_urgent, ..origin.build_lookup() };
            assert_eq!(lookup.check_filter(&[Key::integer(1), Key::integer(ABSENT_ID)]).await, [true, false]);
        }
        started_at.elapsed()
    };
    // Each position read takes the fake source a millisecond.
    assert!(measure_misses(true).await < Duration::from_millis(250));
    assert!(measure_misses(false).await > Duration::from_millis(950));
}

#[tokio::test(start_paused = true)]
async fn stale_if_error_answers_during_an_outage_until_it_expires() {
    let mut deployment = Deployment::new(FilterKind::Exact);
    deployment.config.stale_if_error = Duration::from_mins(10);
    let origin = deployment.start_protected_origin().await;
    origin.read_row(1).await.unwrap();
    deployment.source.modify(|server| server.is_down = true);
    for delay in [Duration::ZERO, Duration::from_secs(595)] {
        sleep(delay).await;
        assert_eq!(origin.read_row(ABSENT_ID).await, Ok((None, Layer::Filter)));
        assert_eq!(origin.read_row(1).await, expect_row("initial", Layer::Cache));
    }
    sleep(Duration::from_secs(5)).await;
    let expired_at = Instant::now();
    for id in [1, ABSENT_ID] {
        assert_eq!(origin.read_row(id).await.unwrap_err().layer, Layer::Shed);
    }
    assert_eq!(expired_at.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn stale_if_error_does_not_apply_while_only_the_leader_lags() {
    let mut deployment = Deployment::new(FilterKind::Exact);
    deployment.config.stale_if_error = Duration::from_mins(10);
    let origin = deployment.start_protected_origin().await;
    deployment.source.modify(|server| server.is_stream_paused = true);
    deployment.commit_row(ABSENT_ID, Some("inserted"));
    sleep(2 * MAX_CACHE_LAG).await;
    assert_eq!(origin.build_lookup().check_filter(&[Key::integer(ABSENT_ID)]).await, [true]);
    assert_eq!(origin.read_row(ABSENT_ID).await, expect_row("inserted", Layer::Mysql));
}
