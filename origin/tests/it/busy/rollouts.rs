//! Origins with different configurations, and configuration reloads.

use super::*;

async fn start_ready_origin(stack: &Stack, config: &str) -> Result<Origin> {
    let origin = Origin::start(stack.install(config)?).await?;
    wait_until(TIMEOUT, async || origin.is_ready().await)
        .await
        .map_err(|error| error.context(origin.process.read_log()))?;
    Ok(origin)
}

#[tokio::test]
async fn a_rollout_and_its_rollback_work_whichever_origin_is_the_leader() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql(TOKENS_TABLE).await?;
    let (old, new) = (
        build_users_config(),
        format!("{USERS_CONFIG}filter = 'exact'\n{}{HIGH_RATE_LIMIT_CONFIG}", build_tokens_config()),
    );
    let get_filter_kind =
        async |origin: &Origin| origin.get_resource_status("users").await["filter"]["kind"].clone();
    let mut first = start_ready_origin(&stack, &old).await?;
    warm_cache(&first, "/users/1").await?;

    let mut second = start_ready_origin(&stack, &new).await?;
    assert_eq!(
        (&first.get_status().await["is_keeper"], &get_filter_kind(&second).await),
        (&json!(true), &json!("bloom"))
    );
    wait_for_replication(&second, ABSENT_TOKEN).await?;
    assert_eq!(second.public.get("/users/1").await?.get_responder(), "origin cache");
    let token = second
        .internal
        .send("POST", "/tokens", json!({"name": "old"}))
        .await?
        .get_header("location")
        .to_owned();
    warm_cache(&second, &token).await?;
    second.internal.send("PATCH", &token, json!({"name": "new"})).await?;
    assert_eq!(second.public.get(&token).await?.json()["name"], "new");

    // The old filter serves until the new leader has built one of its configured kind.
    first.process.stop().await?;
    wait_until(TIMEOUT, async || {
        let kind = get_filter_kind(&second).await;
        assert!(!kind.is_null());
        kind == "exact"
    })
    .await?;
    let rolled_back = start_ready_origin(&stack, &old).await?;
    wait_for_replication(&rolled_back, ABSENT_USER).await?;
    second.process.stop().await?;
    wait_until(TIMEOUT, async || get_filter_kind(&rolled_back).await == "bloom").await?;
    let is_deleted =
        async || stack.redis.list_keys(&format!("{LEADER_KEYS}:tokens:*")).await.unwrap().is_empty();
    assert!(!is_deleted().await, "the filter must be retained for a restarting origin");
    wait_until(TIMEOUT, is_deleted).await.map(drop)
}

#[tokio::test]
async fn origins_with_other_columns_each_keep_their_cached_rows() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let narrow = stack.start_origin(&format_resource("users", "users", "id", &["name"], "")).await?;
    let wide = stack.start_origin(&format_resource("users", "users", "id", &["name", "email"], "")).await?;
    let read_both =
        async || anyhow::Ok([narrow.public.get("/users/1").await?, wide.public.get("/users/1").await?]);
    for (column, value) in [("name", "both"), ("email", "one")] {
        warm_cache(&narrow, "/users/1").await?;
        warm_cache(&wide, "/users/1").await?;
        assert_eq!(read_both().await?.map(|reply| reply.get_responder()), ["origin cache"; 2]);
        assert_eq!(wide.internal.send("PATCH", "/users/1", json!({column: value})).await?.status, 200);
        let [narrow, wide] = read_both().await?.map(|reply| reply.json());
        assert_eq!((narrow, &wide[column]), (json!({"name": "both"}), &json!(value)));
    }
    Ok(())
}

