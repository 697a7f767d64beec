//! The public listener: who the client is, and whether it may use the edge's routes.
//!
//! Reads and checks bypass the router, since they are the hot path and need no routing.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::response::Response;
use http::header::{ACCESS_CONTROL_REQUEST_METHOD, ORIGIN};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode};
use hyper::body::Incoming;
use nullgate_shared::cors::Cors;
use nullgate_shared::guard::CHECK_PATH;
use nullgate_shared::layer::Layer;
use nullgate_shared::limit::Client;
use nullgate_shared::protocol::{CLIENT_HEADER, COUNTED_CLIENT_HEADER, EDGE_HEADER};
use prometheus_client::metrics::counter::Counter;
use tower::ServiceExt;

use super::auth;
use super::check::CheckRoute;
use super::client::{TrustedProxies, parse_address};
use super::read::handle_read;
use super::request_id::RequestId;
use super::respond;
use crate::app::{Caller, ReadService};
use crate::config::secrets::Secret;

pub struct Public {
    pub reads: Arc<ReadService>,
    pub check: CheckRoute,
    pub edge_routes: Router,
    pub edge_secret: Secret,
    pub edge_forwards: Counter,
    pub cors: Cors,
    pub trusted_proxies: TrustedProxies,
}

impl Public {
    pub async fn handle_request(self: Arc<Self>, peer: IpAddr, request: Request<Incoming>) -> Response {
        if request.uri().path().starts_with(CHECK_PATH) {
            return self.check.handle_check(peer, &request.into_parts().0).await;
        }
        if request.uri().path().starts_with("/_nullgate/")
            && auth::has_bearer(request.headers(), &self.edge_secret)
        {
            let Ok(response) = Box::pin(self.edge_routes.clone().oneshot(request)).await;
            return response;
        }

        let (request, _) = request.into_parts();
        let cors = &self.cors;
        let cors_headers = request
            .headers
            .get(ORIGIN)
            .filter(|_| cors.is_enabled())
            .and_then(|origin| cors.get_headers(origin.to_str().ok()?));
        let is_preflight =
            request.method == Method::OPTIONS && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD);
        let caller = self.identify_caller(peer, &request.headers);
        let mut response = if cors_headers.is_some() && is_preflight {
            let build_preflight_response =
                |()| respond::build_rows_response(StatusCode::NO_CONTENT, Layer::Validation, Body::empty());
            self.reads
                .charge_rate_limit(caller, 1)
                .map_or_else(|refusal| respond::build_problem_response(&refusal), build_preflight_response)
        } else {
            handle_read(&self.reads, &request, caller).await
        };
        for (name, value) in cors_headers.into_iter().flatten() {
            response
                .headers_mut()
                .extend(HeaderValue::try_from(value).map(|value| (HeaderName::from_static(name), value)));
        }
        RequestId::from_headers(&request.headers).finish_response(response)
    }

    /// Also increments `edge_forwards` if the request has the edge secret.
    fn identify_caller(&self, peer: IpAddr, headers: &HeaderMap) -> Caller {
        let is_from_edge = headers
            .get(const { HeaderName::from_static(EDGE_HEADER) })
            .is_some_and(|secret| self.edge_secret.accepts(secret.as_bytes()));
        if !is_from_edge {
            return Caller::Public(
                self.reads.identify_client(self.trusted_proxies.find_client_address(peer, headers), headers),
            );
        }
        self.edge_forwards.inc();
        let identify_from_header = |name| {
            let address = headers.get(name)?.to_str().ok().and_then(parse_address);
            Some(self.reads.identify_client(address.unwrap_or(peer), headers))
        };
        match identify_from_header(const { HeaderName::from_static(CLIENT_HEADER) }) {
            Some(client) => Caller::Public(client),
            None => Caller::Counted(
                identify_from_header(const { HeaderName::from_static(COUNTED_CLIENT_HEADER) })
                    .unwrap_or(Client::unlimited(peer)),
            ),
        }
    }
}
