//! MySQL restarts: the replicator resumes only if the binlog history is provably unchanged.

use std::process::Command;

use super::*;

/// Inserts a user that the binlog doesn't show, which only a rebuild finds.
const UNLOGGED: &str = "SET sql_log_bin = 0; INSERT INTO users VALUES (777, 'unlogged', NULL)";

#[tokio::test]
async fn a_clean_restart_keeps_the_filter_and_the_cache() -> Result<()> {
    let mut stack = start_servers_with_users().await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    warm_cache(&origin, "/users/1").await?;
    // Restarts MySQL before the replicator has read any transaction.
    stack.mysql.restart_cleanly().await?;
    wait_for_replication(&origin, ABSENT_USER).await?;

    origin.process.send_signal(Signal::SIGSTOP);
    for id in [301, 302] {
        stack.mysql.run_sql(&format!("INSERT INTO users VALUES ({id}, '', NULL); FLUSH BINARY LOGS")).await?;
        stack.mysql.restart_cleanly().await?;
    }
    origin.process.send_signal(Signal::SIGCONT);
    wait_for_replication(&origin, ABSENT_USER).await?;
    assert_eq!(origin.public.flood(1, format_user_paths([301, 302])).await?.count_by_status(200), 2);
    assert_eq!(get_build_count(&origin, "users").await, 1, "{}", origin.process.read_log());
    assert_eq!(origin.public.get("/users/1").await?.get_responder(), "origin cache");
    Ok(())
}

#[tokio::test]
async fn a_crash_costs_a_rebuild_even_if_a_clean_restart_follows() -> Result<()> {
    let mut stack = start_servers_with_users().await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    origin.process.send_signal(Signal::SIGSTOP);
    // Simulates a crash that truncates the binlog.
    stack.mysql.run_sql(&format!("SET GLOBAL innodb_flush_log_at_trx_commit = 1; {UNLOGGED}")).await?;
    stack.mysql.restart().await?;
    stack.mysql.restart_cleanly().await?;
    origin.process.send_signal(Signal::SIGCONT);
    wait_for_replication(&origin, ABSENT_USER).await?;
    assert_eq!(origin.public.get("/users/777").await?.status, 200);
    assert!(origin.process.read_log().contains("did not shut down cleanly"));
    Ok(())
}

#[tokio::test]
async fn a_backup_that_is_restored_and_reaches_the_same_gtids_costs_a_rebuild() -> Result<()> {
    let mut stack = start_servers_with_users().await?;
    let (data, backup) = (stack.mysql.get_data_directory(), tempfile::tempdir()?);
    stack.mysql.process.stop().await?;
    xtask::tools::run_command(Command::new("cp").arg("-R").arg(&data).arg(backup.path()))?;
    stack.mysql.restart().await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    stack.mysql.run_sql("INSERT INTO users VALUES (301, 'lost', NULL)").await?;
    wait_for_replication(&origin, ABSENT_USER).await?;

    origin.process.send_signal(Signal::SIGSTOP);
    stack.mysql.process.stop().await?;
    std::fs::remove_dir_all(&data)?;
    std::fs::rename(backup.path().join("data"), &data)?;
    stack.mysql.restart().await?;
    // The same GTID, in a file of the same name and length that ends cleanly.
    stack.mysql.run_sql("INSERT INTO users VALUES (302, 'kept', NULL)").await?;
    stack.mysql.restart_cleanly().await?;
    origin.process.send_signal(Signal::SIGCONT);
    wait_for_replication(&origin, ABSENT_USER).await?;
    assert_eq!(origin.public.get("/users/302").await?.status, 200);
    assert!(origin.process.read_log().contains("is another file than it was"));
    Ok(())
}
