//! Access control on each listener, size limits and timeouts.

use std::time::Duration;

use axum::response::Response;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use xtask::origin::{EDGE_SECRET, INTERNAL_TOKEN};

use crate::app::*;
use crate::interceptor::{Interceptor, PASS_THROUGH};

const PRIVATE: &str = "\n[resources.private]\ntable = \"users\"\nkey = \"id\"\ncolumns = [\"email\"]\n";

#[tokio::test]
async fn no_encoding_of_a_public_url_reaches_a_snapshot_a_private_row_or_a_write() -> Result<()> {
    let app =
        App::start_on_stack(start_servers_with_users().await?, &(build_users_config() + PRIVATE)).await?;
    let snapshot = format!("_nullgate/v2/snapshots/users/{}/0", app.get_generation().await.as_str().unwrap());
    let with_secret = app.origin.public.with_bearer_token(EDGE_SECRET);
    let (download, sync_request) = (
        with_secret.get(format!("/{snapshot}")).await?,
        r#"{"views": {"private": null}, "tallies": [], "answers": []}"#,
    );
    assert!(
        download.body.starts_with("NULLGATE") && download.get_header("cache-control").starts_with("private")
    );
    let sync_reply = with_secret.send("POST", "/_nullgate/v2/catch-up", sync_request).await?;
    assert!(
        sync_reply.get_header("cache-control") == "no-store" && !sync_reply.body.contains("private"),
        "{sync_reply:?}"
    );

    let cold_edge = Worker::start_edge(app.origin.public.port).await?;
    for port in [cold_edge.api.port, app.edge.api.port, app.origin.public.port] {
        for protected_path in [snapshot.as_str(), "private/1", "private?keys=1"] {
            let encoded = format!("%{:02X}{}", protected_path.as_bytes()[0], &protected_path[1..]);
            let traversal_prefixes = [
                "",
                "/",
                "./",
                "users/../",
                "users/%2e%2e/",
                "users/..%2F",
                "users/..\\",
                "x/..\\users?keys=1&",
                "users/1/../../",
                "users;/../",
            ];
            let encoded_paths = [
                encoded,
                format!("users/..\\{}", protected_path.replace('/', "\\")),
                format!("users/{}", protected_path.replace('/', "%2F")),
            ];
            for target in traversal_prefixes
                .map(|prefix| format!("{prefix}{protected_path}"))
                .into_iter()
                .chain(encoded_paths)
            {
                let reply = send_raw_request(
                    port,
                    &format_request_head("GET", &format!("/{target}"), "nullgate-edge: guess\r\n"),
                )
                .await?;
                assert!(reply.starts_with("HTTP/1.1 4"), "/{target}: {reply:.200}");
            }
        }
        for (method, path) in [
            ("POST", "/users"),
            ("PATCH", "/users/1"),
            ("DELETE", "/users/1"),
            ("POST", "/_nullgate/v2/catch-up"),
        ] {
            let status = HttpClient::new(port)
                .with_bearer_token(INTERNAL_TOKEN)
                .send(method, path, "{}")
                .await?
                .status;
            assert!([404, 405].contains(&status), "{method} {path}: {status}");
        }
    }
    assert_eq!(
        app.edge.api.with_bearer_token(EDGE_SECRET).get(format!("/{snapshot}")).await?.status,
        404,
        "the edge must not serve snapshots, even with the secret"
    );
    assert_eq!(
        app.origin.public.with_header("nullgate-edge", EDGE_SECRET).get(format!("/{snapshot}")).await?.status,
        404
    );
    assert_eq!(app.origin.internal.get("/private/1").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn a_forwarded_address_counts_only_from_the_edge_or_a_trusted_proxy() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let limit = format!("{USERS_CONFIG}\n[rate_limit]\nrequests = 5\nwindow = \"10m\"");
    let direct_origin = stack.start_origin(&limit).await?;
    let proxied_origin =
        stack.start_origin(&format!("trusted_proxies = [\"127.0.0.0/8\", \"10.0.0.1\"]\n{limit}")).await?;
    let edge = start_warm_edge(&direct_origin, ABSENT_USER).await?;
    let count_allowed = async |api: &HttpClient, header: &str, value: fn(u8) -> String| {
        let requests =
            (0..20).map(|number| api.with_header(header, &value(number)).build_request("GET", "/users/1"));
        anyhow::Ok(Flood::run(1, requests).await?.count_by_status(200))
    };
    let format_address = |number| format!("203.0.113.{number}");

    let mut allowed_count = 0;
    for header in ["x-forwarded-for", "cf-connecting-ip", "nullgate-client", "nullgate-edge"] {
        allowed_count += count_allowed(&direct_origin.public, header, format_address).await?;
    }
    assert_eq!(allowed_count, 5);
    assert_eq!(
        count_allowed(&edge.api.with_client_address("192.0.2.1"), "x-forwarded-for", format_address).await?,
        5
    );
    assert_eq!(
        count_allowed(&proxied_origin.public, "x-forwarded-for", |number| format!(
            "203.0.113.{number}, 192.0.2.2:4711, 10.0.0.1"
        ))
        .await?,
        5
    );
    assert_eq!(count_allowed(&proxied_origin.public, "x-forwarded-for", format_address).await?, 20);
    assert_eq!(
        count_allowed(
            &direct_origin.public.with_header("nullgate-edge", EDGE_SECRET),
            "nullgate-client",
            |_| "192.0.2.3".into()
        )
        .await?,
        5
    );
    Ok(())
}

#[tokio::test]
async fn the_worker_drops_nullgates_headers_and_follows_no_redirect() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let interceptor = Interceptor::start(&origin, PASS_THROUGH).await?;
    let edge = Worker::start_edge(interceptor.port).await?;
    let spoofing_client = edge
        .api
        .with_client_address("192.0.2.1")
        .with_header("nullgate-client", "forged")
        .with_header("nullgate-edge", "forged")
        .with_header("x-request-id", "forged");
    spoofing_client.get("/users/1").await?;
    edge.warm_up(ABSENT_USER).await?;
    spoofing_client.get("/users/1").await?;
    let forwarded: Vec<_> =
        interceptor.get_request_headers("/users/1").iter().map(|headers| format!("{headers:?}")).collect();
    assert!(forwarded[0].contains("192.0.2.1") && !forwarded.concat().contains("forged"), "{forwarded:?}");

    interceptor.set_hook(|_, _| {
        Response::builder().status(307).header("location", "/elsewhere").body(Vec::new()).ok()
    });
    assert_eq!(edge.api.get(ABSENT_USER).await?.status, 503);
    assert!(interceptor.get_request_headers("/elsewhere").is_empty());
    Ok(())
}

