//! The internal listener's monitoring routes. The probes need no token, and the others do.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Redirect, Response};
use axum::routing::get;
use http::{HeaderMap, HeaderValue, StatusCode};
use nullgate_shared::problem::{Problem, READ_METHODS};

use super::respond::{self, ProblemResponse, TEXT, build_json_response};
use super::{auth, openapi, page};
use crate::app::status::Fault;
use crate::app::traffic::Recorder;
use crate::app::{Health, Registry};
use crate::config::is_reserved_name;
use crate::config::secrets::Tokens;
use crate::telemetry::metrics::CONTENT_TYPE;

const CHALLENGE: HeaderValue =
    HeaderValue::from_static("Basic realm=\"Nullgate: the internal token is the password\"");

pub struct Monitoring {
    pub tokens: Tokens,
    pub registry: Arc<Registry>,
    pub health: Arc<Health>,
    pub traffic: Arc<Recorder>,
}

type SharedState = State<Arc<Monitoring>>;

/// Whether `path` is a monitoring route. No resource can have such a path.
pub fn has_route(path: &str) -> bool {
    matches!(path, "/" | "/openapi.json") || path.split('/').nth(1).is_some_and(is_reserved_name)
}

pub fn build_router(monitoring: Monitoring) -> Router {
    let monitoring = Arc::new(monitoring);
    Router::new()
        .route("/metrics", get(get_metrics))
        .route("/status", get(get_status))
        .route("/status/traffic", get(async |state| get_traffic(state, Path(u64::MAX)).await))
        .route("/status/traffic/{since}", get(get_traffic))
        .route(
            "/openapi.json",
            get(async |State(state): SharedState| {
                build_json_response(&openapi::build_document(&state.registry))
            }),
        )
        .route_layer(from_fn_with_state(monitoring.clone(), require_token))
        // Relative, for a proxy that puts the listener under a path of its own.
        .route("/", get(Redirect::temporary("status")))
        .route("/status/", get(Redirect::temporary("../status")))
        .route("/status/assets/{name}", get(async |Path(name): Path<String>| page::serve_asset(&name)))
        .route("/healthz", get(async || respond::build_uncached_response(StatusCode::OK, TEXT, "ok\n")))
        .route("/readyz", get(get_readiness))
        .method_not_allowed_fallback(async || ProblemResponse(Problem::method_not_allowed(READ_METHODS)))
        .fallback(async || ProblemResponse(Problem::NO_ROUTE))
        .with_state(monitoring)
}

async fn require_token(State(state): SharedState, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let has_token = |token| auth::has_bearer(headers, token) || auth::has_password(headers, token);
    if has_token(&state.tokens.internal) || has_token(&state.tokens.read) {
        next.run(request).await
    } else if request.uri().path() == "/status" && page::accepts_html(headers) {
        page::build_sign_in_page(CHALLENGE)
    } else {
        auth::build_unauthorized_response(CHALLENGE)
    }
}

/// A degraded origin is still ready: every origin shares its fault, and it serves what it can.
async fn get_readiness(State(state): SharedState) -> Result<Response, ProblemResponse> {
    let list_causes = |faults: Vec<Fault>| faults.into_iter().map(|fault| fault.cause);
    if let Err(reason) = state.health.readiness.ensure_ready() {
        let reasons: Vec<_> = list_causes(state.health.server_faults.list_faults()).chain([reason]).collect();
        return Err(Problem::unavailable(reasons.join("; ")).into());
    }
    let lines: String =
        list_causes(state.health.list_faults()).map(|cause| format!("degraded: {cause}\n")).collect();
    Ok(respond::build_uncached_response(StatusCode::OK, TEXT, format!("ready\n{lines}")))
}

async fn get_metrics(State(state): SharedState) -> Result<Response, ProblemResponse> {
    let text = state.health.render_metrics().map_err(|error| Problem::unavailable(error.to_string()))?;
    Ok(respond::build_uncached_response(StatusCode::OK, CONTENT_TYPE, text))
}

/// Responds with the status page if `headers` accept HTML, and otherwise with JSON.
async fn get_status(State(state): SharedState, headers: HeaderMap) -> Result<Response, ProblemResponse> {
    if page::accepts_html(&headers) {
        Ok(page::build_status_page())
    } else {
        build_json_response(&state.health.get_status())
    }
}

async fn get_traffic(State(state): SharedState, Path(since): Path<u64>) -> Result<Response, ProblemResponse> {
    build_json_response(&state.traffic.build_overview(since).await)
}
