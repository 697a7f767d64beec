//! The replicator on the in-memory store, with a fake source and a paused clock.

use std::time::Duration;

use nullgate_shared::filter::FilterKind;
use nullgate_shared::layer::Layer;
use tokio::time::Instant;

use crate::app::harness::{ABSENT_ID, Deployment, RESOURCE, ROW_COUNT, TestOrigin, expect_row, wait_until};
use crate::model::job::Job;
use crate::store::LOCK_TTL;

async fn run_job(origin: &TestOrigin, job: Job) {
    let connection = origin.followed.client.get_connection().unwrap();
    connection.request_job(job, RESOURCE).await.unwrap();
    wait_until(async || connection.list_jobs().await.unwrap().is_empty()).await;
}

#[tokio::test(start_paused = true)]
async fn rows_that_change_during_a_scan_reach_the_new_generation() {
    for kind in FilterKind::ALL {
        let deployment = Deployment::new(kind);
        deployment.source.modify(|server| server.is_scan_paused = true);
        let origin = deployment.start_origin().await;
        deployment.source.wait_until(|server| server.scan_count == 1).await;
        deployment.commit_row(ABSENT_ID, Some("inserted"));
        deployment.commit_row(1, None);
        deployment.commit_row(1, Some("inserted again"));
        origin.followed.barrier.wait_for_commit().await;
        assert!(deployment.read_state().await.generation.is_none());

        deployment.source.modify(|server| server.is_scan_paused = false);
        origin.wait_until_protected().await;
        assert_eq!(origin.read_row(ABSENT_ID).await, expect_row("inserted", Layer::Mysql), "{kind:?}");
        assert_eq!(origin.read_row(1).await, expect_row("inserted again", Layer::Mysql), "{kind:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_filter_that_supports_deletion_answers_for_a_deleted_key() {
    for (kind, expected) in [
        (FilterKind::Bloom, Layer::Mysql),
        (FilterKind::Cuckoo, Layer::Filter),
        (FilterKind::Exact, Layer::Filter),
    ] {
        let deployment = Deployment::new(kind);
        let origin = deployment.start_protected_origin().await;
        deployment.commit_row(7, None);
        origin.followed.barrier.wait_for_commit().await;
        assert_eq!(origin.read_row(7).await, Ok((None, expected)), "{kind:?}");
        assert_eq!(deployment.read_state().await.generation.unwrap().count_keys(), ROW_COUNT - 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_follower_takes_over_when_the_lock_expires_and_resumes_without_a_scan() {
    let deployment = Deployment::new(FilterKind::Bloom);
    let leader = deployment.start_protected_origin().await;
    let follower = deployment.start_protected_origin().await;
    follower.read_row(1).await.unwrap();
    assert!(leader.followed.replicator.is_leader() && !follower.followed.replicator.is_leader());

    drop(leader);
    let crashed_at = Instant::now();
    deployment.commit_row(ABSENT_ID, Some("inserted"));
    wait_until(async || follower.followed.replicator.is_leader()).await;
    assert!(crashed_at.elapsed() < LOCK_TTL + Duration::from_secs(1));
    follower.wait_until_protected().await;
    assert_eq!(follower.read_row(ABSENT_ID).await, expect_row("inserted", Layer::Mysql));
    assert_eq!(follower.read_row(1).await, expect_row("initial", Layer::Cache));
    assert_eq!(deployment.source.inspect(|server| server.scan_count), 1);
}

#[tokio::test(start_paused = true)]
async fn a_purged_binlog_costs_a_rebuild_and_the_cache() {
    let deployment = Deployment::new(FilterKind::Bloom);
    let origin = deployment.start_protected_origin().await;
    origin.read_row(1).await.unwrap();
    deployment.source.modify(|server| {
        server.commit_row(ABSENT_ID, Some("inserted"));
        server.commit_row(1, Some("updated"));
        server.purge_binlog();
    });
    origin.wait_until_protected().await;
    assert_eq!(origin.read_row(ABSENT_ID).await, expect_row("inserted", Layer::Mysql));
    assert_eq!(origin.read_row(1).await, expect_row("updated", Layer::Mysql));
    assert_eq!(deployment.read_state().await.builds_finished, 2);
}

#[tokio::test(start_paused = true)]
async fn a_new_origin_loads_a_published_snapshot_and_the_journal_after_it() {
    for kind in FilterKind::ALL {
        let deployment = Deployment::new(kind);
        let leader = deployment.start_protected_origin().await;
        for id in [201, 202] {
            deployment.commit_row(id, Some("inserted"));
            leader.followed.barrier.wait_for_commit().await;
            run_job(&leader, Job::Publish).await;
        }
        let generation = deployment.read_state().await.generation.unwrap();
        assert_eq!(generation.snapshot.position, generation.head);
        deployment.commit_row(203, Some("inserted"));

        let follower = deployment.start_protected_origin().await;
        for id in 201..=203 {
            assert_eq!(follower.read_row(id).await, expect_row("inserted", Layer::Mysql), "{kind:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_requested_rebuild_finds_unlogged_rows_while_the_old_filter_serves() {
    let deployment = Deployment::new(FilterKind::Bloom);
    let origin = deployment.start_protected_origin().await;
    deployment.source.modify(|server| {
        server.rows.insert(ABSENT_ID, "unlogged".to_owned());
        server.is_scan_paused = true;
    });
    run_job(&origin, Job::Rebuild).await;
    assert_eq!(origin.read_row(u64::MAX).await, Ok((None, Layer::Filter)));
    deployment.source.modify(|server| server.is_scan_paused = false);
    wait_until(async || origin.read_row(ABSENT_ID).await == expect_row("unlogged", Layer::Mysql)).await;
}

#[tokio::test(start_paused = true)]
async fn the_audit_repairs_an_unlogged_write_within_five_seconds() {
    for id in [1, ABSENT_ID] {
        let deployment = Deployment::new(FilterKind::Bloom);
        let origin = deployment.start_protected_origin().await;
        origin.read_row(id).await.unwrap();
        wait_until(async || deployment.read_state().await.audit.baseline.is_some()).await;
        deployment.source.modify(|server| {
            server.rows.insert(id, "unlogged".to_owned());
            server.stats.version.updated_at = Some(1);
        });
        let written_at = Instant::now();
        wait_until(async || origin.read_row(id).await == expect_row("unlogged", Layer::Mysql)).await;
        assert!(written_at.elapsed() < Duration::from_secs(5));
        assert_eq!(deployment.read_state().await.audit.report.mismatches.get_total(), 1, "id {id}");
    }
}