#[tokio::test]
async fn secrets_rotate_and_are_never_exposed() -> Result<()> {
    let (next_secret, next_token) = ("the-next-edge-secret-0123", "the-next-internal-token-0123");
    let stack = start_servers_with_users().await?;
    let installation = stack
        .install(&build_users_config())?
        .with_variable("NULLGATE_EDGE_SECRET", &format!("{next_secret},{EDGE_SECRET}"))
        .with_variable("NULLGATE_INTERNAL_TOKEN", &format!("{next_token}, {INTERNAL_TOKEN}"))
        .with_variable("NULLGATE_LOG", "debug");
    let origin = Origin::start(installation).await?;
    let mut all_output = String::new();
    for (secret, token) in [(EDGE_SECRET, INTERNAL_TOKEN), (next_secret, next_token)] {
        let edge =
            Worker::start(xtask::edge::get_bundle()?, &Worker::build_variables(origin.public.port, secret))
                .await?;
        edge.warm_up(ABSENT_USER).await?;
        for path in ["/users/1", "/status", "/metrics", "/openapi.json"] {
            let reply = origin.internal.with_bearer_token(token).get(path).await?;
            assert_eq!(reply.status, 200);
            all_output += &format!("{reply:?}{:?}{}", edge.api.get(path).await?, edge.process.read_log());
        }
    }
    let anonymous = HttpClient::new(origin.internal.port);
    for api in [
        &anonymous,
        &anonymous.with_bearer_token(EDGE_SECRET),
        &anonymous.with_bearer_token(&INTERNAL_TOKEN[1..]),
    ] {
        for (method, path) in [
            ("GET", "/users/1"),
            ("DELETE", "/users/1"),
            ("GET", "/status"),
            ("GET", "/metrics"),
            ("GET", "/openapi.json"),
        ] {
            assert_eq!(api.send(method, path, "").await?.status, 401, "{path}");
        }
    }
    let get_with_basic_auth =
        |path| Reply::fetch(anonymous.build_request("GET", path).basic_auth("anyone", Some(INTERNAL_TOKEN)));
    assert_eq!(
        (get_with_basic_auth("/status").await?.status, get_with_basic_auth("/users/1").await?.status),
        (200, 401)
    );
    assert_eq!(anonymous.get("/healthz").await?.status, 200);
    all_output += &origin.process.read_log();
    assert!(
        ![EDGE_SECRET, INTERNAL_TOKEN, next_secret, next_token]
            .iter()
            .any(|secret| all_output.contains(secret))
    );
    Ok(())
}

#[tokio::test]
async fn a_proxys_idle_connection_stays_open_until_the_connection_limit_is_near() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack
        .start_origin(&format!("max_connections = 20\nclient_timeout = \"1s\"\n{}", build_users_config()))
        .await?;
    let send_request = async |stream: &mut TcpStream| {
        stream.write_all(b"HEAD /users/1 HTTP/1.1\r\nhost: test\r\n\r\n").await?;
        let mut reply = [0; 1024];
        let length = stream.read(&mut reply).await?;
        assert!(reply[..length].starts_with(b"HTTP/1.1 200"));
        anyhow::Ok(())
    };
    let open_used_connection = async || {
        let mut stream = TcpStream::connect(("127.0.0.1", origin.public.port)).await?;
        send_request(&mut stream).await.map(|()| stream)
    };
    let is_closed_within = async |seconds, stream: &mut TcpStream| {
        tokio::time::timeout(Duration::from_secs(seconds), stream.read(&mut [0])).await.is_ok()
    };
    let (mut idle, mut slow) = (open_used_connection().await?, open_used_connection().await?);
    slow.write_all(b"GET /users/1 HT").await?;
    assert!(is_closed_within(30, &mut slow).await);
    assert!(!is_closed_within(2, &mut idle).await);
    send_request(&mut idle).await?;

    let _others = futures_util::future::try_join_all((0..18).map(|_| open_used_connection())).await?;
    assert!(is_closed_within(30, &mut idle).await);
    Ok(())
}