#[tokio::test]
async fn an_origin_with_a_conflicting_resource_definition_is_ready_and_reports_why_it_has_no_filter()
-> Result<()> {
    let stack = start_servers_with_users().await?;
    stack
        .mysql
        .run_sql("CREATE TABLE people LIKE users; INSERT INTO people VALUES (150, 'other', NULL)")
        .await?;
    let mut first = stack.start_origin(&build_users_config()).await?;
    warm_cache(&first, "/users/1").await?;
    let second =
        start_ready_origin(&stack, &build_users_config().replace("table = \"users\"", "table = \"people\""))
            .await?;
    assert_output(&second.installation, "status", 1, &["another table or key under this name"]).await?;
    let assert_own_rows = async || {
        assert_eq!(
            (second.public.get(ABSENT_USER).await?.status, second.public.get("/users/1").await?.status),
            (200, 404)
        );
        anyhow::Ok(())
    };
    assert_own_rows().await?;
    first.process.stop().await?;
    second.wait_until_protected().await?;
    assert_own_rows().await
}

#[tokio::test]
async fn readyz_names_what_it_waits_for() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let proxy = Proxy::start(stack.mysql.port).await?;
    let mut scan = proxy.block(Traffic::Requests, FIRST_PAGE);
    let origin = start_origin_through(&proxy, &stack, &build_users_config()).await?;
    scan.wait_for_match().await?;
    let has_reason = |reply: Reply| {
        reply.status == 503 && reply.body.contains("`users` has no filter yet: its filter is being built")
    };
    wait_until(TIMEOUT, async || origin.internal.get("/readyz").await.is_ok_and(has_reason)).await.map(drop)
}

#[tokio::test]
async fn sighup_reloads_resources_guards_and_limits_and_a_bad_file_changes_nothing() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql(TOKENS_TABLE).await?;
    let mut origin = stack.start_origin(&build_users_config()).await?;
    let (edge, public) = (start_warm_edge(&origin, ABSENT_USER).await?, origin.public.clone());
    warm_cache(&origin, "/users/1").await?;

    let added = format!("{USERS_CONFIG}guards = ['/people/{{id}}']\n{}", build_tokens_config());
    let reload = async {
        let trusted_section = format!("{TRUST_LOOPBACK_CONFIG}\n[resources.users]");
        origin
            .reload(|file| {
                file.replace(USERS_CONFIG, &added)
                    .replace("\n[resources.users]", &format!("\n{trusted_section}"))
            })
            .await
    };
    assert!(run_under_load(&public, &stack.mysql.pool, reload).await?.contains("reloaded"));
    assert!(origin.is_ready().await);
    assert_eq!(public.get("/users/1").await?.get_responder(), "origin cache");
    assert_eq!(send_check(&public, "/people/150").await?.status, 404);
    edge.warm_up(ABSENT_TOKEN).await?;
    assert_eq!(get_build_count(&origin, "users").await, 1);

    let valid_config =
        std::fs::read_to_string(origin.installation.get_config_path())?.replace("4_000_000_000", "3");
    for (invalid_config, expected_message) in [
        (valid_config.replace("key =", "kye ="), "unknown field `kye`"),
        (valid_config.replace("table = \"tokens\"", "table = \"nothing\""), "`nothing` can't be served"),
        (format!("max_connections = 5\n{valid_config}"), "`max_connections` needs a restart"),
    ] {
        let log_output = origin.reload(|_| invalid_config).await?;
        assert!(
            log_output.contains("keeping the old configuration") && log_output.contains(expected_message),
            "{log_output}"
        );
        assert_eq!(origin.sum_metric(&["nullgate_reload_failed"]).await?, 1.0);
        assert_eq!(public.flood(1, format_user_paths(1..=9)).await?.count_by_status(200), 9);
    }
    origin.reload(|_| valid_config.replace(&build_tokens_config(), "")).await?;
    assert_eq!(origin.sum_metric(&["nullgate_reload_failed"]).await?, 0.0);
    assert_eq!(
        origin.internal.get(ABSENT_TOKEN).await?.json()["detail"],
        "there is no such resource or route"
    );
    assert!(public.flood(1, format_user_paths(1..=9)).await?.count_by_status(429) >= 6);
    Ok(())
}
