//! Requests while MySQL is down, with and without `stale_if_error`.

use std::time::Duration;

use crate::app::*;
use crate::probes::{wait_for_replication, warm_cache};

/// A little more than the 10 s for which cached rows are served without the setting.
const OUTAGE_DURATION: Duration = Duration::from_millis(11_500);

#[tokio::test]
async fn stale_if_error_keeps_every_interface_answering_and_other_requests_fail_without_a_select()
-> Result<()> {
    let mut stack = start_servers_with_users().await?;
    let stale =
        format_resource("stale", "users", "id", &["name"], "stale_if_error = '10m'\nguards = ['/s/{id}']");
    let config = [TRUST_LOOPBACK_CONFIG, RESP_CONFIG, &build_users_config(), &stale].concat();
    let (origin, application) = (stack.start_origin(&config).await?, Application::start().await?);
    let guard = Worker::start_guard(origin.public.port, application.port).await?;
    warm_cache(&origin, "/users/1").await?;
    warm_cache(&origin, "/stale/1").await?;
    wait_for_replication(&origin, "/stale/150").await?;

    stack.mysql.process.send_signal(Signal::SIGSTOP);
    let stopped_at = tokio::time::Instant::now();
    // This request arrives before the outage is confirmed.
    let reply = origin.public.get("/stale/150").await?;
    assert_eq!(reply.get_responder(), "origin filter", "{reply:?}\n{}", origin.process.read_log());
    guard.warm_up("/s/150").await?;
    tokio::time::sleep_until(stopped_at + OUTAGE_DURATION).await;

    let select_count = count_lookup_selects(&origin).await?;
    for (path, expected) in
        [("/stale/1", 200), ("/stale/150", 404), ("/stale/2", 503), ("/users/1", 503), (ABSENT_USER, 503)]
    {
        assert_eq!(origin.public.get(path).await?.status, expected, "{path}");
    }
    assert_eq!(origin.internal.with_header("cache-control", "no-cache").get("/stale/1").await?.status, 503);
    assert_eq!(send_check(&origin.public, "/s/150").await?.status, 404);
    let write = origin.internal.send("PATCH", "/users/1", json!({"name": "new"})).await?;
    assert_eq!(write.json()["type"], "urn:nullgate:problem:unavailable");
    let commands =
        ["BF.EXISTS stale 150", "BF.EXISTS users 150", "GET stale:2", "GET stale:1", "GET stale:150"];
    let expected =
        ":0\r\n:1\r\n-UNAVAILABLE the database is not answering\r\n$17\r\n{\"name\":\"user 1\"}\r\n$-1\r\n";
    assert_eq!(crate::resp::send_pipeline(&origin, &commands).await?, expected);
    let replies = crate::resp::send_pipeline(&origin, &["GET stale:1", "DEL stale:1", "GET stale:1"]).await?;
    assert!(replies.starts_with("$17") && replies.matches("-UNAVAILABLE").count() == 2, "{replies}");
    assert_eq!(count_lookup_selects(&origin).await?, select_count);

    stack.mysql.process.send_signal(Signal::SIGCONT);
    wait_until_served(&origin.public, "/users/2").await?;
    stack.mysql.run_sql("INSERT INTO users VALUES (150, 'new', NULL)").await?;
    assert_eq!(origin.public.get("/stale/150").await?.status, 200);
    Ok(())
}
