//! Two deployments, each with a MySQL server of its own, that are configured with one Redis.

use crate::app::*;

const OTHER_IDS: std::ops::RangeInclusive<u64> = 151..=250;

/// Starts a server with the same database and table names, but different rows with overlapping ids.
async fn start_other_mysql() -> Result<Mysql> {
    let mysql = Mysql::start(&[]).await?;
    mysql.run_sql(xtask::mysql::USERS_TABLE).await?;
    mysql.insert_rows("users (id, name)", "n + 150, 'other'", 100).await?;
    Ok(mysql)
}

fn install_on(mysql: &Mysql, stack: &Stack, config: &str) -> Result<Installation> {
    Ok(stack.install(config)?.with_variable("NULLGATE_MYSQL_URL", &xtask::mysql::format_url(mysql.port)))
}

/// Reads the ids of both servers at both origins, twice so that the cache can answer.
async fn assert_rows_isolated(first: &Origin, other: &Origin) -> Result<()> {
    for id in OTHER_IDS.step_by(5).cycle().take(40) {
        let path = format!("/users/{id}");
        let expected = if id <= ROWS { json!(format!("user {id}")) } else { json!(null) };
        assert_eq!(first.public.get(&path).await?.json()["name"], expected);
        assert_eq!(other.public.get(&path).await?.json()["name"], "other", "{path}");
    }
    Ok(())
}

#[tokio::test]
async fn the_first_deployment_stays_protected_and_the_second_names_the_setting() -> Result<()> {
    let (stack, other_mysql) = tokio::try_join!(start_servers_with_users(), start_other_mysql())?;
    let mut first = stack.start_origin(&build_users_config()).await?;
    let generation = first.get_resource_status("users").await["filter"]["generation"].clone();
    let config = build_users_config() + &format_resource("extra", "users", "id", &["name"], "");
    let second = Origin::start(install_on(&other_mysql, &stack, &config)?).await?;
    assert!(second.process.read_log().contains("Set `redis_namespace`"), "{}", second.process.read_log());
    for (command, code) in [("doctor", 1), ("status", 1), ("rebuild", 2)] {
        assert_output(&second.installation, command, code, &["namespace `app`", "Set `redis_namespace`"])
            .await?;
    }
    assert!(second.internal.get("/readyz").await?.body.starts_with("ready\ndegraded: Another deployment"));

    first.process.stop().await?;
    first.restart().await?;
    first.wait_until_protected().await?;
    assert_rows_isolated(&first, &second).await?;
    assert_output(&first.installation, "doctor", 0, &["ok    Redis namespace"]).await?;
    assert_eq!(first.get_resource_status("users").await["filter"]["generation"], generation);
    assert_eq!(stack.redis.list_keys(&format!("{LEADER_KEYS}:extra:*")).await?, [""; 0]);
    assert_eq!(second.get_resource_status("users").await["filter"], json!(null));
    assert_output(&second.installation, "top", 0, &["at this origin"]).await?;

    stack.redis.run_on_primaries("FLUSHALL").await?;
    wait_until(TIMEOUT, async || {
        first.get_resource_status("users").await["filter"]["generation"] != generation
    })
    .await?;
    first.wait_until_protected().await?;
    assert_rows_isolated(&first, &second).await?;

    let isolated = Origin::start(install_on(
        &other_mysql,
        &stack,
        &format!("redis_namespace = 'other'\n{}", build_users_config()),
    )?)
    .await?;
    isolated.wait_until_protected().await?;
    assert_rows_isolated(&first, &isolated).await
}

