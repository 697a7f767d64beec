//! The two forms of `Authorization`.

use axum::response::Response;
use headers::authorization::{Basic, Bearer};
use headers::{Authorization, HeaderMapExt};
use http::header::WWW_AUTHENTICATE;
use http::{HeaderMap, HeaderValue};
use nullgate_shared::problem::{Problem, ProblemKind};

use super::respond;
use crate::config::secrets::Secret;

pub fn has_bearer(headers: &HeaderMap, secret: &Secret) -> bool {
    headers
        .typed_get::<Authorization<Bearer>>()
        .is_some_and(|bearer| secret.accepts(bearer.token().as_bytes()))
}

/// Whether Basic authentication has `secret` as its password, with any user name. A browser can prompt for this
/// form.
pub fn has_password(headers: &HeaderMap, secret: &Secret) -> bool {
    headers
        .typed_get::<Authorization<Basic>>()
        .is_some_and(|basic| secret.accepts(basic.password().as_bytes()))
}

pub fn build_unauthorized_response(challenge: HeaderValue) -> Response {
    let mut response = respond::build_problem_response(&Problem::new(
        ProblemKind::Unauthorized,
        "this route needs the internal token",
    ));
    response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
    response
}
