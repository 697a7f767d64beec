//! nginx's snippet, among the directives that a site has already.

use xtask::process::find_free_port;
use xtask::web_server::{format_site_headers, generate_snippet};

use super::super::ignored_checks::send_malformed_checks;
use super::*;

fn format_add_headers() -> String {
    format_site_headers(|name, value| format!("add_header {name} {value} always;"))
}

fn format_proxy_pass(application: u16) -> String {
    format!(
        "proxy_pass http://127.0.0.1:{application}; proxy_http_version 1.1; client_max_body_size 2m;
        proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_connection;"
    )
}

pub async fn start_nginx(installation: &Installation, application: u16) -> Result<WebServer> {
    let [http_snippet, server_snippet, location_snippet] = generate_snippet(installation, "nginx").await?;
    let (proxy_pass, headers) = (format_proxy_pass(application), format_add_headers());
    // Typical existing directives: a rewrite for missing files, and access-restricted locations.
    let locations = format!(
        "{headers} large_client_header_buffers 4 512k;
        rewrite ^/_ /rewritten last;
        location / {{ {location_snippet} {proxy_pass} }}
        location /closed {{ deny all; {proxy_pass} }}
        location /private {{ auth_basic private; auth_basic_user_file /dev/null; {location_snippet} {proxy_pass} }}"
    );
    WebServer::start_nginx(&http_snippet, &server_snippet, &locations).await
}

#[tokio::test]
async fn nginx_guards_and_fails_open() -> Result<()> {
    assert_snippet_works(start_nginx).await?;
    assert_fails_open_on(&[401, 404, 503], start_nginx).await
}

#[tokio::test]
async fn nginx_still_guards_after_oversized_checks() -> Result<()> {
    assert_guards_after_oversized_checks(start_nginx).await
}

#[tokio::test]
async fn nginx_outside_trusted_proxies_counts_ignored_checks() -> Result<()> {
    assert_counts_checks_of_an_untrusted_proxy(start_nginx).await
}

#[tokio::test]
async fn nginx_preserves_the_sites_access_restrictions() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let origin = stack.start_origin(&build_config("")).await?;
    let server = start_nginx(&origin.installation, application.port).await?;
    assert_eq!(server.api.get("/closed").await?.status, 403);
    let private = server.api.get("/private").await?;
    assert_eq!((private.status, private.get_header("www-authenticate")), (401, "Basic realm=\"private\""));
    assert_eq!(
        send_check(&server.api, ABSENT_TARGET).await?.status,
        204,
        "the check route is exposed to clients"
    );
    Ok(())
}

