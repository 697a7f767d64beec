//! `POST /_nullgate/exists/{resource}`.

use super::*;

#[tokio::test]
async fn exists_answers_each_key_in_order_and_caches_no_row() -> Result<()> {
    let stack = start_servers_with_users().await?;
    stack.mysql.run_sql("INSERT INTO users VALUES (9007199254740993, 'large', NULL)").await?;
    let origin = stack.start_origin(&format_resource("users", "users", "id", &["id", "name"], "")).await?;
    let query_keys = async |keys| post_exists(&origin.internal, "users", keys).await;
    let keys = json!([1, "2", 150, "abc", 1.5, -1, 9007199254740993_u64, 9007199254740992_u64, 1]);
    let expected = [true, true, false, false, false, false, true, false, true];
    assert_eq!(query_keys(keys).await?.json(), json!({"exists": expected}));
    assert_eq!(query_keys(json!([])).await?.json(), json!({"exists": []}));

    let max_batch: Vec<_> = (1..=10_000).collect();
    let expected: Vec<_> = max_batch.iter().map(|id| *id <= ROWS && *id != 150).collect();
    assert_eq!(query_keys(json!(max_batch)).await?.json()["exists"], json!(expected));
    for key in stack.redis.list_keys(&format!("{ROW_KEYS}:*")).await? {
        let value: String = stack.redis.run_command(&format!("GET {key}")).await?;
        assert!(!value.contains("user "), "{key} contains {value}");
    }
    // A key cached by an existence check is loaded on its first read. The row then serves both lookups.
    for layer in ["origin mysql", "origin cache"] {
        let reply = origin.public.get("/users/1").await?;
        assert_eq!((reply.get_responder().as_str(), &reply.json()["name"]), (layer, &json!("user 1")));
        assert_eq!(query_keys(json!([1])).await?.json()["exists"], json!([true]));
    }
    stack.mysql.run_sql("INSERT INTO users VALUES (150, 'new', NULL)").await?;
    assert_eq!(query_keys(json!([150])).await?.json()["exists"], json!([true]));

    let too_many = query_keys(json!(vec![1; 10_001])).await?;
    assert!(too_many.status == 400 && too_many.body.contains("at most 10000"), "{too_many:?}");
    assert_eq!(query_keys(json!("1")).await?.status, 400);
    assert_eq!(post_exists(&origin.internal, "unknown", json!([1])).await?.status, 404);
    assert_eq!(origin.internal.get("/_nullgate/exists/users").await?.status, 405);
    assert_eq!(post_exists(&HttpClient::new(origin.internal.port), "users", json!([1])).await?.status, 401);
    assert_eq!(post_exists(&origin.public, "users", json!([1])).await?.status, 405);
    Ok(())
}
