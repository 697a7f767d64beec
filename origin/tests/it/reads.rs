//! Reading through both hops.

use crate::app::*;

#[tokio::test]
async fn each_layer_answers_in_turn() -> Result<()> {
    let app = App::start().await?;
    let (cold, warm) = (app.get("/users/42").await?, app.get("/users/42").await?);
    assert_eq!(cold.json(), json!({"id": 42, "name": "user 42", "email": "user42@example.com"}));
    assert_eq!(
        (cold.get_responder(), warm.get_responder(), &warm.body),
        ("origin mysql".into(), "origin cache".into(), &cold.body)
    );

    app.run_sql("DELETE FROM users WHERE id = 7").await?;
    app.wait_for_replication().await?;
    let mut layers = Vec::new();
    for (api, path) in [
        (&app.edge.api, "/users/7"),
        (&app.edge.api, "/users/7"),
        (&app.edge.api, "/users/99999"),
        (&app.origin.public, ABSENT_USER),
    ] {
        let reply = api.get(path).await?;
        assert_eq!((reply.status, reply.get_header("cache-control")), (404, "no-store"));
        layers.push(reply.get_responder());
    }
    assert_eq!(layers, ["origin mysql", "origin sentinel", "edge filter", "origin filter"]);
    assert_eq!(warm.get_header("cache-control"), "no-store");
    Ok(())
}

#[tokio::test]
async fn rows_and_sentinels_expire_with_jitter() -> Result<()> {
    let app = App::start().await?;
    app.run_sql("DELETE FROM users WHERE id <= 20").await?;
    app.wait_for_replication().await?;
    app.edge.api.flood(4, format_user_paths(1..=40)).await?;
    for (ids, expected_ttl) in [(1..=20, 120), (21..=40, 3_600)] {
        let mut ttls = std::collections::BTreeSet::new();
        for id in ids {
            ttls.insert(app.stack.redis.run_command::<i64>(&format!("TTL {ROW_KEYS}:users:{id}")).await?);
        }
        assert!(
            ttls.len() > 5 && ttls.iter().all(|ttl| (ttl - expected_ttl).abs() <= expected_ttl / 10 + 10),
            "{ttls:?}"
        );
    }
    assert!(
        app.stack
            .redis
            .run_command::<String>(&format!("GET {ROW_KEYS}:users:1"))
            .await?
            .ends_with("@@EMPTY@@")
    );
    Ok(())
}

