//! The address that the rate limit counts, behind a proxy on another host than the origin.
//!
//! Each host is an address in 127.0.0.0/8, which needs Linux.

use std::net::Ipv4Addr;

use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use xtask::web_server::TraefikSite;

use super::nginx::start_nginx;
use super::*;

const PROXY_HOST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const LOAD_BALANCER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 3);
const CLIENTS: [Ipv4Addr; 3] =
    [Ipv4Addr::LOCALHOST, Ipv4Addr::new(127, 0, 0, 4), Ipv4Addr::new(127, 0, 0, 5)];
const EXPECTED_STATUSES: [u16; 3] = [200, 200, 429];

/// An origin that allows two requests per client, and sees the proxy's checks come from [`PROXY_HOST`].
struct RemoteOrigin {
    /// Its snippets point at the relay.
    installation: Installation,
    _relay: JoinSet<Result<()>>,
    _origin: Origin,
}

impl RemoteOrigin {
    async fn start(stack: &Stack) -> Result<Self> {
        let config = format!(
            "trusted_proxies = ['{PROXY_HOST}', '{LOAD_BALANCER}']\n{GUARDS}\
             [guard]\nrate_limit = true\n[rate_limit]\nrequests = 2\nwindow = '1h'"
        );
        let origin = stack.start_origin(&config).await?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let installation = install_for_address(listener.local_addr()?)?;
        let mut relay = JoinSet::new();
        relay.spawn(relay_connections(listener, origin.public.port));
        Ok(Self { installation, _relay: relay, _origin: origin })
    }
}

async fn relay_connections(listener: TcpListener, origin_port: u16) -> Result<()> {
    let mut connections = JoinSet::new();
    loop {
        let (mut downstream, _) = listener.accept().await?;
        let socket = TcpSocket::new_v4()?;
        socket.bind((PROXY_HOST, 0).into())?;
        let mut upstream = socket.connect((Ipv4Addr::LOCALHOST, origin_port).into()).await?;
        connections.spawn(async move { tokio::io::copy_bidirectional(&mut downstream, &mut upstream).await });
    }
}

/// Sends three requests from `source`, each with a new forged address and a forged, unguarded target.
/// `appended_hop` follows the forged address in `X-Forwarded-For`.
async fn collect_statuses(frontend: &HttpClient, source: Ipv4Addr, appended_hop: &str) -> Result<Vec<u16>> {
    let client = reqwest::Client::builder().no_proxy().local_address(Some(source.into())).build()?;
    let mut statuses = Vec::new();
    for index in 0..EXPECTED_STATUSES.len() {
        let request = client
            .get(frontend.format_url("/?p=1"))
            .header("x-forwarded-for", format!("198.51.100.{index}{appended_hop}"))
            .header("x-real-ip", format!("198.51.100.{index}"))
            .header("x-forwarded-method", "POST")
            .header("x-forwarded-uri", "/about");
        statuses.push(Reply::fetch(request).await?.status);
    }
    Ok(statuses)
}

async fn assert_limits_each_client(
    start: impl AsyncFn(&Installation, u16) -> Result<WebServer>,
) -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let origin = RemoteOrigin::start(&stack).await?;
    let server = start(&origin.installation, application.port).await?;
    for client in CLIENTS {
        assert_eq!(collect_statuses(&server.api, client, "").await?, EXPECTED_STATUSES, "{client}");
    }
    Ok(())
}

#[tokio::test]
async fn nginx_limits_each_client_by_its_own_address() -> Result<()> {
    assert_limits_each_client(start_nginx).await
}

#[tokio::test]
async fn caddy_limits_each_client_by_its_own_address() -> Result<()> {
    assert_limits_each_client(WebServer::start_caddy).await
}

#[tokio::test]
async fn traefik_limits_each_client_by_its_own_address() -> Result<()> {
    assert_limits_each_client(WebServer::start_default_traefik).await
}

#[tokio::test]
async fn envoy_limits_each_client_by_its_own_address() -> Result<()> {
    assert_limits_each_client(WebServer::start_envoy).await
}

#[tokio::test]
async fn traefik_limits_each_client_behind_a_load_balancer() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let origin = RemoteOrigin::start(&stack).await?;
    let entry_point_options = &format!("forwardedHeaders: {{ trustedIPs: [{LOAD_BALANCER}] }}");
    let site = TraefikSite { entry_point_options, ..TraefikSite::default() };
    let server = WebServer::start_traefik(&origin.installation, application.port, &site).await?;
    for client in CLIENTS {
        let statuses = collect_statuses(&server.api, LOAD_BALANCER, &format!(", {client}")).await?;
        assert_eq!(statuses, EXPECTED_STATUSES, "{client}");
    }
    Ok(())
}