#[tokio::test]
async fn an_origin_that_misses_a_takeover_shares_no_cache_entry_with_the_new_owner() -> Result<()> {
    let (stack, other_mysql) =
        tokio::try_join!(Stack::start(get_binary_path(), Topology::Single, &[]), start_other_mysql())?;
    let stack = add_users(stack).await?;
    let mut leader = stack.start_origin(&build_users_config()).await?;
    let proxy = Proxy::start(stack.redis.nodes[0].port).await?;
    let follower = Origin::start(
        stack
            .install(&build_users_config())?
            .with_variable("NULLGATE_REDIS_URL", &xtask::redis::format_url(proxy.port)),
    )
    .await?;
    follower.wait_until_protected().await?;
    let other = Origin::start(install_on(&other_mysql, &stack, &build_users_config())?).await?;

    // The follower can't read the claims or acquire the lock, and keeps using the cache for 10 s.
    let mut claims = proxy.block(Traffic::Requests, "HVALS");
    claims.wait_for_match().await?;
    leader.process.stop().await?;
    stack.redis.run_command::<()>(&format!("DEL {LEADER_KEYS}:claims")).await?;
    other.wait_until_protected().await?;
    assert_rows_isolated(&follower, &other).await?;

    drop(claims);
    let has_namespace_conflict =
        async || other.get_status().await["faults"].to_string().contains("redis_namespace");
    wait_until(TIMEOUT, has_namespace_conflict).await?;
    follower.wait_until_protected().await?;
    assert_rows_isolated(&follower, &other).await
}

#[tokio::test]
async fn origins_that_restart_with_a_new_primary_need_no_further_step() -> Result<()> {
    let (stack, promoted) = tokio::try_join!(start_servers_with_users(), start_other_mysql())?;
    let old = stack.start_origin(&build_users_config()).await?;
    old.public.flood(4, format_user_paths(OTHER_IDS)).await?;
    stack.mysql.run_sql("SET GLOBAL read_only = ON").await?;
    let new = Origin::start(install_on(&promoted, &stack, &build_users_config())?).await?;
    let is_protected = async || {
        let is_protected = new.is_protected().await;
        assert_eq!(new.public.get("/users/199").await.unwrap().json()["name"], "other");
        is_protected
    };
    wait_until(TIMEOUT, is_protected).await?;
    assert_eq!(new.public.flood(4, format_user_paths(OTHER_IDS)).await?.count_by_status(200), 100);
    assert_output(&new.installation, "doctor", 0, &[]).await.map(drop)
}

#[tokio::test]
async fn a_second_deployment_does_not_gain_the_namespace_from_a_failover() -> Result<()> {
    let (stack, other_mysql) = tokio::try_join!(start_servers_on(Server::Gtids, &[]), start_other_mysql())?;
    let promoted = Mysql::start_on(Server::Gtids, &[]).await?;
    promoted.create_users(ROWS).await?;
    let old_uuid = stack.mysql.query_text("@@server_uuid").await?;
    promoted
        .run_sql(&format!("SET gtid_next = '{old_uuid}:1'; BEGIN; COMMIT; SET gtid_next = AUTOMATIC"))
        .await?;
    let mut old = stack.start_origin(&build_users_config()).await?;
    let second = Origin::start(install_on(&other_mysql, &stack, &build_users_config())?).await?;
    // Both deployments' claims must overlap by more than a failover's would.
    let has_overlapped = async || {
        let claims: Vec<String> =
            stack.redis.run_command(&format!("HVALS {LEADER_KEYS}:claims")).await.unwrap();
        let get_age = |json: &String| {
            let claim: serde_json::Value = json.parse().unwrap();
            claim["renewed_at"]["secs"].as_u64().unwrap() - claim["created_at"]["secs"].as_u64().unwrap()
        };
        claims.iter().map(get_age).min() > Some(12)
    };
    wait_until(TIMEOUT, has_overlapped).await?;
    old.process.stop().await?;

    let new = Origin::start(install_on(&promoted, &stack, &build_users_config())?).await?;
    wait_until(TIMEOUT, async || new.is_protected().await).await?;
    assert_rows_isolated(&new, &second).await?;
    assert!(second.get_status().await["faults"].to_string().contains("redis_namespace"));
    Ok(())
}
