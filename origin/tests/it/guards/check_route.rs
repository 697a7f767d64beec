//! `/_nullgate/check` without a proxy.

use super::*;

#[tokio::test]
async fn a_check_refuses_only_an_absent_key_and_every_command_shows_the_guards() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_config("")).await?;
    let api = &origin.public;
    let absent = send_check(api, ABSENT_TARGET).await?;
    assert_refused(&absent);
    assert_eq!(absent.get_responder(), "origin filter");
    assert_refused(&api.get(format!("/_nullgate/check{ABSENT_TARGET}")).await?);
    for target in ["/?p=1", "/?p=007", "/about", "nonsense", ""] {
        assert_eq!(send_check(api, target).await?.status, 200, "{target}");
    }
    assert_eq!(api.send("POST", &format!("/_nullgate/check{ABSENT_TARGET}"), "").await?.status, 200);
    for (outcome, expected) in [("refused", 2.0), ("passed", 1.0), ("unsure", 1.0), ("would_refuse", 0.0)] {
        assert_eq!(count_guard_requests(&origin, "origin", outcome).await, expected, "{outcome}");
    }
    assert_output(&origin.installation, "doctor", 0, &["ok    guard `/?p={id}` refuses"]).await?;
    let status = assert_output(&origin.installation, "status", 0, &[]).await?;
    let line = status.lines().find(|line| line.contains("/?p={id}")).unwrap();
    assert_eq!(
        line.split_whitespace().collect::<Vec<_>>(),
        ["/?p={id}", "posts", "refuses", "1", "1", "2", "0", "0"]
    );
    Ok(())
}

#[tokio::test]
async fn a_resource_without_columns_serves_nothing_at_any_endpoint() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&(build_config("") + &build_users_config())).await?;
    let edge = start_warm_edge(&origin, ABSENT_USER).await?;
    for api in [&origin.public, &edge.api] {
        for path in ["/posts/1", "/posts/150", "/posts/x", "/posts?keys=1"] {
            assert_eq!(api.get(path).await?.body, api.get("/unknown/1").await?.body, "{path}");
        }
    }
    assert_eq!(origin.internal.send("DELETE", "/posts/1", "").await?.status, 405);
    Ok(())
}

#[tokio::test]
async fn a_hot_deleted_key_and_a_hot_existing_key_each_cost_one_select() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_config("")).await?;
    stack.mysql.run_sql("DELETE FROM users WHERE id = 7").await?;
    assert_refused(&send_check(&origin.public, ABSENT_TARGET).await?);
    let before = count_lookup_selects(&origin).await?;
    for (id, status) in [(7, 404), (8, 200)] {
        let flood = origin.public.flood(16, (0..500).map(|_| format!("/_nullgate/check/?p={id}"))).await?;
        assert_eq!(flood.count_by_status(status), 500);
    }
    assert_eq!(count_lookup_selects(&origin).await? - before, 2);
    stack.mysql.run_sql("INSERT INTO users VALUES (7, 'back', NULL)").await?;
    assert_eq!(send_check(&origin.public, "/?p=7").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn no_misconfiguration_looks_like_an_absent_key() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_config("")).await?;
    let with_uri = origin.public.with_header("x-forwarded-uri", ABSENT_TARGET);
    let missing_method_reply = with_uri.get("/_nullgate/check").await?;
    assert!(missing_method_reply.status == 200 && missing_method_reply.body.contains("X-Forwarded-Method"));
    assert_eq!(origin.public.get("/_nullgate/check?p=150").await?.status, 200);
    assert_eq!(with_uri.get("/_nullgate/check/?p=150").await?.status, 200);
    let duplicate_headers =
        "x-forwarded-method: GET\r\nx-forwarded-uri: /?p=150\r\nx-forwarded-uri: /?p=1\r\n";
    assert!(
        send_raw_request(
            origin.public.port,
            &format_request_head("GET", "/_nullgate/check", duplicate_headers)
        )
        .await?
        .starts_with("HTTP/1.1 200")
    );
    for path in ["/", "/_nullgate/chekc", "/nullgate/check"] {
        assert_eq!(with_uri.get(path).await?.status, 400, "{path}");
    }
    assert_eq!(send_check(&origin.internal, ABSENT_TARGET).await?.status, 400);
    assert_output(&origin.installation, "status", 0, &["4 checks were told to go on"]).await?;

    let untrusting_origin = stack.start_origin(GUARDS).await?;
    let untrusted = send_check(&untrusting_origin.public, ABSENT_TARGET).await?;
    assert!(
        untrusted.status == 200 && untrusting_origin.process.read_log().contains("trusted_proxies"),
        "{untrusted:?}"
    );
    assert_output(&untrusting_origin.installation, "proxy-config nginx", 2, &["trusted_proxies = "]).await?;
    assert_output(
        &stack.install(&build_users_config())?,
        "proxy-config caddy",
        2,
        &["no resource has `guards`"],
    )
    .await
    .map(drop)
}

#[tokio::test]
async fn a_check_that_no_layer_can_answer_fails_open() -> Result<()> {
    let mut stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_config("")).await?;
    stack.mysql.run_sql("RENAME TABLE users TO elsewhere").await?;
    assert_eq!(send_check(&origin.public, ABSENT_TARGET).await?.status, 200);
    stack.mysql.run_sql("RENAME TABLE elsewhere TO users").await?;
    wait_until(TIMEOUT, async || {
        send_check(&origin.public, ABSENT_TARGET).await.unwrap().get_responder() == "origin filter"
    })
    .await?;
    stack.mysql.process.kill();
    assert_eq!(send_check(&origin.public, ABSENT_TARGET).await?.status, 200);
    assert_eq!(post_exists(&origin.internal, "posts", json!([150])).await?.status, 503);
    Ok(())
}

#[tokio::test]
async fn limits_and_validation_apply_only_if_enabled_and_never_while_observing() -> Result<()> {
    const STRICT: &str = "refuse_malformed = true\nrate_limit = true\n";
    let stack = start_servers_with_users().await?;
    let observing = format!("observe = true\n{STRICT}");
    for (settings, statuses, outcome, expected_count) in [
        ("", [200, 404, 200, 200, 200], "refused", 1.0),
        (STRICT, [400, 404, 200, 429, 200], "refused", 3.0),
        (&observing, [200; 5], "would_refuse", 3.0),
    ] {
        let origin = stack
            .start_origin(&build_config(&format!("{settings}[rate_limit]\nrequests = 3\nwindow = '1h'")))
            .await?;
        let client = origin.public.with_header("x-forwarded-for", &format!("192.0.2.{}", settings.len()));
        for (target, status) in ["/?p=x", ABSENT_TARGET, "/?p=1", "/?p=1", "/about"].into_iter().zip(statuses)
        {
            assert_eq!(send_check(&client, target).await?.status, status, "{target} with {settings}");
        }
        assert_eq!(send_check(&origin.public, "/?p=1").await?.status, 200, "another client");
        assert_eq!(count_guard_requests(&origin, "origin", outcome).await, expected_count);
        stack.redis.run_on_primaries("FLUSHALL").await?;
    }
    Ok(())
}
