//! The id that ties a request to its line in the log.

use axum::response::Response;
use http::{HeaderMap, HeaderName, HeaderValue};
use nullgate_shared::protocol::REQUEST_ID_HEADER;

use crate::base::id;
use crate::telemetry::logging::warn_throttled;

const REQUEST_ID: HeaderName = HeaderName::from_static(REQUEST_ID_HEADER);
const MAX_REQUEST_ID_BYTES: usize = 64;

/// The id that the edge or another caller gave a request, if it is safe to log.
pub struct RequestId(Option<HeaderValue>);

impl RequestId {
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let is_valid = |id: &&HeaderValue| {
            id.len() <= MAX_REQUEST_ID_BYTES
                && id.as_bytes().iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
        };
        Self(headers.get(REQUEST_ID).filter(is_valid).cloned())
    }

    /// Logs `response` and sets its request id header. A 5xx response to a request without an id gets a new one.
    pub fn finish_response(self, mut response: Response) -> Response {
        let status = response.status();
        let generate_id = || {
            status
                .is_server_error()
                .then(|| HeaderValue::try_from(id::generate_random().to_string()).ok())
                .flatten()
        };
        if let Some(id) = self.0.or_else(generate_id) {
            let (request_id, status_code) = (id.to_str().unwrap_or_default(), status.as_u16());
            if status.is_server_error() {
                warn_throttled!(request_id, status = status_code, "a request failed");
            } else {
                tracing::debug!(request_id, status = status_code, "answered");
            }
            response.headers_mut().insert(REQUEST_ID, id);
        }
        response
    }
}
