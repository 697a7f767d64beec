//! Three axum handlers to compare with: `peers PORT MYSQL_URL REDIS_URL`.

use anyhow::{Result, bail};
use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::ListenerExt;
use redis::AsyncTypedCommands;
use redis::aio::MultiplexedConnection;
use serde_json::json;
use sqlx::MySqlPool;
use sqlx::mysql::MySqlPoolOptions;

#[derive(Clone)]
struct Servers {
    mysql: MySqlPool,
    redis: MultiplexedConnection,
}

#[tokio::main]
async fn main() -> Result<()> {
    let [_, port, mysql_url, redis_url] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: peers PORT MYSQL_URL REDIS_URL");
    };
    let mysql =
        MySqlPoolOptions::new().max_connections(16).test_before_acquire(false).connect(mysql_url).await?;
    let redis = redis::Client::open(redis_url.as_str())?.get_multiplexed_async_connection().await?;
    let router = Router::new()
        .route("/empty/{id}", get(async || build_response(Ok(None))))
        .route(
            "/select/{id}",
            get(async |State(servers): State<Servers>, Path(id)| {
                build_response(select_user(&servers.mysql, id).await)
            }),
        )
        .route(
            "/cache-aside/{id}",
            get(async |State(servers), Path(id)| build_response(get_user_cache_aside(servers, id).await)),
        )
        .with_state(Servers { mysql, redis });
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    Ok(axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), router).await?)
}

async fn select_user(mysql: &MySqlPool, id: u64) -> Result<Option<String>> {
    let query = sqlx::query_as("SELECT id, name, email FROM users WHERE id = ?").bind(id);
    let row: Option<(u64, String, Option<String>)> = query.fetch_optional(mysql).await?;
    Ok(row.map(|(id, name, email)| json!({"id": id, "name": name, "email": email}).to_string()))
}

/// Reads through the Redis cache with no filter, so every absent id costs a SELECT.
async fn get_user_cache_aside(mut servers: Servers, id: u64) -> Result<Option<String>> {
    let key = format!("user:{id}");
    if let Some(cached) = servers.redis.get(&key).await? {
        return Ok(Some(cached));
    }
    let row = select_user(&servers.mysql, id).await?;
    if let Some(row) = &row {
        servers.redis.set_ex(&key, row, 3600).await?;
    }
    Ok(row)
}

fn build_response(row: Result<Option<String>>) -> Response {
    let json = [(CONTENT_TYPE, "application/json")];
    match row {
        Ok(Some(row)) => (json, row).into_response(),
        Ok(None) => (StatusCode::NOT_FOUND, json, r#"{"error":"not found"}"#).into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
    }
}
