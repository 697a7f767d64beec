//! Concurrent writers and readers under faults, checked against the consistency guarantee.
//!
//! The suite injects each fault once. `cargo xtask history` configures a long run through
//! environment variables, and `cargo xtask mutants` shows that the check can fail.

mod check;
mod clients;
mod endpoints;
mod faults;
mod neighbor;

use std::sync::Arc;
use std::time::Duration;

use self::clients::Clients;
use self::faults::System;
use crate::app::*;

fn read_setting(name: &str) -> Option<u64> {
    std::env::var(format!("NULLGATE_HISTORY_{name}")).ok().map(|value| value.parse().expect("a number"))
}

/// With no `topology`, one origin uses the in-memory store.
async fn run_history(topology: Option<Topology>, users_filter: &str, tokens_filter: &str) -> Result<()> {
    // One run uses two cores fully. Several at once would only time each other out.
    static EXCLUSIVE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _guard = EXCLUSIVE.lock().await;
    let seed = read_setting("SEED").unwrap_or(1);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut system = System::start(topology, users_filter, tokens_filter).await?;
    let clients = Arc::new(Clients::new(&system));
    let mut tasks = clients.start(seed);

    let mut kinds = system.list_faults();
    if let Ok(name) = std::env::var("NULLGATE_HISTORY_ONLY_FAULT") {
        kinds.retain(|fault| format!("{fault:?}") == name);
    }
    let (min_faults, min_operations) =
        (read_setting("FAULTS").unwrap_or(kinds.len() as u64), read_setting("OPERATIONS").unwrap_or(0));
    let mut fault_count = 0;
    while fault_count < min_faults || clients.get_operation_count() < min_operations {
        if fault_count % kinds.len() as u64 == 0 {
            random.shuffle(&mut kinds);
        }
        let fault = kinds[fault_count as usize % kinds.len()];
        let start = clients.get_elapsed();
        system.inject_fault(fault, &mut random, &clients).await?;
        // Protection must recover automatically. The delay then lets inconsistencies surface.
        for origin in &system.origins {
            origin.wait_until_protected().await.map_err(|error| error.context(format!("after {fault:?}")))?;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
        clients.read_written_since(start).await;
        fault_count += 1;
    }
    if let Some(result) = tasks.try_join_next() {
        anyhow::bail!("a client ended early: {result:?}");
    }
    tasks.shutdown().await;
    clients.read_written_since(Duration::ZERO).await;

    let history = clients.history.lock().unwrap();
    let violations = history.find_violations();
    println!(
        "{} operations under {fault_count} faults with seed {seed}: {}",
        clients.get_operation_count(),
        history.format_summary()
    );
    assert!(
        violations.is_empty(),
        "{} violations of the promise, such as:\n{}",
        violations.len(),
        violations[..violations.len().min(3)].join("\n")
    );
    history.assert_covers_every_path(system.has_resp);
    // Every write was logged. Only a Redis rollback can leave a stale cache entry.
    for log in system.origins.iter().map(|origin| origin.process.read_log()) {
        assert!(
            log.lines().all(|line| !line.contains("repairing a change") || line.contains("cache entries")),
            "{log}"
        );
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn bloom_satisfies_the_consistency_guarantee() -> Result<()> {
    run_history(Some(Topology::from_env()?), "bloom", "bloom").await
}

#[tokio::test(flavor = "multi_thread")]
async fn exact_satisfies_the_consistency_guarantee_behind_sentinel() -> Result<()> {
    run_history(Some(Topology::Sentinel), "exact", "cuckoo").await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_satisfies_the_consistency_guarantee() -> Result<()> {
    run_history(Some(Topology::Cluster), "cuckoo", "bloom").await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_in_memory_store_satisfies_the_consistency_guarantee() -> Result<()> {
    run_history(None, "cuckoo", "bloom").await
}
