//! Rate limits, at each hop and across the fleet.

use std::time::{Duration, Instant};

use crate::app::*;

/// Builds a config whose window is long enough that no request expires during a test.
fn build_limit_config(settings: &str) -> String {
    format!("trusted_proxies = [\"127.0.0.1\"]\n{USERS_CONFIG}\n[rate_limit]\nwindow = \"10m\"\n{settings}\n")
}

/// Returns the APIs of the edge and the public listener, each with a distinct client address.
fn list_hops(app: &App, client: u8) -> [HttpClient; 2] {
    [
        as_client(&app.edge.api, &format!("192.0.2.{client}")),
        as_client(&app.origin.public, &format!("198.51.100.{client}")),
    ]
}

/// Starts two origins and two Workers with the default limit, and returns their four APIs.
async fn start_fleet(stack: &Stack) -> Result<(([Origin; 2], [Worker; 2]), [HttpClient; 4])> {
    let config = format!("trusted_proxies = [\"127.0.0.1\"]\n{USERS_CONFIG}");
    let origins = [stack.start_origin(&config).await?, stack.start_origin(&config).await?];
    let edges =
        [start_warm_edge(&origins[0], ABSENT_USER).await?, start_warm_edge(&origins[1], ABSENT_USER).await?];
    let apis = [&origins[0].public, &origins[1].public, &edges[0].api, &edges[1].api].map(HttpClient::clone);
    Ok(((origins, edges), apis))
}

fn as_client(api: &HttpClient, address: &str) -> HttpClient {
    api.with_client_address(address).with_header("x-forwarded-for", address)
}

async fn count_allowed(api: &HttpClient, path: &str, request_count: usize) -> Result<u64> {
    let flood = api.flood(1, std::iter::repeat_n(path.to_owned(), request_count)).await?;
    assert!(path != "/users/1" || flood.count_by_status(404) == 0, "{:?}", flood.replies);
    Ok(request_count as u64 - flood.count_by_status(429))
}

#[tokio::test]
async fn a_client_over_its_limit_gets_429_and_others_do_not() -> Result<()> {
    let app = App::start_on_stack(
        start_servers_with_users().await?,
        &build_limit_config("requests = 20\nallow = [\"192.0.2.200/29\", \"198.51.100.200\"]"),
    )
    .await?;
    for (path, client, expected) in
        [("/users/1", 1, 20), ("/users/007", 2, 20), ("/users?keys=1,2,3,4,150", 3, 4), ("/users/1", 200, 30)]
    {
        for api in list_hops(&app, client) {
            assert_eq!(count_allowed(&api, path, 30).await?, expected, "{path}");
        }
    }
    for (api, hop) in list_hops(&app, 1).iter().zip(["edge", "origin"]) {
        let rejection = api.get("/users/1").await?;
        let retry_after = rejection.get_header("retry-after");
        assert!((500..=600).contains(&retry_after.parse::<u32>()?), "{rejection:?}");
        assert_eq!(rejection.get_header("ratelimit"), format!("\"address\";r=0;t={retry_after}"));
        assert_eq!(
            (rejection.get_header("ratelimit-policy"), rejection.get_responder()),
            ("\"address\";q=20;w=600", format!("{hop} limit"))
        );
    }
    assert_eq!(
        count_allowed(&app.origin.internal, "/users/1", 30).await?,
        30,
        "internal callers have no limit"
    );
    Ok(())
}

