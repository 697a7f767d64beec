//! A mock upstream application that reports the requests it receives.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::extract::WebSocketUpgrade;
use axum::extract::ws::WebSocket;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::any;
use axum::{Json, Router};
use serde_json::json;
use tokio::task::JoinSet;

/// Responds with a JSON description of the request. The header `x-status` sets the status, and
/// `x-delay` a delay in seconds. Two paths differ:
///
/// - `/echo` streams the request body back.
/// - `/socket` is a WebSocket that echoes each message.
pub struct Application {
    pub port: u16,
    _server: JoinSet<std::io::Result<()>>,
}

impl Application {
    pub async fn start() -> Result<Self> {
        let router = Router::new()
            .route("/echo", any(echo_body))
            .route("/socket", any(async |upgrade: WebSocketUpgrade| upgrade.on_upgrade(echo_messages)))
            .fallback(describe_request);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let (port, mut server) = (listener.local_addr()?.port(), JoinSet::new());
        server.spawn(axum::serve(listener, router).into_future());
        Ok(Self { port, _server: server })
    }
}

async fn echo_body(headers: HeaderMap, body: Body) -> Response {
    let encoding = headers.get("content-encoding").map(|encoding| ("content-encoding", encoding.clone()));
    (AppendHeaders(encoding), Body::from_stream(body.into_data_stream())).into_response()
}

async fn echo_messages(mut socket: WebSocket) {
    while let Some(Ok(message)) = socket.recv().await {
        socket.send(message).await.ok();
    }
}

async fn describe_request(method: Method, uri: Uri, headers: HeaderMap, body: String) -> Response {
    let headers: BTreeMap<_, _> = headers
        .iter()
        .map(|(name, value)| (name.as_str(), String::from_utf8_lossy(value.as_bytes())))
        .collect();
    let parse_header = |name| headers.get(name).and_then(|text| text.parse::<u16>().ok());
    tokio::time::sleep(Duration::from_secs(parse_header("x-delay").unwrap_or(0).into())).await;
    let status =
        parse_header("x-status").and_then(|code| StatusCode::from_u16(code).ok()).unwrap_or_default();
    let response_headers =
        AppendHeaders([("location", "/elsewhere"), ("set-cookie", "a=1"), ("set-cookie", "b=2")]);
    let request =
        json!({"method": method.as_str(), "target": uri.to_string(), "headers": headers, "body": body});
    (status, response_headers, Json(request)).into_response()
}
