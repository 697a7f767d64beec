//! Guarding an application: at the check route, behind real proxies, in the Worker, and in a replay.

mod check_route;
mod exists;
mod ignored_checks;
mod proxies;
mod replay;
mod worker;

use futures_util::{SinkExt, StreamExt};

use crate::app::*;

const ABSENT_TARGET: &str = "/?p=150";
const GUARDS: &str =
    "[resources.posts]\ntable = 'users'\nkey = 'id'\nguards = ['/?p={id}', '/posts/{id}/{*rest}']\n";

/// Builds an application's 404 body, with characters that are special in proxy configurations.
fn build_not_found_body() -> String {
    "{\"detail\": \"$uri ${x} \\n; # é\"}\r\n\t'".repeat(300)
}

/// `settings` go into `[guard]`, and may be followed by other sections.
fn build_config(settings: &str) -> String {
    let body = toml::Value::from(build_not_found_body());
    format!(
        "{TRUST_LOOPBACK_CONFIG}{GUARDS}[guard]\nnot_found.content_type = 'application/json'\nnot_found.body = {body}\n{settings}"
    )
}

fn assert_refused(reply: &Reply) {
    let headers = ["content-type", "cache-control"].map(|name| reply.get_header(name));
    assert_eq!((reply.status, headers), (404, ["application/json", "no-store"]), "{reply:?}");
    assert_eq!(reply.body, build_not_found_body());
}

async fn assert_reaches_application(frontend: &HttpClient, target: &str) -> Result<()> {
    let reply = frontend.get(target).await?;
    assert_eq!((reply.status, &reply.json()["target"]), (200, &json!(target)), "{reply:?}");
    Ok(())
}

/// Asserts the behaviour that every proxy and the Worker must share.
async fn assert_guards(frontend: &HttpClient, stack: &Stack) -> Result<()> {
    for target in [ABSENT_TARGET, "/posts/150/comments?page=2"] {
        assert_refused(&frontend.get(target).await?);
    }
    assert_eq!(frontend.send("HEAD", ABSENT_TARGET, "").await?.status, 404);
    for target in ["/", "/about", "/?p=1", "/?p=0150", "/?p=150&p=1", "/posts/me/x", "/posts/150;v=1/x"] {
        assert_reaches_application(frontend, target).await?;
    }
    // Client-supplied `X-Forwarded-Uri` and `X-Forwarded-Method` headers are ignored.
    assert_reaches_application(&frontend.with_forwarded_target(ABSENT_TARGET), "/?p=1").await?;
    assert_refused(&frontend.with_forwarded_target("/?p=1").get(ABSENT_TARGET).await?);

    for id in 1_000..1_010 {
        assert_refused(&frontend.get(format!("/?p={id}")).await?);
        stack.mysql.run_sql(&format!("INSERT INTO users VALUES ({id}, 'new', NULL)")).await?;
        assert_reaches_application(frontend, &format!("/?p={id}")).await?;
    }

    let authenticated =
        frontend.with_header("cookie", "session=1; theme=dark").with_header("authorization", "Bearer user");
    let body = "é".repeat(600_000);
    for method in ["POST", "PUT", "PATCH", "DELETE", "OPTIONS"] {
        let echoed = authenticated.send(method, ABSENT_TARGET, &body).await?.json();
        assert!(echoed["method"] == method && echoed["body"] == body, "{method}");
        assert_eq!(
            [&echoed["headers"]["cookie"], &echoed["headers"]["authorization"]],
            ["session=1; theme=dark", "Bearer user"]
        );
        assert!(!echoed["headers"].to_string().contains("nullgate"), "{}", echoed["headers"]);
    }
    for status in [302, 401, 404, 500, 503] {
        let reply = frontend.with_header("x-status", &status.to_string()).get("/?p=1").await?;
        assert_eq!(
            (reply.status, reply.get_header("location"), &reply.json()["target"]),
            (status, "/elsewhere", &json!("/?p=1"))
        );
        assert_eq!(reply.headers.get_all("set-cookie").iter().collect::<Vec<_>>(), ["a=1", "b=2"]);
    }
    let (mut socket, _) =
        tokio_tungstenite::connect_async(frontend.format_url("/socket").replace("http", "ws")).await?;
    socket.send("hello".into()).await?;
    assert_eq!(socket.next().await.transpose()?, Some("hello".into()));
    Ok(())
}

async fn count_guard_requests(origin: &Origin, hop: &str, outcome: &str) -> f64 {
    origin
        .sum_metric(&["nullgate_guard_requests_total", &format!("hop=\"{hop}\",outcome=\"{outcome}\"")])
        .await
        .unwrap()
}
