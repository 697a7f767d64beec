//! The internal listener: rows, writes and key queries, for callers with a token.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::header::CACHE_CONTROL;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request};
use hyper::body::Incoming;
use nullgate_shared::content::has_directive;
use nullgate_shared::limit::Client;
use nullgate_shared::problem::{EXISTS_PATH, Problem, ProblemKind};
use nullgate_shared::target::is_read;
use tower::ServiceExt;

use super::body::read_json;
use super::jobs::{EXPORT_PATH, JOBS_PATH, JobRoutes};
use super::read::handle_read;
use super::request_id::RequestId;
use super::respond::{self, ProblemResponse};
use super::writes::Writes;
use super::{auth, exists, monitoring};
use crate::app::explain::Explainer;
use crate::app::{Caller, ReadService};
use crate::config::secrets::Tokens;
use crate::lookup::Freshness;

pub const EXPLAIN_PATH: &str = "/_nullgate/explain";

pub struct Internal {
    pub tokens: Tokens,
    pub reads: Arc<ReadService>,
    pub writes: Writes,
    pub explainer: Explainer,
    pub jobs: JobRoutes,
    pub monitoring: Router,
}

impl Internal {
    pub async fn handle_request(self: Arc<Self>, peer: IpAddr, request: Request<Incoming>) -> Response {
        let id = RequestId::from_headers(request.headers());
        let response = if monitoring::has_route(request.uri().path()) {
            self.monitoring.clone().oneshot(request).await.into_response()
        } else {
            let (request, body) = request.into_parts();
            self.route_request(peer, &request, Body::new(body)).await.into_response()
        };
        id.finish_response(response)
    }

    /// Serves the routes that need a bearer token. Basic credentials are not accepted, since a browser sends them
    /// automatically for any page.
    async fn route_request(
        &self,
        peer: IpAddr,
        request: &Parts,
        body: Body,
    ) -> Result<Response, ProblemResponse> {
        let may_write = auth::has_bearer(&request.headers, &self.tokens.internal);
        if !may_write && !auth::has_bearer(&request.headers, &self.tokens.read) {
            return Ok(auth::build_unauthorized_response(HeaderValue::from_static("Bearer")));
        }
        let freshness = if has_no_cache(&request.headers) { Freshness::Latest } else { Freshness::Default };
        let caller = Caller::Internal(Client::unlimited(peer), freshness);

        let (path, body_timeout) = (request.uri.path(), self.writes.body_timeout);
        let exists_resource = path.strip_prefix(EXISTS_PATH);
        if (exists_resource.is_some() || path == EXPLAIN_PATH) && request.method != Method::POST {
            Err(Problem::method_not_allowed("POST").into())
        } else if let Some(name) = exists_resource {
            exists::handle_exists(&self.reads, name, caller, read_json(body, body_timeout).await?).await
        } else if path == EXPLAIN_PATH {
            respond::build_json_response(&self.explainer.explain(read_json(body, body_timeout).await?).await?)
        } else if let Some(name) = path.strip_prefix(JOBS_PATH) {
            match request.method {
                Method::GET => self.jobs.get_progress(name).await,
                Method::POST => {
                    self.jobs.request_job(name, read_json(body, body_timeout).await?, may_write).await
                }
                _ => Err(Problem::method_not_allowed("GET, POST").into()),
            }
        } else if let Some(name) = path.strip_prefix(EXPORT_PATH).filter(|_| request.method == Method::GET) {
            self.jobs.export_snapshot(name).await
        } else if is_read(request.method.as_str()) {
            Ok(handle_read(&self.reads, request, caller).await)
        } else if may_write {
            Ok(self.writes.handle_request(request, body).await?)
        } else {
            Err(Problem::new(ProblemKind::ReadOnlyToken, "this token only reads").into())
        }
    }
}

fn has_no_cache(headers: &HeaderMap) -> bool {
    headers.get_all(CACHE_CONTROL).iter().any(|value| has_directive(value.as_bytes(), "no-cache"))
}