#[tokio::test]
async fn each_size_limit_and_timeout_rejects_the_request_under_a_memory_cap() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let mut origin = stack
        .start_origin(&format!("max_connections = 50\nclient_timeout = \"2s\"\n{}", build_users_config()))
        .await?;
    const MEMORY_CAP: u64 = 2 << 30;
    // The allocator reserves a gigabyte of address space at a time, so the cap can't be lower.
    rlimit::prlimit(
        origin.process.id() as i32,
        rlimit::Resource::DATA,
        Some((MEMORY_CAP, MEMORY_CAP)),
        None,
    )?;
    let (public, internal) = (origin.public.port, origin.internal.port);
    let format_post = |headers: &str| {
        format_request_head(
            "POST",
            "/users",
            &format!("authorization: Bearer {INTERNAL_TOKEN}\r\n{headers}\r\n"),
        )
    };
    let padding = "x".repeat(8 << 20);
    for (port, request, expected_reply) in [
        (public, format_request_head("GET", &format!("/users/{}", &padding[..9_000]), ""), "HTTP/1.1 414"),
        (
            public,
            format_request_head("GET", "/users/1", &format!("x: {}\r\n", &padding[..40_000])),
            "HTTP/1.1 431",
        ),
        (public, format_request_head("GET", "/users/1", &"x: y\r\n".repeat(101)), "HTTP/1.1 431"),
        (internal, format_post("content-length: 99999999999"), "at most 1048576 bytes"),
        (
            internal,
            format_post("transfer-encoding: chunked") + "100001\r\n" + &padding[..0x10_0001],
            "at most 1048576 bytes",
        ),
        (internal, format_post("content-length: 10") + "{", "HTTP/1.1 408"),
    ] {
        let reply = send_raw_request(port, &request).await?;
        assert!(reply.contains(expected_reply), "{request:.80}: {reply}");
    }
    for partial_request in ["", "GET /users/1 HTTP/1.1\r\nhost:"] {
        assert!(
            !send_raw_request(public, partial_request).await?.contains("200 OK"),
            "the server must disconnect an idle or slow client"
        );
    }
    // The server disconnects a client that reads no responses once the socket buffers are full.
    let mut stalled = TcpStream::connect(("127.0.0.1", public)).await?;
    let batch = format!("GET {} HTTP/1.1\r\nhost: test\r\n\r\n", format_user_batch(1..=100));
    assert!(
        tokio::time::timeout(TIMEOUT, stalled.write_all(batch.repeat(100_000).as_bytes())).await?.is_err()
    );
    let huge_header = format_request_head("GET", "/users/1", &format!("x: {padding}\r\n"));
    for _ in 0..300 {
        send_raw_request(public, &huge_header).await?;
    }

    let idle = futures_util::future::try_join_all((0..50).map(|_| TcpStream::connect(("127.0.0.1", public))))
        .await?;
    let expected_reply = send_raw_request(public, "").await?;
    assert!(
        expected_reply.starts_with("HTTP/1.1 503") && expected_reply.contains("limit of connections"),
        "{expected_reply}"
    );
    wait_until(Duration::from_secs(10), async || {
        origin.public.get("/users/1").await.is_ok_and(|reply| reply.status == 200)
    })
    .await?;
    drop(idle);
    assert!(origin.process.is_running() && origin.process.get_peak_memory()? < 150 << 20);
    Ok(())
}

#[tokio::test]
async fn cors_is_off_by_default_and_allows_only_listed_origins() -> Result<()> {
    let allowed_origin = "https://app.example";
    for (setting, is_enabled) in
        [(String::new(), false), (format!("cors_origins = [{allowed_origin:?}]"), true)]
    {
        let app = App::start_on_stack(start_servers_with_users().await?, &(setting + &build_users_config()))
            .await?;
        for api in [&app.edge.api, &app.origin.public] {
            for path in ["/users/1", ABSENT_USER, "/users/x", "/users?keys=150"] {
                assert_eq!(
                    api.with_header("origin", allowed_origin)
                        .get(path)
                        .await?
                        .get_header("access-control-allow-origin")
                        == allowed_origin,
                    is_enabled,
                    "{path}"
                );
                assert_eq!(
                    api.with_header("origin", "https://other.example")
                        .get(path)
                        .await?
                        .get_header("access-control-allow-origin"),
                    ""
                );
            }
            let preflight = api
                .with_header("origin", allowed_origin)
                .with_header("access-control-request-method", "GET")
                .send("OPTIONS", "/users/1", "")
                .await?;
            assert_eq!(preflight.status, if is_enabled { 204 } else { 405 });
        }
    }
    Ok(())
}