#[tokio::test]
async fn nginx_rejects_the_snippet_where_it_would_override_authentication() -> Result<()> {
    let installation = install_for_address(([127, 0, 0, 1], find_free_port()).into())?;
    let [http_snippet, server_snippet, location_snippet] = generate_snippet(&installation, "nginx").await?;
    for directive in ["auth_request /sign-in;", "satisfy any;"] {
        for (http_snippet, server_snippet) in [
            (&format!("{directive}\n{http_snippet}"), &server_snippet),
            (&http_snippet, &format!("{server_snippet}{directive}")),
        ] {
            let started = WebServer::start_nginx(
                http_snippet,
                server_snippet,
                &format!("location / {{ {location_snippet} }}"),
            )
            .await;
            assert!(started.is_err_and(|error| error.to_string().contains("is duplicate")), "{directive}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn nginx_refuses_an_absent_key_however_the_request_reaches_the_application() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let origin = stack.start_origin(&build_config("")).await?;
    let [http_snippet, server_snippet, location_snippet] =
        generate_snippet(&origin.installation, "nginx").await?;
    let guarded = location_snippet + &format_proxy_pass(application.port);
    for routing in [
        "location / { error_page 404 = @app; }",
        "error_page 404 = @app;",
        "location / { error_page 418 = @app; return 418; }",
        "location / { error_page 404 = @cache; } location @cache { error_page 404 = @app; }",
        "location / { error_page 404 = /index.php; }",
        "location / { try_files $uri @app; }",
        // Directives of the `server` block that the snippet's locations inherit.
        "error_page 401 404 = /index.php; proxy_intercept_errors on;",
        "deny all; auth_basic site; auth_basic_user_file /dev/null; rewrite ^ /open last;",
    ] {
        let locations = format!(
            "root missing; {routing}
            location @app {{ {guarded} }}
            location = /index.php {{ {guarded} }}
            location = /open {{ allow all; auth_basic off; {guarded} }}"
        );
        let server = WebServer::start_nginx(&http_snippet, &server_snippet, &locations).await?;
        let rejection = server.api.get(ABSENT_TARGET).await?;
        assert_eq!(rejection.status, 404, "{routing}");
        assert_refused(&rejection);
        assert_eq!(rejection.get_responder(), "origin filter");
        assert_eq!(server.api.get("/?p=1").await?.status, 200, "{routing}");
    }
    Ok(())
}

#[tokio::test]
async fn nginx_keeps_the_status_when_an_error_page_fails() -> Result<()> {
    let installation = install_for_address(([127, 0, 0, 1], find_free_port()).into())?;
    let [http_snippet, server_snippet, location_snippet] = generate_snippet(&installation, "nginx").await?;
    for (site, expected_status, expected_body) in [
        ("error_page 404 /page; location = /page { return 200 page; }", 404, "page"),
        ("error_page 404 /missing.html;", 404, "404"),
        ("error_page 503 /maintenance.html; return 503;", 503, "503"),
    ] {
        let locations =
            format!("location = / {{ return 204; }} location /app {{ {location_snippet} }} {site}");
        let server = WebServer::start_nginx(&http_snippet, &server_snippet, &locations).await?;
        let reply = server.api.get("/unknown").await?;
        assert!(reply.status == expected_status && reply.body.contains(expected_body), "{site}: {reply:?}");
    }
    Ok(())
}

#[tokio::test]
async fn nginx_adds_the_sites_headers_to_each_kind_of_refusal() -> Result<()> {
    let (stack, application) = (start_servers_with_users().await?, Application::start().await?);
    let origin = stack.start_origin(&build_config("refuse_malformed = true")).await?;
    let [http_snippet, server_snippet, location_snippet] =
        generate_snippet(&origin.installation, "nginx").await?;
    let (proxy_pass, headers) = (format_proxy_pass(application.port), format_add_headers());
    let refusal_location = "location @nullgate_refusal {";
    let server_snippet_with_headers =
        server_snippet.replace(refusal_location, &format!("{refusal_location} {headers}"));
    // The headers are in the `http` block, the `server` block, or the location.
    for (http_snippet, server_snippet, location_snippet) in [
        (&format!("{headers}\n{http_snippet}"), &server_snippet, &location_snippet),
        (&http_snippet, &format!("{server_snippet}{headers}"), &location_snippet),
        (&http_snippet, &server_snippet_with_headers, &format!("{location_snippet}{headers}")),
    ] {
        let server = WebServer::start_nginx(
            http_snippet,
            server_snippet,
            &format!("location / {{ {location_snippet} {proxy_pass} }}"),
        )
        .await?;
        for (target, expected_status, expected_cache_control) in
            [("/?p=1", 200, ""), (ABSENT_TARGET, 404, "no-store"), ("/?p=x", 400, "no-store")]
        {
            let reply = server.api.get(target).await?;
            assert_eq!(
                (reply.status, reply.get_header("cache-control")),
                (expected_status, expected_cache_control)
            );
            assert_has_site_headers(&reply);
        }
    }
    Ok(())
}

#[tokio::test]
async fn nginx_forwarding_a_visitor_to_the_check_route_counts_no_ignored_check() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_config("")).await?;
    let locations = format!(
        "location = / {{ return 204; }}
        location / {{ proxy_pass http://127.0.0.1:{}; proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; }}",
        origin.public.port
    );
    let server = WebServer::start_nginx("", "", &locations).await?;
    let visitor = server.api.with_header("x-forwarded-for", "").with_header("connection", "x-forwarded-for");
    let request_count = send_malformed_checks(&visitor).await?;
    assert_eq!(
        get_unchecked_counts(&origin).await?,
        UncheckedCounts { ignored: 0, unattributed: request_count }
    );
    Ok(())
}