#[tokio::test]
async fn bad_input_gets_the_same_problem_at_both_hops() -> Result<()> {
    let app = App::start().await?;
    let too_many = format!("/users?keys={}1", "1,".repeat(100));
    for (path, status, expected_message) in [
        ("/users/007", 400, "leading zero"),
        ("/users/abc", 400, "whole number"),
        ("/users/1%20OR%201=1", 400, "whole number"),
        ("/users/0", 400, "between 1 and 10000000000"),
        ("/users/-1", 400, "between 1 and 10000000000"),
        ("/users/10000000001", 400, "between 1 and 10000000000"),
        ("/users/%FF", 400, "UTF-8"),
        ("/users", 400, "name a key"),
        ("/users?keys=1,x", 400, "item 2"),
        (&too_many, 400, "at most 100 keys"),
        (&format!("/users/{}", "1".repeat(9_000)), 414, "8192 bytes"),
        ("/users/1/posts", 404, "no such resource"),
    ] {
        let (at_edge, at_origin) = (app.get(path).await?, app.origin.public.get(path).await?);
        assert_eq!((at_edge.status, &at_edge.body), (status, &at_origin.body), "{path}");
        assert_eq!(at_edge.get_responder(), "edge validation");
        assert_eq!(at_edge.get_header("content-type"), "application/problem+json");
        assert!(
            at_edge.json()["status"] == status
                && at_edge.json()["detail"].as_str().unwrap().contains(expected_message),
            "{at_edge:?}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn head_etag_and_405_work_at_both_hops() -> Result<()> {
    let app = App::start().await?;
    for api in [&app.edge.api, &app.origin.public] {
        for path in ["/users/1", "/users?keys=1,150", "/users?keys=150,99999"] {
            let (get_reply, head) = (api.get(path).await?, api.send("HEAD", path, "").await?);
            assert_eq!(
                (head.status, head.body.as_str(), head.get_header("etag")),
                (200, "", get_reply.get_header("etag"))
            );
            let unchanged = api
                .with_header("if-none-match", &format!("\"other\", W/{}", get_reply.get_header("etag")))
                .get(path)
                .await?;
            assert_eq!((unchanged.status, unchanged.body.as_str()), (304, ""), "{path}");
            assert_eq!(api.with_header("if-none-match", "\"other\"").get(path).await?.status, 200);
        }
        assert_eq!(api.send("HEAD", ABSENT_USER, "").await?.status, 404);
        let rejected = api.send("DELETE", "/users/1", "").await?;
        assert_eq!((rejected.status, rejected.get_header("allow")), (405, "GET, HEAD"));
    }
    let old = app.get("/users/1").await?;
    app.origin.internal.send("PATCH", "/users/1", json!({"name": "changed"})).await?;
    assert_eq!(
        app.edge.api.with_header("if-none-match", old.get_header("etag")).get("/users/1").await?.status,
        200
    );
    Ok(())
}

#[tokio::test]
async fn a_batch_keeps_its_order_and_costs_one_select() -> Result<()> {
    let app = App::start().await?;
    app.warm_cache("/users/2").await?;
    let keys: Vec<u64> = [3, 150, 2, 99_999, 3].into_iter().chain(10..105).collect();
    let path = format_user_batch(keys.iter().copied());
    let expected: Vec<_> =
        keys.iter().map(|id| if [150, 99_999].contains(id) { json!(null) } else { json!(id) }).collect();

    let before = count_lookup_selects(&app.origin).await?;
    for layer in ["origin mysql", "origin cache"] {
        let reply = app.get(&path).await?;
        let ids: Vec<_> =
            reply.json()["items"].as_array().unwrap().iter().map(|row| row["id"].clone()).collect();
        assert_eq!((ids, reply.get_responder().as_str()), (expected.clone(), layer));
    }
    assert_eq!(count_lookup_selects(&app.origin).await? - before, 1);
    assert_eq!(
        app.origin.sum_metric(&["nullgate_table_keys_total"]).await?,
        1.0 + 96.0,
        "the SELECT must exclude absent and cached keys"
    );

    let absent = app.get("/users?keys=150,99999").await?;
    assert_eq!(
        (absent.json(), absent.get_responder().as_str()),
        (json!({"items": [null, null]}), "edge filter")
    );
    Ok(())
}

#[tokio::test]
async fn a_cached_batch_costs_one_round_trip_to_redis() -> Result<()> {
    let app = App::start_on_single_redis().await?;
    app.warm_cache("/users?keys=1,2,3,4,5").await?;
    app.stack.redis.run_command::<()>("CONFIG RESETSTAT").await?;
    app.get("/users?keys=1,2,3,4,5").await?;
    assert!(
        app.stack.redis.run_command::<String>("INFO commandstats").await?.contains("cmdstat_mget:calls=1,")
    );
    Ok(())
}

#[tokio::test]
async fn a_thousand_concurrent_requests_for_one_key_cost_one_select() -> Result<()> {
    let app = App::start().await?;
    app.run_sql("DELETE FROM users WHERE id IN (9, 11)").await?;
    app.wait_for_replication().await?;
    let (origin, edge) = (&app.origin.public, &app.edge.api);
    for (api, id, status) in [(origin, 8, 200), (origin, 9, 404), (edge, 10, 200), (edge, 11, 404)] {
        let before = count_lookup_selects(&app.origin).await?;
        let flood = api.flood(1_000, format_user_paths([id; 1_000])).await?;
        assert_eq!(flood.count_by_status(status), 1_000, "{:?}", flood.replies);
        assert_eq!(count_lookup_selects(&app.origin).await? - before, 1);
    }
    Ok(())
}
