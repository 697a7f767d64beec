//! Servers that aren't the only writer, at startup and at runtime.

use xtask::process::find_free_port;

use crate::app::*;

async fn assert_rejected(stack: &Stack, reason: &str) -> Result<()> {
    let installation = stack.install(USERS_CONFIG)?;
    assert_output(&installation, "doctor", 1, &["FAIL  MySQL as the only writer", reason]).await?;
    assert_output(&installation, "serve", 2, &[reason]).await.map(drop)
}

async fn wait_for_log(origin: &Origin, phrase: &str) -> Result<()> {
    wait_until(TIMEOUT, async || origin.process.read_log().contains(phrase)).await.map(drop)
}

#[tokio::test]
async fn a_writable_replica_is_rejected_unless_its_source_is_declared_unrelated() -> Result<()> {
    let (stack, source) = (start_servers_with_users().await?, Mysql::start(&[]).await?);
    stack.mysql.replicate_from(&source).await?;
    let setting = format!("mysql_unrelated_sources = [\"127.0.0.1:{}\"]", source.port);
    assert_rejected(&stack, &setting).await?;
    stack.mysql.run_sql("STOP REPLICA").await?;
    assert_rejected(&stack, "RESET REPLICA ALL").await?;

    stack.mysql.run_sql("START REPLICA").await?;
    let app = App::start_on_stack(stack, &format!("{setting}\n{}", build_users_config())).await?;
    source.run_sql("CREATE TABLE elsewhere (id INT); INSERT INTO elsewhere VALUES (1)").await?;
    let id = app.run_sql("INSERT INTO users (name) VALUES ('new')").await?;
    assert_eq!(app.get(&format!("/users/{id}")).await?.status, 200);
    assert_eq!(app.get(ABSENT_USER).await?.get_responder(), "edge filter");
    Ok(())
}

#[tokio::test]
async fn a_group_is_served_only_with_a_single_primary() -> Result<()> {
    let stack = start_servers_on(Server::Gtids, &[]).await?;
    let address = format!("127.0.0.1:{}", find_free_port());
    let start = "SET GLOBAL group_replication_bootstrap_group = ON; START GROUP_REPLICATION";
    stack
        .mysql
        .run_sql(&format!(
            "INSTALL PLUGIN group_replication SONAME 'group_replication.so'; \
             SET GLOBAL group_replication_group_name = '11111111-1111-1111-1111-111111111111', \
             GLOBAL group_replication_local_address = '{address}', GLOBAL group_replication_ip_allowlist = '127.0.0.1'; {start}"
        ))
        .await?;
    wait_until(TIMEOUT, async || stack.mysql.query_text("@@read_only").await.is_ok_and(|value| value == "0"))
        .await?;
    let origin = stack.start_origin(USERS_CONFIG).await?;
    let id = stack.mysql.run_sql("INSERT INTO users (name) VALUES ('new')").await?.last_insert_id();
    assert_eq!(origin.public.get(format!("/users/{id}")).await?.status, 200);

    stack.mysql.run_sql("SELECT group_replication_switch_to_multi_primary_mode()").await?;
    wait_for_log(&origin, "multi-primary").await?;
    assert_eq!(origin.public.get(ABSENT_USER).await?.status, 503);
    assert_rejected(&stack, "multi-primary").await
}

#[tokio::test]
async fn a_server_that_becomes_a_replica_reports_no_row_as_missing_until_it_is_promoted() -> Result<()> {
    let (app, source) = (App::start().await?, Mysql::start(&[]).await?);
    app.stack.mysql.replicate_from(&source).await?;
    wait_for_log(&app.origin, "is a replica of").await?;
    assert_eq!(
        (app.get(ABSENT_USER).await?.status, app.origin.public.get(ABSENT_USER).await?.status),
        (503, 503)
    );
    app.run_sql("STOP REPLICA; RESET REPLICA ALL").await?;
    app.wait_for_recovery("the promotion of a replica").await
}

#[tokio::test]
async fn a_url_that_is_redirected_to_a_replica_gets_no_404_from_it() -> Result<()> {
    let (app, replica) = (App::start().await?, Mysql::start(&[]).await?);
    replica.replicate_from(&app.stack.mysql).await?;
    wait_until(TIMEOUT, async || {
        replica.query_text("SELECT COUNT(*) FROM users").await.is_ok_and(|rows| rows == "199")
    })
    .await?;
    replica.run_sql("STOP REPLICA SQL_THREAD").await?;
    app.proxy.redirect(replica.port);
    app.proxy.close_connections();
    let path = format!("/users/{}", app.run_sql("INSERT INTO users (name) VALUES ('new')").await?);
    while !app.origin.process.read_log().contains("is a replica of") {
        assert_eq!(app.get(&path).await?.status, 503);
    }
    assert_eq!(app.get(&path).await?.status, 503);
    Ok(())
}

#[tokio::test]
async fn a_new_server_that_filters_its_binlog_serves_rows_but_no_filter() -> Result<()> {
    let (app, filtering) = (App::start().await?, Mysql::start(&["--binlog-ignore-db=app".into()]).await?);
    filtering.create_users(1).await?;
    app.proxy.redirect(filtering.port);
    app.proxy.close_connections();
    wait_for_log(&app.origin, "filters its binlog").await?;
    for _ in 0..20 {
        let id =
            filtering.run_sql("INSERT INTO users (id, name) SELECT MAX(id) + 1000, '' FROM users").await?;
        let reply = app.get(&format!("/users/{}", id.last_insert_id())).await?;
        assert_eq!((reply.status, reply.get_responder().as_str()), (200, "origin mysql"));
    }
    Ok(())
}
