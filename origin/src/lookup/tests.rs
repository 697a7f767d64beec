//! The lookup and its loads, with a fake source and a paused clock.

use std::time::Duration;

use futures_util::future::join_all;
use nullgate_shared::filter::FilterKind;
use nullgate_shared::layer::Layer;
use tokio::time::{sleep, timeout};

use super::Freshness;
use crate::app::harness::{Deployment, TestOrigin, expect_row};
use crate::model::cache::LookupKind;

/// Long enough for a read to finish or block.
const PROGRESS_DELAY: Duration = Duration::from_millis(50);

async fn start_origin() -> (Deployment, TestOrigin) {
    let deployment = Deployment::new(FilterKind::Bloom);
    let origin = deployment.start_protected_origin().await;
    deployment.source.modify(|server| server.select_count = 0);
    (deployment, origin)
}

#[tokio::test(start_paused = true)]
async fn rows_and_sentinels_are_cached_until_their_ttl() {
    let (deployment, origin) = start_origin().await;
    deployment.commit_row(2, None);
    origin.followed.barrier.wait_for_commit().await;
    let read_layers = async || [origin.read_row(1).await.unwrap().1, origin.read_row(2).await.unwrap().1];
    assert_eq!(read_layers().await, [Layer::Mysql, Layer::Mysql]);
    assert_eq!(read_layers().await, [Layer::Cache, Layer::Sentinel]);
    sleep(deployment.config.absent_ttl * 12 / 10).await;
    assert_eq!(read_layers().await, [Layer::Cache, Layer::Mysql]);
    sleep(deployment.config.row_ttl * 12 / 10).await;
    assert_eq!(read_layers().await, [Layer::Mysql, Layer::Mysql]);
}

#[tokio::test(start_paused = true)]
async fn a_sentinel_never_hides_a_row_that_was_just_inserted() {
    let (deployment, origin) = start_origin().await;
    deployment.commit_row(2, None);
    origin.followed.barrier.wait_for_commit().await;
    origin.read_row(2).await.unwrap();
    deployment.source.modify(|server| server.is_stream_paused = true);
    deployment.commit_row(2, Some("inserted"));
    assert_eq!(origin.read_row(2).await, expect_row("inserted", Layer::Mysql));
}

#[tokio::test(start_paused = true)]
async fn concurrent_reads_share_one_select() {
    let (deployment, origin) = start_origin().await;
    let answers = join_all((0..500).map(|index| origin.read_row(1 + index % 50))).await;
    assert!(answers.iter().all(|answer| answer.as_ref().is_ok_and(|(name, _)| name.is_some())));
    assert_eq!(deployment.source.inspect(|server| server.select_count), 1);
}

#[tokio::test(start_paused = true)]
async fn a_select_from_before_a_write_is_neither_shared_nor_cached() {
    let (deployment, origin) = start_origin().await;
    deployment.source.modify(|server| server.is_select_paused = true);
    let mut early_read = Box::pin(origin.read_row(1));
    assert!(timeout(PROGRESS_DELAY, &mut early_read).await.is_err());
    deployment.commit_row(1, Some("updated"));
    origin.followed.barrier.wait_for_commit().await;
    let mut late_read = Box::pin(origin.read_row(1));
    assert!(timeout(PROGRESS_DELAY, &mut late_read).await.is_err());

    deployment.source.modify(|server| server.is_select_paused = false);
    assert_eq!(early_read.await, expect_row("initial", Layer::Mysql));
    assert_eq!(late_read.await, expect_row("updated", Layer::Mysql));
    assert_eq!(origin.read_row(1).await, expect_row("updated", Layer::Cache));
}

#[tokio::test(start_paused = true)]
async fn a_load_that_panics_fails_its_waiters_and_frees_its_keys() {
    let (deployment, origin) = start_origin().await;
    deployment.source.modify(|server| server.select_panics = true);
    let answers = timeout(PROGRESS_DELAY, join_all([origin.read_row(1), origin.read_row(1)])).await.unwrap();
    assert!(answers.iter().all(|answer| answer.as_ref().is_err_and(|problem| problem.layer == Layer::Shed)));
    deployment.source.modify(|server| server.select_panics = false);
    assert_eq!(origin.read_row(1).await, expect_row("initial", Layer::Mysql));
}

#[tokio::test(start_paused = true)]
async fn a_fresh_read_shows_an_update_that_the_leader_has_not_applied() {
    let (deployment, origin) = start_origin().await;
    origin.read_row(1).await.unwrap();
    deployment.source.modify(|server| server.is_stream_paused = true);
    deployment.commit_row(1, Some("updated"));
    assert_eq!(origin.read_row(1).await, expect_row("initial", Layer::Cache));
    assert_eq!(
        origin.read_with(1, LookupKind::Row, Freshness::Latest).await,
        expect_row("updated", Layer::Mysql)
    );
}

#[tokio::test(start_paused = true)]
async fn a_cached_row_answers_for_existence_but_not_the_reverse() {
    let (_deployment, origin) = start_origin().await;
    let check_existence = async || origin.read_with(1, LookupKind::Existence, Freshness::Default).await;
    assert_eq!(check_existence().await, expect_row("", Layer::Mysql));
    assert_eq!(check_existence().await, expect_row("", Layer::Cache));
    assert_eq!(origin.read_row(1).await, expect_row("initial", Layer::Mysql));
    assert_eq!(check_existence().await, expect_row("", Layer::Cache));
}
