//! The `type` of each problem, and the responses that a caller must not mistake for a missing row.

use nullgate_shared::problem::ProblemKind;

use crate::app::*;

const USERNAMES: &str = "\n[resources.usernames]\ntable = 'users'\nkey = 'name'\nguards = ['/u/{name}']\n";
const PRIVATE: &str = "\n[resources.private]\ntable = 'users'\nkey = 'id'\ncolumns = ['id']\n";

#[track_caller]
fn assert_problem(reply: &Reply, status: u16, type_name: &str) {
    let expected_type = json!(format!("urn:nullgate:problem:{type_name}"));
    assert_eq!((reply.status, &reply.json()["type"]), (status, &expected_type), "{reply:?}");
}

async fn start_app() -> Result<App> {
    let stack = start_servers_with_users().await?;
    stack
        .mysql
        .run_sql("ALTER TABLE users ADD INDEX (name); UPDATE users SET name = 'ann' WHERE id = 1")
        .await?;
    App::start_on_stack(stack, &(build_users_config() + USERNAMES + PRIVATE)).await
}

#[tokio::test]
async fn a_failed_read_has_the_same_problem_type_at_the_edge_and_both_listeners() -> Result<()> {
    let app = start_app().await?;
    for (path, status, type_name) in [
        (ABSENT_USER, 404, "row-not-found"),
        ("/usres/1", 404, "route-not-found"),
        ("/usres?keys=1", 404, "route-not-found"),
        ("/users/1/posts", 404, "route-not-found"),
        ("/users/abc", 400, "invalid-key"),
        ("/users?keys=1,abc", 400, "invalid-key"),
        ("/users?keys=1+2", 400, "invalid-key"),
        (&format_user_batch(1..=101), 400, "invalid-batch"),
        ("/users", 400, "invalid-request"),
        (&format!("/users/{}", "1".repeat(9_000)), 414, "target-too-long"),
    ] {
        for api in [&app.edge.api, &app.origin.public, &app.origin.internal] {
            assert_problem(&api.get(path).await?, status, type_name);
        }
    }
    for api in [&app.edge.api, &app.origin.public, &app.origin.internal] {
        assert_problem(&api.send("PUT", "/users/1", "{}").await?, 405, "method-not-allowed");
    }
    Ok(())
}

#[tokio::test]
async fn a_rate_limit_has_the_same_problem_type_at_the_edge_and_the_origin() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let origin = stack
        .start_origin(&[USERS_CONFIG, &HIGH_RATE_LIMIT_CONFIG.replace("4_000_000_000", "50")].concat())
        .await?;
    let edge = Worker::start_edge(origin.public.port).await?;
    for api in [&edge.api.with_client_address("203.0.113.9"), &origin.public] {
        api.flood(4, format_user_paths(1..=100)).await?;
        assert_problem(&api.get("/users/1").await?, 429, "rate-limited");
    }
    Ok(())
}

#[tokio::test]
async fn each_failed_internal_request_has_its_problem_type() -> Result<()> {
    let app = start_app().await?;
    app.run_sql("ALTER TABLE users ADD UNIQUE (email)").await?;
    app.wait_for_replication().await?;
    for (method, path, body, status, type_name) in [
        ("DELETE", ABSENT_USER, "", 404, "row-not-found"),
        ("DELETE", "/usres/1", "", 404, "route-not-found"),
        ("POST", "/_nullgate/exists/usres", r#"{"keys": [1]}"#, 404, "route-not-found"),
        ("POST", "/_nullgate/explain", r#"{"resource": "usres", "key": ["1"]}"#, 404, "route-not-found"),
        ("PATCH", "/users/1", "[]", 400, "invalid-body"),
        ("PATCH", "/users/1", r#"{"name": 5}"#, 422, "invalid-value"),
        ("PATCH", "/users/1", r#"{"email": "user2@example.com"}"#, 409, "duplicate-key"),
    ] {
        assert_problem(&app.origin.internal.send(method, path, body).await?, status, type_name);
    }
    assert_problem(&HttpClient::new(app.origin.internal.port).get("/users/1").await?, 401, "unauthorized");
    Ok(())
}

#[tokio::test]
async fn a_resource_without_columns_is_a_405_problem_internally_and_unknown_publicly() -> Result<()> {
    let app = start_app().await?;
    let requests = [
        ("GET", "/ann"),
        ("GET", "/absent"),
        ("GET", "?keys=ann,absent"),
        ("HEAD", "/ann"),
        ("HEAD", "?keys=ann"),
        ("POST", ""),
        ("PATCH", "/ann"),
        ("DELETE", "/ann"),
    ];
    for (method, suffix) in requests {
        let send =
            async |api: &HttpClient, name: &str| api.send(method, &format!("/{name}{suffix}"), "").await;
        let reply = send(&app.origin.internal, "usernames").await?;
        assert!(reply.status == 405 && reply.headers["allow"].is_empty(), "{method} {suffix}: {reply:?}");
        if method != "HEAD" {
            assert_problem(&reply, 405, "rows-not-served");
            assert!(reply.body.contains("POST /_nullgate/exists/usernames"), "{reply:?}");
        }

        let summarize = |reply: Reply| (reply.status, reply.get_responder(), reply.headers.len(), reply.body);
        for api in [&app.edge.api, &app.origin.public] {
            let expected = summarize(send(api, "unknown").await?);
            for name in ["usernames", "private"] {
                assert_eq!(summarize(send(api, name).await?), expected, "{method} /{name}{suffix}");
            }
        }
    }
    assert_eq!(
        post_exists(&app.origin.internal, "usernames", json!(["ann"])).await?.json()["exists"],
        json!([true])
    );
    Ok(())
}

#[tokio::test]
async fn the_manual_and_the_openapi_document_list_every_problem_type() -> Result<()> {
    let manual = std::fs::read_to_string(xtask::tools::get_workspace_root().join("docs/api.md"))?;
    for kind in ProblemKind::ALL {
        let row = format!("| {} | `{}` |", kind.get_status().as_u16(), kind.get_type_uri());
        assert!(manual.contains(&row), "docs/api.md lacks {row}");
    }
    assert_eq!(manual.matches("| `urn:nullgate:problem:").count(), ProblemKind::ALL.len());

    let stack = start_servers_with_users().await?;
    let origin = stack.start_origin(&build_users_config()).await?;
    let document = origin.internal.get("/openapi.json").await?.json();
    let expected = Vec::from_iter(ProblemKind::ALL.iter().map(|kind| kind.get_type_uri()));
    assert_eq!(
        document["components"]["schemas"]["nullgate.Problem"]["properties"]["type"]["enum"],
        json!(expected)
    );
    let not_found = &document["paths"]["/users/{key}"]["get"]["responses"]["404"]["content"];
    assert_eq!(
        not_found["application/problem+json"]["schema"]["allOf"][1]["properties"]["type"]["enum"],
        json!(["urn:nullgate:problem:row-not-found", "urn:nullgate:problem:route-not-found"])
    );
    Ok(())
}
