//! Traefik's snippet, among the routers and entry points that a site has already.

use std::time::{Duration, Instant};

use xtask::web_server::TraefikSite;

use super::*;

#[tokio::test]
async fn traefik_guards_and_fails_open() -> Result<()> {
    assert_snippet_works(WebServer::start_default_traefik).await?;
    assert_fails_open_on(&[302, 401, 404, 429, 503], WebServer::start_default_traefik).await
}

#[tokio::test]
async fn traefik_guards_a_router_that_joins_every_entry_point() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let origin = stack.start_origin(&build_config("")).await?;
    for router_options in [
        "rule: 'PathPrefix(`/`)', priority: 100",
        "rule: 'PathPrefix(`/`) && !PathPrefix(`/static/`) && !PathPrefix(`/admin/`)'",
    ] {
        let site = TraefikSite { router_options, ..TraefikSite::default() };
        let server = WebServer::start_traefik(&origin.installation, application.port, &site).await?;
        assert_reaches_application(&server.api, "/?p=1").await?;
        assert_refused(&server.api.get(ABSENT_TARGET).await?);
    }
    Ok(())
}

#[tokio::test]
async fn traefik_guards_and_fails_open_while_it_drains() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let mut origin = stack.start_origin(&build_config("")).await?;
    let site = TraefikSite {
        static_options: "ping: { entryPoint: web }",
        entry_point_options: "transport: { lifeCycle: { requestAcceptGraceTimeout: 1h } }",
        ..TraefikSite::default()
    };
    let mut server = WebServer::start_traefik(&origin.installation, application.port, &site).await?;
    // SIGTERM on drop would wait for `requestAcceptGraceTimeout`.
    server.process.stop_signal = Signal::SIGKILL;
    server.process.send_signal(Signal::SIGTERM);
    let frontend = &server.api;
    wait_until(TIMEOUT, async || frontend.get("/ping").await.is_ok_and(|reply| reply.status == 503)).await?;

    assert_guards(frontend, &stack).await?;
    origin.process.kill();
    assert_reaches_application(frontend, ABSENT_TARGET).await
}

#[tokio::test]
async fn traefik_exits_without_delay_if_the_site_does_not_drain() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let origin = stack.start_origin(&build_config("")).await?;
    let mut server = WebServer::start_default_traefik(&origin.installation, application.port).await?;
    assert_refused(&server.api.get(ABSENT_TARGET).await?);

    let start_time = Instant::now();
    server.process.stop().await?;
    let exit_duration = start_time.elapsed();
    assert!(exit_duration < Duration::from_secs(5), "{exit_duration:?}");
    Ok(())
}
