//! Metrics, status and logs.

use xtask::tools::{self, PROMTOOL};

use crate::app::*;

#[tokio::test]
async fn metrics_count_both_hops_and_contain_no_key_or_address() -> Result<()> {
    let app = App::start().await?;
    let client = app.edge.api.with_client_address("192.0.2.77");
    let series = ["answers_total", "hop=\"edge\"", "layer=\"validation\"", "resource=\"users\""];
    client.flood(1, std::iter::repeat_n("/users/987654x".to_owned(), 7)).await?;
    client.get("/unknown987654/1").await?;
    // The edge reports its counts in its next sync.
    wait_until(TIMEOUT, async || {
        client.get(ABSENT_USER).await.is_ok() && app.origin.sum_metric(&series).await.unwrap() == 7.0
    })
    .await?;

    let text = app.origin.internal.get("/metrics").await?.body;
    let labels = text.lines().filter_map(|line| Some(line.rsplit_once(' ')?.0));
    assert!(labels.into_iter().all(|labels| !labels.contains("987654") && !labels.contains("192.0.2")));
    let alerts = std::fs::read_to_string(tools::get_workspace_root().join("deploy/alerts.yml"))?;
    for name in regex_lite::Regex::new(r"nullgate_\w+")?.find_iter(&alerts) {
        assert!(text.contains(&format!("\n{}", name.as_str())), "an alert uses {}", name.as_str());
    }
    // Only this command of promtool parses OpenMetrics, and it needs a timestamp on each sample.
    let add_timestamp = |line: &str| format!("{line}{}\n", if line.starts_with('#') { "" } else { " 1" });
    let directory = app.origin.installation.directory.path();
    std::fs::write(directory.join("metrics"), text.lines().map(add_timestamp).collect::<String>())?;
    let import = ["tsdb", "create-blocks-from", "openmetrics", "metrics", "blocks"];
    tools::run_command(tools::build_command(PROMTOOL.resolve_path()?).args(import).current_dir(directory))
}

#[tokio::test]
async fn status_has_exit_codes_for_cron() -> Result<()> {
    let mut app = App::start().await?;
    let (code, text) = app.origin.installation.run_command("status").await?;
    assert!(code == 0 && text.contains("healthy") && text.contains("199"), "{text}");
    let (_, json) = app.origin.installation.run_command("status --json").await?;
    assert_eq!(serde_json::from_str::<serde_json::Value>(&json)?["resources"][0]["filter"]["keys"], 199);

    app.stack.mysql.process.kill();
    wait_until_degraded(&app.origin).await?;
    let (code, text) = app.origin.installation.run_command("status").await?;
    assert!(code == 1 && text.contains("DEGRADED"), "{text}");
    app.origin.process.kill();
    assert_eq!(app.origin.installation.run_command("status").await?.0, 2);
    Ok(())
}

#[tokio::test]
async fn status_readyz_and_the_log_name_what_is_down() -> Result<()> {
    let mut stack = add_users(Stack::start(get_binary_path(), Topology::Single, &[]).await?).await?;
    let mut leader = stack.start_origin(&build_users_config()).await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    assert_output(&origin.installation, "status", 0, &["follows the leader"]).await?;
    let assert_reports = async |reason: &str| {
        let is_reported = async || {
            let ready = origin.internal.with_bearer_token("").get("/readyz").await.unwrap();
            assert!(ready.status == 200 && !ready.body.contains("127.0.0.1"), "{ready:?}");
            ready.body == format!("ready\ndegraded: {reason}\n")
                && origin.process.read_log().contains(&format!("degraded: {reason}"))
        };
        wait_until(TIMEOUT, is_reported).await?;
        wait_until(TIMEOUT, async || origin.get_status().await["keeper"] == "nowhere").await?;
        assert_output(&origin.installation, "status", 1, &[reason, "sees no active leader"]).await
    };

    // Without writes, the filter stays current and read barriers keep succeeding.
    stack.redis.nodes[0].process.send_signal(Signal::SIGSTOP);
    assert_reports("Redis is down").await?;
    assert_eq!(origin.sum_metric(&["nullgate_healthy"]).await?, 0.0);
    stack.mysql.run_sql("INSERT INTO users (name) VALUES ('new')").await?;
    assert_reports("Redis is down").await?;
    stack.redis.nodes[0].process.send_signal(Signal::SIGCONT);
    origin.wait_until_protected().await?;

    stack.mysql.process.send_signal(Signal::SIGSTOP);
    assert_reports("MySQL is down or can't be followed").await?;
    stack.mysql.process.send_signal(Signal::SIGCONT);
    origin.wait_until_protected().await?;
    wait_until(TIMEOUT, async || origin.process.read_log().contains("are available again")).await?;

    leader.process.kill();
    stack.redis.run_command::<()>(&format!("SET {LEADER_KEYS}:lock 3:0")).await?;
    assert_reports("No leader is active").await.map(drop)
}

#[tokio::test]
async fn a_flood_that_a_guard_only_observes_is_still_reported() -> Result<()> {
    let config =
        [TRUST_LOOPBACK_CONFIG, USERS_CONFIG, "guards = ['/u/{id}']\n[guard]\nobserve = true"].concat();
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&config).await?;
    origin
        .public
        .with_forwarded_target("/u/150")
        .flood(64, std::iter::repeat_n("/_nullgate/check".to_owned(), 3_000))
        .await?;
    let get_last_flood =
        async || origin.internal.get("/status/traffic").await.unwrap().json()["last_flood"].take();
    wait_until(TIMEOUT, async || !get_last_flood().await.is_null()).await?;
    assert_output(&origin.installation, "status", 0, &["The last flood on `users`", "and reached MySQL"])
        .await
        .map(drop)
}

#[tokio::test]
async fn a_request_id_passes_from_edge_to_log_and_a_flood_does_not_flood_it() -> Result<()> {
    let mut app = App::start_on_stack(
        start_servers_with_users().await?,
        &format!("log_format = \"json\"\n{}", build_users_config()),
    )
    .await?;
    assert_eq!(app.get("/users/1").await?.get_header("x-request-id").len(), 16);
    app.stack.mysql.process.kill();
    let failed = app.edge.api.with_header("cf-ray", "8f00ba5-AMS").get("/users/2").await?;
    assert_eq!((failed.status, failed.get_header("x-request-id")), (503, "8f00ba5-AMS"));

    let flood = app
        .origin
        .public
        .flood(32, (0..5_000).map(|n| format!("/users/{}", if n % 2 == 0 { "3" } else { "x" })))
        .await?;
    assert_eq!(flood.count_by_status(503), 2_500);
    let lines: Vec<serde_json::Value> =
        app.origin.process.read_log().lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    assert!(lines.iter().any(|line| line["request_id"] == "8f00ba5-AMS"));
    assert!(lines.len() < 60, "{} lines", lines.len());
    Ok(())
}
