//! The Worker with `UPSTREAM_URL`.

use std::io::Write;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use xtask::edge::get_bundle;
use xtask::origin::EDGE_SECRET;
use xtask::process::find_free_port;

use super::*;

#[tokio::test]
async fn the_worker_refuses_absent_keys_and_forwards_other_requests_unchanged() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let mut origin = stack.start_origin(&build_config("")).await?;
    let worker = Worker::start_guard(origin.public.port, application.port).await?;
    let frontend = &worker.api;
    assert_reaches_application(frontend, ABSENT_TARGET).await?;
    worker.warm_up(ABSENT_TARGET).await?;
    // The delay exceeds every timeout of the Worker.
    let slow = frontend.with_header("x-delay", "7");
    tokio::try_join!(assert_guards(frontend, &stack), assert_reaches_application(&slow, "/?p=1"))?;
    for target in ["/?p=1", "/_nullgate/v2/catch-up", "//example.test/x"] {
        assert_reaches_application(frontend, target).await?;
        assert!(!frontend.get(target).await?.body.contains(EDGE_SECRET));
    }
    wait_until(TIMEOUT, async || count_guard_requests(&origin, "edge", "refused").await >= 15.0).await?;

    origin.process.send_signal(Signal::SIGSTOP);
    assert_reaches_application(frontend, ABSENT_TARGET).await?;
    origin.process.kill();
    assert_reaches_application(frontend, ABSENT_TARGET).await?;
    origin.restart().await?;
    worker.warm_up(ABSENT_TARGET).await.map(drop)
}

#[tokio::test]
async fn bodies_stream_both_ways_and_keep_their_encoding_with_no_origin_at_all() -> Result<()> {
    let application = Application::start().await?;
    let upstream = [("UPSTREAM_URL", format!("http://127.0.0.1:{}/", application.port))];
    let worker = Worker::start(get_bundle()?, &upstream).await?;
    let mut client = tokio::net::TcpStream::connect(("127.0.0.1", worker.api.port)).await?;
    client
        .write_all(format_request_head("POST", "/echo", "transfer-encoding: chunked\r\n").as_bytes())
        .await?;
    for chunk in ["first", "later"] {
        client.write_all(format!("5\r\n{chunk}\r\n").as_bytes()).await?;
        let mut received = Vec::new();
        while !String::from_utf8_lossy(&received).contains(chunk) {
            assert!(tokio::time::timeout(TIMEOUT, client.read_buf(&mut received)).await?? > 0);
        }
    }

    let mut compressed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    compressed.write_all(&[b'x'; 1_000])?;
    let compressed = compressed.finish()?;
    let request = worker
        .api
        .with_header("content-encoding", "gzip")
        .with_header("accept-encoding", "gzip")
        .build_request("POST", "/echo");
    assert_eq!(request.body(compressed.clone()).send().await?.bytes().await?, compressed);
    assert!(worker.process.read_log().contains("passed on unchecked"));
    Ok(())
}

#[tokio::test]
async fn a_trap_fails_open_and_an_invalid_upstream_is_reported() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let (origin, bundle) = (stack.start_origin(&build_config("")).await?, build_trapping_bundle()?);
    let variables = Worker::build_guard_variables(origin.public.port, application.port);
    let worker = Worker::start(bundle.path(), &variables).await?;
    assert_eq!(worker.api.send("POST", ABSENT_TARGET, "form").await?.json()["body"], "form");
    assert!(worker.process.read_log().contains("Error"), "the Worker did not trap");
    worker.warm_up(ABSENT_TARGET).await?;

    assert_eq!(
        Worker::start_guard(origin.public.port, find_free_port()).await?.api.get("/").await?.status,
        502
    );
    for invalid_url in ["127.0.0.1", "http://127.0.0.1:1/shop"] {
        let reply =
            Worker::start(bundle.path(), &[("UPSTREAM_URL", invalid_url.into())]).await?.api.get("/").await?;
        assert!(reply.status == 503 && reply.body.contains("UPSTREAM_URL"), "{reply:?}");
    }
    Ok(())
}

#[tokio::test]
async fn an_observing_worker_refuses_nothing_and_counts_what_the_application_serves() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let origin = stack.start_origin(&build_config("observe = true")).await?;
    let worker = Worker::start_guard(origin.public.port, application.port).await?;
    let send_request = async |status: u16| {
        let reply = worker.api.with_header("x-status", &status.to_string()).get(ABSENT_TARGET).await.unwrap();
        assert_eq!((reply.status, &reply.json()["target"]), (status, &json!(ABSENT_TARGET)));
    };
    // Each request also lets the Worker report its counts.
    let wait_for_count = async |outcome, min_count| {
        let is_reached = async || {
            send_request(404).await;
            count_guard_requests(&origin, "edge", outcome).await >= min_count
        };
        wait_until(TIMEOUT, is_reached).await
    };
    wait_for_count("would_refuse", 1.0).await?;
    for status in [410, 500, 200, 301] {
        send_request(status).await;
    }
    wait_for_count("disagreed", 2.0).await?;
    assert_eq!(
        [
            count_guard_requests(&origin, "edge", "disagreed").await,
            count_guard_requests(&origin, "edge", "refused").await
        ],
        [2.0, 0.0]
    );
    Ok(())
}

#[tokio::test]
async fn the_worker_limits_guarded_urls_only_if_enabled() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    for (settings, last_status) in [("", 200), ("rate_limit = true\n", 429)] {
        let origin = stack
            .start_origin(&build_config(&format!("{settings}[rate_limit]\nrequests = 1\nwindow = '1h'")))
            .await?;
        let worker = Worker::start_guard(origin.public.port, application.port).await?;
        worker.warm_up(ABSENT_TARGET).await?;
        let client = worker.api.with_client_address("192.0.2.1");
        for (target, status) in [("/?p=1", 200), ("/about", 200), ("/?p=1", last_status)] {
            assert_eq!(client.get(target).await?.status, status, "{target} with {settings}");
        }
        stack.redis.run_on_primaries("FLUSHALL").await?;
    }
    Ok(())
}