#[tokio::test]
async fn ipv6_counts_per_64_and_a_mapped_address_as_ipv4() -> Result<()> {
    let app =
        App::start_on_stack(start_servers_with_users().await?, &build_limit_config("requests = 5")).await?;
    for (address, expected) in [
        ("2001:db8::1", 5),
        ("2001:db8::ffff:2", 0),
        ("2001:db8:0:1::1", 5),
        ("192.0.2.1", 5),
        ("::ffff:192.0.2.1", 0),
    ] {
        assert_eq!(
            count_allowed(&app.edge.api.with_client_address(address), "/users/99999", 8).await?,
            expected,
            "{address}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn an_api_key_is_limited_on_top_of_the_address_and_stored_as_a_hash() -> Result<()> {
    let app = App::start_on_stack(
        start_servers_with_users().await?,
        &build_limit_config("requests = 10\nper_user = { header = \"X-Api-Key\", requests = 6 }"),
    )
    .await?;
    for hop in 0..2 {
        for (client, key, expected) in [(1, "first", 6), (2, "first", 0), (1, "second", 4)] {
            assert_eq!(
                count_allowed(
                    &list_hops(&app, client)[hop].with_header("x-api-key", &format!("{key}-{hop}")),
                    "/users/1",
                    9
                )
                .await?,
                expected
            );
        }
    }
    wait_until(TIMEOUT, async || {
        app.stack.redis.list_keys("*:tally:user:*").await.is_ok_and(|keys| keys.len() >= 3)
    })
    .await?;
    assert_eq!(app.stack.redis.list_keys("*first*").await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn the_miss_budget_slows_only_clients_that_mostly_miss() -> Result<()> {
    let app = App::start_on_stack(
        start_servers_with_users().await?,
        &build_limit_config("requests = 1000\nmisses = 10"),
    )
    .await?;
    app.run_sql("DELETE FROM users WHERE id IN (7, 8)").await?;
    // Misses at the filter, at the origin, within a batch, and in a batch of mostly hits.
    for (client, path, expected) in [
        (1, "/users/99999", 10),
        (2, "/users/7", 10),
        (3, "/users?keys=1,7,8", 5),
        (4, "/users?keys=1,2,7", 30),
    ] {
        for api in list_hops(&app, client) {
            assert_eq!(count_allowed(&api, path, 30).await?, expected, "{path}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_limit_is_enforced_across_two_origins_and_two_workers() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let (_fleet, apis) = start_fleet(&stack).await?;
    let window = Duration::from_secs(10);

    // The default limit is 100 per window. Returns the send time of each allowed request.
    let send_paced_requests = async |address: &str, per_window: u32| {
        let apis = apis.each_ref().map(|api| as_client(api, address));
        let (start, mut allowed) = (Instant::now(), Vec::new());
        for (request, api) in (0..per_window * 7 / 2).zip(apis.iter().cycle()) {
            tokio::time::sleep_until((start + window * request / per_window).into()).await;
            let sent_at = start.elapsed();
            allowed.extend((api.get("/users/1").await?.status == 200).then_some(sent_at));
        }
        anyhow::Ok(allowed)
    };
    let (over_limit, under_limit) =
        tokio::try_join!(send_paced_requests("192.0.2.1", 1_000), send_paced_requests("192.0.2.2", 80))?;
    assert_eq!(
        under_limit.len(),
        280,
        "a client under its limit is never rejected, though half of its requests pass both hops"
    );
    let count_in_window = |start: &Duration| {
        over_limit.iter().filter(|sent_at| (*start..*start + window).contains(*sent_at)).count()
    };
    let max_count =
        over_limit.iter().filter(|start| **start > window / 2).map(count_in_window).max().unwrap();
    println!("at most {max_count} requests passed in one window");
    assert!((90..=130).contains(&max_count), "{max_count} requests passed in one window");
    Ok(())
}

#[tokio::test]
async fn the_local_limit_is_enforced_with_redis_or_the_origin_down() -> Result<()> {
    let mut app =
        App::start_on_stack(start_servers_with_users().await?, &build_limit_config("requests = 20")).await?;
    app.stack.redis.nodes.iter_mut().for_each(|node| node.process.kill());
    for api in list_hops(&app, 1) {
        assert_eq!(count_allowed(&api, "/users/1", 30).await?, 20);
    }
    app.origin.process.kill();
    assert_eq!(count_allowed(&list_hops(&app, 2)[0], "/users/1", 30).await?, 20);
    Ok(())
}

#[tokio::test]
async fn the_worker_uses_cloudflares_binding_where_it_is_configured() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let (origin, state) = (stack.start_origin(&build_users_config()).await?, tempfile::tempdir()?);
    let binding =
        "[[ratelimits]]\nname = \"RATE_LIMITER\"\nnamespace_id = \"1\"\nsimple = { limit = 5, period = 60 }";
    let edge = Worker::start_wrangler_dev(origin.public.port, binding, state.path()).await?;
    edge.warm_up(ABSENT_USER).await?;
    // The binding's period may roll over once in between.
    assert!(
        (5..=10).contains(&count_allowed(&edge.api.with_client_address("192.0.2.1"), "/users/1", 30).await?)
    );
    assert_eq!(edge.api.with_client_address("192.0.2.2").get("/users/1").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn batches_sent_to_each_node_in_turn_share_the_limit_too() -> Result<()> {
    let stack = start_servers_with_users().await?;
    let (_fleet, apis) = start_fleet(&stack).await?;
    let (start, mut allowed) = (Instant::now(), Vec::new());
    for (second, api) in (0..36).zip(apis.iter().cycle()) {
        tokio::time::sleep_until((start + Duration::from_secs(second)).into()).await;
        allowed.extend(
            (as_client(api, "192.0.2.1").get(format_user_batch(1..=100)).await?.status == 200)
                .then_some(second),
        );
    }
    // Each node allows its first batch, since it has no counts for the client yet.
    let later: Vec<_> = allowed.into_iter().filter(|second| *second >= 4).collect();
    assert!(later.len() >= 2 && later.is_sorted_by(|a, b| b - a >= 9), "{later:?}");
    Ok(())
}
