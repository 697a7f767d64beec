//! The edge's own requests to the origin.

use std::time::Duration;

use worker::js_sys::Uint8Array;
use worker::{
    AbortSignal, CacheMode, Error, Fetch, Headers, Method, Request, RequestInit, RequestRedirect, Response,
    Result, web_sys,
};

use crate::isolate;

/// Requests a `path` under `/_nullgate/`: a POST if `body` is `Some`, otherwise a GET.
/// Any status other than 200 is an error.
pub async fn call_origin(path: &str, body: Option<&[u8]>, timeout: Duration) -> Result<Response> {
    let (url, authorization) = isolate::with_state(|isolate| {
        ([&isolate.origin_url, path].concat(), format!("Bearer {}", isolate.secret))
    });
    let init = RequestInit {
        method: if body.is_some() { Method::Post } else { Method::Get },
        body: body.map(|bytes| Uint8Array::from(bytes).into()),
        headers: Headers::from_iter([("authorization", authorization.as_str())]),
        // A redirect would leak the secret.
        redirect: RequestRedirect::Manual,
        // A Cache Rule of the zone would override the response's `no-store`.
        cache: Some(CacheMode::NoStore),
        ..RequestInit::default()
    };
    let signal = AbortSignal::from(web_sys::AbortSignal::timeout_with_u32(timeout.as_millis() as u32));
    let response = Fetch::Request(Request::new_with_init(&url, &init)?).send_with_signal(&signal).await?;
    match response.status_code() {
        200 => Ok(response),
        404 | 405 => Err(Error::from(
            "the origin refused the request: check ORIGIN_URL, and that the origin accepts EDGE_SECRET",
        )),
        status => Err(Error::from(format!("the origin returned status {status}"))),
    }
}
