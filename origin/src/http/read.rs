//! `GET /{resource}/{key}` and `GET /{resource}?keys=…`, on either listener.

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::header::{CACHE_CONTROL, ETAG, IF_NONE_MATCH, VARY};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use nullgate_shared::admission::ReadRequest;
use nullgate_shared::content;
use nullgate_shared::guard::CHECK_PATH;
use nullgate_shared::layer::Layer;
use nullgate_shared::problem::Problem;
use nullgate_shared::target::Keys;

use super::respond;
use crate::app::{Caller, ReadResult, ReadService};

/// Names the request that a proxy asks about.
pub const FORWARDED_URI: HeaderName = HeaderName::from_static("x-forwarded-uri");

/// The path with its query.
pub fn get_request_target(request: &Parts) -> &str {
    request.uri.path_and_query().map_or("", |target| target.as_str())
}

pub async fn handle_read(reads: &ReadService, request: &Parts, caller: Caller) -> Response {
    match reads
        .read_rows(ReadRequest::new(request.method.as_str(), get_request_target(request)), caller)
        .await
    {
        Ok((result, layer)) => build_read_response(result, layer, &request.headers),
        Err(problem) if problem == Problem::NO_ROUTE && request.headers.contains_key(FORWARDED_URI) => {
            // A proxy that checks at the wrong path would take a 404 for an absent key.
            respond::build_problem_response(&Problem::bad_request(format!(
                "there is no such route; checks go to {CHECK_PATH}"
            )))
        }
        Err(problem) => respond::build_problem_response(&problem),
    }
}

fn build_read_response(
    ReadResult { keys, mut answers, reservation, cache_control }: ReadResult,
    layer: Layer,
    headers: &HeaderMap,
) -> Response {
    let json = match keys {
        Keys::One(_) => answers.pop().and_then(|answer| answer.row),
        Keys::Batch(_) => Some(
            reservation
                .attach(content::build_batch_body(answers.iter().map(|answer| answer.row.as_deref())).into()),
        ),
    };
    let Some(json) = json else { return respond::build_problem_response(&Problem::row_not_found(layer)) };
    let mut response = build_conditional_response(json, layer, headers);
    if let Some(value) = cache_control {
        response.headers_mut().insert(CACHE_CONTROL, value);
        // For the CORS headers.
        response.headers_mut().insert(VARY, HeaderValue::from_static("origin"));
    }
    response
}

/// A 200 with `json` and its `ETag`, or a 304 if `If-None-Match` in `headers` matches that.
fn build_conditional_response(json: Bytes, layer: Layer, headers: &HeaderMap) -> Response {
    let etag = content::compute_etag(&json);
    let is_unchanged = headers
        .get_all(IF_NONE_MATCH)
        .iter()
        .any(|candidate| content::etag_matches(candidate.as_bytes(), &etag));
    let mut response = respond::build_rows_response(StatusCode::OK, layer, Body::empty());
    if is_unchanged {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
    } else {
        respond::set_body(&mut response, json);
    }
    response.headers_mut().extend(HeaderValue::try_from(etag).map(|etag| (ETAG, etag)));
    response
}
