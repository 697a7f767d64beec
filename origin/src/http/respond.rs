//! Builds HTTP responses from answers and problems.

use std::borrow::Cow;
use std::sync::LazyLock;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream;
use http::header::{CACHE_CONTROL, CACHE_STATUS, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use nullgate_shared::layer::{Hop, Layer};
use nullgate_shared::problem::Problem;
use serde::Serialize;

pub const JSON: &str = "application/json";
pub const BINARY: &str = "application/octet-stream";
pub const TEXT: &str = "text/plain; charset=utf-8";
const CHUNK_BYTES: usize = 16 << 10;

/// A [`Problem`] that an axum handler can return.
pub struct ProblemResponse(pub Problem);

impl From<Problem> for ProblemResponse {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

impl IntoResponse for ProblemResponse {
    fn into_response(self) -> Response {
        build_problem_response(&self.0)
    }
}

pub fn build_problem_response(problem: &Problem) -> Response {
    // Rendered once, since it is the response to most requests of a flood.
    const ABSENT: Problem = Problem::row_not_found(Layer::Filter);
    static RENDERED: LazyLock<(HeaderMap, String)> =
        LazyLock::new(|| (build_header_map(ABSENT.build_headers(Hop::Origin)), ABSENT.build_body()));

    let (headers, body) = if *problem == ABSENT {
        (RENDERED.0.clone(), Body::from(RENDERED.1.as_str()))
    } else {
        (build_header_map(problem.build_headers(Hop::Origin)), Body::from(problem.build_body()))
    };
    build_response(problem.status, headers, body)
}

pub fn build_response(status: StatusCode, headers: HeaderMap, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

pub fn build_header_map(headers: Vec<(&'static str, Cow<'static, str>)>) -> HeaderMap {
    let convert_header = |(name, value)| {
        let value = match value {
            Cow::Borrowed(text) => HeaderValue::from_static(text),
            Cow::Owned(text) => HeaderValue::try_from(text).ok()?,
        };
        Some((HeaderName::from_static(name), value))
    };
    headers.into_iter().filter_map(convert_header).collect()
}

/// A response with `Cache-Control: no-store`.
pub fn build_uncached_response(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Body>,
) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
    response
}

pub fn build_json_response(value: &impl Serialize) -> Result<Response, ProblemResponse> {
    let body = serde_json::to_vec(value).map_err(|error| Problem::unavailable(error.to_string()))?;
    Ok(build_uncached_response(StatusCode::OK, JSON, body))
}

/// An uncached JSON response whose `Cache-Status` names `layer`.
pub fn build_rows_response(status: StatusCode, layer: Layer, json: impl Into<Body>) -> Response {
    let mut response = build_uncached_response(status, JSON, json);
    response
        .headers_mut()
        .insert(CACHE_STATUS, HeaderValue::from_static(layer.get_cache_status(Hop::Origin)));
    response
}

/// Sets the body of `response`. hyper copies what it receives, so a large body is streamed in chunks as the client
/// reads, and counts against the byte budget until then.
pub fn set_body(response: &mut Response, body: Bytes) {
    let length = body.len();
    *response.body_mut() = if length <= CHUNK_BYTES {
        body.into()
    } else {
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
        let get_chunk = move |start| Ok::<_, !>(body.slice(start..length.min(start + CHUNK_BYTES)));
        Body::from_stream(stream::iter((0..length).step_by(CHUNK_BYTES).map(get_chunk)))
    };
}
