//! `nullgate top`.

use serde_json::Value;

use crate::app::*;

async fn run_top(origin: &Origin) -> Value {
    serde_json::from_str(&origin.installation.run_command("top --json").await.unwrap().1).unwrap()
}

#[tokio::test]
async fn top_names_the_flooding_client_at_either_hop_and_logs_and_metrics_do_not() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql("CREATE TABLE tags (name VARCHAR(30) PRIMARY KEY)").await?;
    let limit = "[rate_limit]\nrequests = 50\nwindow = '1h'\nallow = ['192.0.2.0/24']\n";
    let config = [
        TRUST_LOOPBACK_CONFIG,
        USERS_CONFIG,
        "guards = ['/u/{id}']",
        &format_resource("tags", "tags", "name", &["name"], ""),
        limit,
    ]
    .concat();
    let app = App::start_on_stack(stack, &config).await?;
    let other = app.stack.start_origin(&config).await?;
    let as_client = |address| other.public.with_header("x-forwarded-for", address);
    let repeat_path = |count, path: &str| std::iter::repeat_n(path.to_owned(), count);

    let edge_flood =
        app.edge.api.with_client_address("192.0.2.77").flood(32, repeat_path(3_000, "/users/987654")).await?;
    assert!(edge_flood.count_by_responder("edge filter") > 2_000, "{edge_flood:?}");
    as_client("2001:db8::1").flood(8, repeat_path(450, "/tags/a%1B%5B2Jb")).await?;
    as_client("192.0.2.78")
        .with_forwarded_target("/u/987655")
        .flood(8, repeat_path(300, "/_nullgate/check"))
        .await?;
    let expected = json!([
        {"client": "192.0.2.77", "requests": 3_000, "misses": 3_000, "limited": 0},
        {"client": "2001:db8::/64", "requests": 450, "misses": 50, "limited": 400},
        {"client": "192.0.2.78", "requests": 300, "misses": 300, "limited": 0},
    ]);
    let has_all_clients = async || {
        // An isolate reports its latest counts in its next sync.
        app.edge.api.with_client_address("192.0.2.1").get("/users/x").await.unwrap();
        let clients = run_top(&app.origin).await["clients"].take();
        expected.as_array().unwrap().iter().all(|client| clients.as_array().unwrap().contains(client))
    };
    if wait_until(TIMEOUT, has_all_clients).await.is_err() {
        panic!("{}", run_top(&app.origin).await);
    }
    let lists = run_top(&app.origin).await;
    assert_eq!(lists["clients"][0], expected[0]);
    assert_eq!(lists["keys"][0], json!({"resource": "users", "key": "987654", "misses": 3_000}));
    assert_eq!(lists["limited"], json!([{"resource": "tags", "requests": 400}]));

    let text = assert_output(&other.installation, "top", 0, &["all 2 origins", "192.0.2.77", r"a\u{1b}[2jb"])
        .await?;
    assert!(!text.contains('\x1b'));
    for origin in [&app.origin, &other] {
        let metrics = origin.internal.get("/metrics").await?.body;
        let labels: String = metrics.lines().filter_map(|line| Some(line.rsplit_once(' ')?.0)).collect();
        let written = labels + &origin.process.read_log();
        assert!(
            ["192.0.2.7", "2001:db8", " 987654", "\"987654"].iter().all(|secret| !written.contains(secret))
        );
    }
    Ok(())
}
