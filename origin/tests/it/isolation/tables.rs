//! One table is dropped, locked or restored.

use super::*;

/// What a dump runs before the rows of a table. MySQL then keeps an exclusive metadata lock.
const START_RESTORE: &str = "DROP TABLE IF EXISTS others; CREATE TABLE others LIKE users; \
    LOCK TABLES others WRITE; ALTER TABLE others DISABLE KEYS; INSERT INTO others VALUES (1, 'restored', NULL)";

#[tokio::test]
async fn a_restore_affects_only_its_resource_also_across_leader_changes() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let config = add_other_resource(&stack).await?;
    let (mut first, mut second) = (stack.start_origin(&config).await?, stack.start_origin(&config).await?);
    let generation = get_generation(&first, "users").await;
    let mut restore = stack.mysql.open_session().await?;
    execute(&mut restore, START_RESTORE).await?;
    assert_users_protected(&stack, &first).await?;

    // The second leader read the schema before the lock, and the third did not.
    first.process.stop().await?;
    assert_users_protected(&stack, &second).await?;
    first.restart().await?;
    second.process.stop().await?;
    assert_users_protected(&stack, &first).await?;
    assert!(first.is_ready().await);

    execute(&mut restore, "INSERT INTO others VALUES (777, 'last', NULL); UNLOCK TABLES").await?;
    wait_until_served(&first.public, "/others/777").await?;
    wait_for_replication(&first, "/others/2").await?;
    assert_eq!(first.public.get("/others/1").await?.json()["name"], "restored");
    assert_eq!(first.public.get("/others/777").await?.status, 200);
    assert_eq!(get_generation(&first, "users").await, generation);
    for log in [&first, &second].map(|origin| origin.process.read_log()) {
        assert!(
            !log.lines().any(|line| line.contains("replicator stopped") && line.contains("Lock wait")),
            "{log}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_locked_table_keeps_its_filter_through_a_leader_change_and_a_reload() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let config = add_other_resource(&stack).await?;
    let (mut leader, mut follower) = (stack.start_origin(&config).await?, stack.start_origin(&config).await?);
    let generation = get_generation(&leader, "others").await;
    let mut session = stack.mysql.open_session().await?;
    execute(&mut session, "LOCK TABLES others WRITE").await?;
    leader.process.stop().await?;
    assert!(follower.reload(|config| config).await?.contains("reloaded"));
    execute(&mut session, "INSERT INTO others VALUES (777, '', NULL)").await?;
    wait_for_replication(&follower, ABSENT_OTHER).await?;
    execute(&mut session, "UNLOCK TABLES").await?;
    assert_eq!(follower.public.get("/others/777").await?.status, 200);
    assert_eq!(get_generation(&follower, "others").await, generation);
    Ok(())
}

#[tokio::test]
async fn a_transaction_that_was_prepared_before_its_table_was_watched_hides_no_row() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let config = add_other_resource(&stack).await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    let generation = get_generation(&origin, "users").await;
    let mut session = stack.mysql.open_session().await?;
    execute(
        &mut session,
        "XA START 'x'; INSERT INTO others VALUES (777, '', NULL); XA END 'x'; XA PREPARE 'x'",
    )
    .await?;
    wait_for_replication(&origin, ABSENT_USER).await?;
    origin.reload(|old| old.replace(&build_users_config(), &config)).await?;
    wait_for_replication(&origin, "/others/777").await?;

    execute(&mut session, "XA COMMIT 'x'").await?;
    assert_eq!(origin.public.get("/others/777").await?.status, 200);
    wait_for_replication(&origin, ABSENT_OTHER).await?;
    assert_eq!(origin.public.get("/others/777").await?.status, 200);
    assert_eq!(get_generation(&origin, "users").await, generation);
    Ok(())
}
