//! The snippets of `nullgate proxy-config`, each on the real proxy.

mod client_address;
mod nginx;
mod traefik;

use std::net::SocketAddr;

use axum::http::StatusCode;
use xtask::web_server::{SITE_HEADERS, WebServer};

use super::ignored_checks::{UncheckedCounts, get_unchecked_counts};
use super::*;

const PER_USER_LIMIT: &str = "rate_limit = true\n[rate_limit]\nrequests = 100_000\nwindow = '1h'\n\
                              per_user = { header = 'X-Api-Key', requests = 2 }";

/// An installation that only prints snippets, for an origin at `address`.
fn install_for_address(address: SocketAddr) -> Result<Installation> {
    let urls = format!("mysql_url = 'unused'\nredis_url = 'unused'\nlisten = '{address}'\n");
    Installation::new(get_binary_path(), &(urls + &build_config("")))
}

fn assert_has_site_headers(reply: &Reply) {
    for (name, expected) in SITE_HEADERS {
        let values: Vec<_> = reply.headers.get_all(name).iter().collect();
        assert_eq!(values, [expected], "{name} of a {}", reply.status);
    }
}

/// Each request exceeds the origin's limit of 32 KiB for the head of a check.
async fn assert_oversized_requests_pass(frontend: &HttpClient) -> Result<()> {
    let padding = "a".repeat(40_000);
    let reply = frontend.get(format!("/?p=1&padding={padding}")).await?;
    assert_eq!(reply.status, 200, "with a long URL");
    for name in ["x-forwarded-for", "x-api-key"] {
        assert_eq!(
            frontend.with_header(name, &padding).get("/?p=1").await?.status,
            200,
            "with a long {name}"
        );
    }
    assert_refused(&frontend.get(ABSENT_TARGET).await?);
    Ok(())
}

/// A proxy that gets a connection reset instead of the 431 marks the origin as down, and skips all checks.
async fn assert_guards_after_oversized_checks(
    start: impl AsyncFn(&Installation, u16) -> Result<WebServer>,
) -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let origin = stack.start_origin(&build_config(PER_USER_LIMIT)).await?;
    let server = start(&origin.installation, application.port).await?;
    // Large enough that the proxy is still sending when the origin answers.
    let oversized = server.api.with_header("x-api-key", &"a".repeat(300_000));
    for _ in 0..20 {
        let flood = oversized.flood(4, std::iter::repeat_n("/?p=1".to_owned(), 8)).await?;
        assert_eq!(flood.count_by_status(200), 8);
        assert_eq!(server.api.get(ABSENT_TARGET).await?.status, 404, "{}", server.process.read_log());
    }
    Ok(())
}

async fn assert_counts_checks_of_an_untrusted_proxy(
    start: impl AsyncFn(&Installation, u16) -> Result<WebServer>,
) -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let origin = stack.start_origin(&format!("trusted_proxies = ['127.0.0.2']\n{GUARDS}")).await?;
    let server = start(&origin.installation, application.port).await?;
    let ignored_before = get_unchecked_counts(&origin).await?.ignored;
    assert_reaches_application(&server.api, ABSENT_TARGET).await?;
    let expected = UncheckedCounts { ignored: ignored_before + 1, unattributed: 0 };
    assert_eq!(get_unchecked_counts(&origin).await?, expected);
    Ok(())
}

async fn assert_snippet_works(start: impl AsyncFn(&Installation, u16) -> Result<WebServer>) -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let mut origin = stack.start_origin(&build_config(PER_USER_LIMIT)).await?;
    let server = start(&origin.installation, application.port).await?;
    let frontend = &server.api;
    assert_guards(frontend, &stack).await?;
    assert_oversized_requests_pass(frontend).await?;
    let user = frontend.with_header("x-api-key", "one");
    assert_eq!(user.flood(1, (0..2).map(|_| "/?p=1".to_owned())).await?.count_by_status(200), 2);
    let limited = user.get("/?p=1").await?;
    assert!(limited.status == 429 && !limited.get_header("retry-after").is_empty(), "{limited:?}");
    for reply in [frontend.get("/?p=1").await?, frontend.get(ABSENT_TARGET).await?, limited] {
        assert_has_site_headers(&reply);
    }
    assert_eq!(origin.get_status().await["ignored_checks"], 0);

    origin.process.send_signal(Signal::SIGSTOP);
    assert_reaches_application(frontend, ABSENT_TARGET).await?;
    origin.process.kill();
    assert_reaches_application(frontend, ABSENT_TARGET).await?;
    assert_eq!(frontend.send("POST", ABSENT_TARGET, "form").await?.json()["body"], "form");
    origin.restart().await?;
    wait_until(TIMEOUT, async || frontend.get(ABSENT_TARGET).await.is_ok_and(|reply| reply.status == 404))
        .await
        .map(drop)
}

/// Replaces the origin with a stub that responds with each of `statuses`, and expects fail-open.
async fn assert_fails_open_on(
    statuses: &[u16],
    start: impl AsyncFn(&Installation, u16) -> Result<WebServer>,
) -> Result<()> {
    let application = Application::start().await?;
    for status in statuses {
        let (listener, status) =
            (tokio::net::TcpListener::bind("127.0.0.1:0").await?, StatusCode::from_u16(*status)?);
        let installation = install_for_address(listener.local_addr()?)?;
        let stub_server = tokio::spawn(
            axum::serve(listener, axum::Router::new().fallback(async move || status)).into_future(),
        );
        let server = start(&installation, application.port).await?;
        assert_reaches_application(&server.api, ABSENT_TARGET).await?;
        stub_server.abort();
    }
    Ok(())
}

#[tokio::test]
async fn caddy_guards_and_fails_open() -> Result<()> {
    assert_snippet_works(WebServer::start_caddy).await?;
    assert_fails_open_on(&[401, 404, 503], WebServer::start_caddy).await
}

#[tokio::test]
async fn caddy_still_guards_after_oversized_checks() -> Result<()> {
    assert_guards_after_oversized_checks(WebServer::start_caddy).await
}

#[tokio::test]
async fn caddy_outside_trusted_proxies_counts_ignored_checks() -> Result<()> {
    assert_counts_checks_of_an_untrusted_proxy(WebServer::start_caddy).await
}

#[tokio::test]
async fn envoy_guards_and_fails_open() -> Result<()> {
    assert_snippet_works(WebServer::start_envoy).await?;
    assert_fails_open_on(&[302, 401, 404, 431, 503], WebServer::start_envoy).await
}
