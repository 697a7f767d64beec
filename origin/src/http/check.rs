//! `/_nullgate/check`: the user's proxy asks whether to forward a request to the application.
//!
//! The status is 200 unless a guard refuses, even for a misconfigured proxy: one that acts on the status would
//! return any other response to the client.

use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, StatusCode};
use nullgate_shared::guard::{CHECK_PATH, Settings};
use nullgate_shared::layer::{Hop, Layer};
use nullgate_shared::problem::Problem;
use prometheus_client::metrics::counter::Counter;

use super::client::TrustedProxies;
use super::read::{FORWARDED_URI, get_request_target};
use super::respond::{self, TEXT};
use crate::app::GuardService;
use crate::telemetry::logging::warn_throttled;
use crate::telemetry::metrics::Metrics;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const FORWARDED_METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
const ABSENT: Problem = Problem::row_not_found(Layer::Filter);

pub struct CheckRoute {
    guarding: Arc<GuardService>,
    trusted_proxies: TrustedProxies,
    /// Invalid checks that only a misconfigured proxy can cause. The alert uses this counter.
    ignored_checks: Counter,
    /// Invalid checks that may be a visitor's request or a misconfigured proxy's.
    unattributed_checks: Counter,
    /// Rendered once, since it is the response to most checks of a flood.
    absent_refusal: (HeaderMap, Bytes),
}

impl CheckRoute {
    pub fn new(guarding: Arc<GuardService>, trusted_proxies: TrustedProxies, metrics: &Metrics) -> Self {
        let absent_refusal = render_refusal(guarding.guards.get_settings(), &ABSENT);
        Self {
            guarding,
            trusted_proxies,
            ignored_checks: metrics.ignored_checks.clone(),
            unattributed_checks: metrics.unattributed_checks.clone(),
            absent_refusal,
        }
    }

    pub async fn handle_check(&self, peer: IpAddr, request: &Parts) -> Response {
        if !self.trusted_proxies.contains(peer) {
            return self.ignore_untrusted(peer, request);
        }
        let Some((method, target)) = parse_forwarded_request(request) else {
            return self.ignore_malformed(peer, &request.headers);
        };
        let headers = &request.headers;
        let get_client_address = || self.trusted_proxies.find_client_address(peer, headers);
        let Some(refusal) = self.guarding.check_request(method, target, get_client_address, headers).await
        else {
            return respond::build_uncached_response(StatusCode::OK, TEXT, Body::empty());
        };
        let (headers, body) = if refusal == ABSENT {
            self.absent_refusal.clone()
        } else {
            render_refusal(self.guarding.guards.get_settings(), &refusal)
        };
        respond::build_response(refusal.status, headers, body)
    }

    /// A visitor can forge a well-formed check, but not a private `peer` address.
    fn ignore_untrusted(&self, peer: IpAddr, request: &Parts) -> Response {
        let is_misconfigured = is_private_address(peer) && parse_forwarded_request(request).is_some();
        self.ignore_check(peer, is_misconfigured, "its address is not in `trusted_proxies`")
    }

    /// A trusted proxy adds `X-Forwarded-For` to each request that it forwards. A visitor can forge any
    /// other header but can't remove that one, so only a request without it is certainly the proxy's own.
    fn ignore_malformed(&self, peer: IpAddr, headers: &HeaderMap) -> Response {
        let reason =
            "it needs one X-Forwarded-Uri and one X-Forwarded-Method, at exactly the check route's path";
        self.ignore_check(peer, !headers.contains_key(FORWARDED_FOR), reason)
    }

    /// Each warning has its own throttle, so visitors can't suppress the one about a misconfigured proxy.
    fn ignore_check(&self, peer: IpAddr, is_misconfigured: bool, reason: &str) -> Response {
        if is_misconfigured {
            self.ignored_checks.inc();
            warn_throttled!("ignored a check from {peer}, where the proxy is misconfigured: {reason}");
        } else {
            self.unattributed_checks.inc();
            warn_throttled!("ignored a check from {peer}, which may be a visitor's request: {reason}");
        }
        let message = format!("a request to {CHECK_PATH} was told to go on unchecked: {reason}\n");
        respond::build_uncached_response(StatusCode::OK, TEXT, message)
    }
}

/// Whether `address` is loopback, or in a range of RFC 1918 or RFC 4193.
fn is_private_address(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_loopback() || address.is_private(),
        IpAddr::V6(address) => address.is_loopback() || address.is_unique_local(),
    }
}

fn render_refusal(settings: &Settings, refusal: &Problem) -> (HeaderMap, Bytes) {
    let (headers, body) = settings.build_refusal(refusal, Hop::Origin);
    (respond::build_header_map(headers), body.into())
}

/// The client's method and target. Envoy sends its method, and appends the target to the path. The
/// other proxies send both in headers.
/// `None` if a header is missing or repeated, or if the request mixes the two forms.
fn parse_forwarded_request(request: &Parts) -> Option<(&str, &str)> {
    let get_single_header = |name| {
        let mut values = request.headers.get_all(name).into_iter();
        // A target that isn't UTF-8 matches no guard, and is no fault of the proxy's.
        let text = values.next().map(|value| str::from_utf8(value.as_bytes()).unwrap_or_default());
        text.filter(|_| values.next().is_none())
    };
    if request.uri.path() == CHECK_PATH {
        return get_single_header(FORWARDED_METHOD).zip(get_single_header(FORWARDED_URI));
    }
    let target = get_request_target(request).strip_prefix(CHECK_PATH)?;
    // Another proxy with a trailing slash in its check URL would otherwise appear to check `/`.
    (!request.headers.contains_key(FORWARDED_URI)).then_some((request.method.as_str(), target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_and_private_ranges_are_private_addresses() {
        for address in ["127.0.0.1", "10.0.0.1", "172.17.0.2", "::ffff:192.168.0.1", "::1", "fd00::1"] {
            assert!(is_private_address(address.parse().unwrap()), "{address}");
        }
        for address in ["192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1"] {
            assert!(!is_private_address(address.parse().unwrap()), "{address}");
        }
    }
}
