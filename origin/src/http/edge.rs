//! `/_nullgate/`: syncs and snapshots for the edge.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::Response;
use axum::routing::{get, post};
use http::header::CACHE_CONTROL;
use http::{HeaderValue, StatusCode};
use nullgate_shared::journal::Id;
use nullgate_shared::problem::{Problem, ProblemKind};
use nullgate_shared::protocol::{self, SNAPSHOTS_PATH, SYNC_PATH, SyncRequest};

use super::body::read_bytes;
use super::respond::{self, BINARY, ProblemResponse};
use crate::app::{FleetLimiter, GuardService, ReadService};
use crate::replica::EdgeFeed;
use crate::telemetry::metrics::Metrics;

pub struct EdgeRoutes {
    pub feed: EdgeFeed,
    pub limiter: Arc<FleetLimiter>,
    pub reads: Arc<ReadService>,
    pub guarding: Arc<GuardService>,
    pub metrics: Arc<Metrics>,
    pub body_timeout: Duration,
}

pub fn build_router(state: EdgeRoutes) -> Router {
    Router::new()
        .route(SYNC_PATH, post(handle_sync))
        .route(&format!("{SNAPSHOTS_PATH}/{{resource}}/{{id}}/{{offset}}"), get(get_snapshot_part))
        .fallback(async || ProblemResponse(Problem::NO_ROUTE))
        .with_state(Arc::new(state))
}

async fn handle_sync(State(routes): State<Arc<EdgeRoutes>>, body: Body) -> Result<Response, ProblemResponse> {
    let EdgeRoutes { feed, limiter, reads, guarding, metrics, body_timeout } = &*routes;
    let request: SyncRequest = protocol::decode(&read_bytes(body, *body_timeout).await?)
        .map_err(|error| Problem::new(ProblemKind::InvalidBody, error.to_string()))?;
    for (resource, layer, count) in &request.answers {
        reads.record_edge_count(resource, *layer, *count);
    }
    for (template, outcome, count) in &request.guarded {
        guarding.record_edge_count(template, *outcome, *count);
    }
    reads.merge_edge_top_lists(&request.top);
    let subject_counts = limiter.merge_edge_counts(&request.subject_counts);
    let reply = protocol::encode(&feed.build_sync_reply(&request, subject_counts).await);
    metrics.edge_syncs.inc();
    metrics.edge_bytes.inc_by(reply.len() as u64);
    Ok(respond::build_uncached_response(StatusCode::OK, BINARY, reply))
}

/// Serves the part at `offset`, and counts it in `edge_bytes`, and in `edge_snapshots` if it is the first.
async fn get_snapshot_part(
    State(routes): State<Arc<EdgeRoutes>>,
    Path((resource, id, offset)): Path<(String, Id, usize)>,
) -> Result<Response, ProblemResponse> {
    let part = routes.feed.read_snapshot_part(resource, id, offset).await;
    let bytes = part.map_err(|error| Problem::unavailable(format!("{error:#}")))?.ok_or(Problem::NO_ROUTE)?;
    if offset == 0 {
        routes.metrics.edge_snapshots.inc();
    }
    routes.metrics.edge_bytes.inc_by(bytes.len() as u64);
    let mut response = respond::build_uncached_response(StatusCode::OK, BINARY, bytes);
    // A snapshot is immutable, but private since it reveals which keys exist.
    response
        .headers_mut()
        .insert(CACHE_CONTROL, HeaderValue::from_static("private, max-age=86400, immutable"));
    Ok(response)
}
