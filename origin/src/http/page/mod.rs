//! The status page's files.

use axum::response::Response;
use http::header::{ACCEPT, CONTENT_SECURITY_POLICY, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};
use nullgate_shared::problem::Problem;

use super::respond::{self, ProblemResponse};

const CSP: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'none'";
const SCRIPT_CONTENT_TYPE: &str = "text/javascript; charset=utf-8";

/// Whether `Accept` lists `text/html`, as a browser's does.
pub fn accepts_html(headers: &HeaderMap) -> bool {
    headers
        .get(ACCEPT)
        .and_then(|accept| accept.to_str().ok())
        .is_some_and(|accept| accept.contains("text/html"))
}

pub fn build_status_page() -> Response {
    build_html_response(StatusCode::OK, include_str!("status.html"))
}

/// The 401 page. A browser prompts for the password, and shows this page if the user cancels.
pub fn build_sign_in_page(challenge: HeaderValue) -> Response {
    let mut page = build_html_response(StatusCode::UNAUTHORIZED, include_str!("sign-in.html"));
    page.headers_mut().insert(WWW_AUTHENTICATE, challenge);
    page
}

pub fn serve_asset(name: &str) -> Result<Response, ProblemResponse> {
    let (content_type, text) = match name {
        "status.css" => ("text/css", include_str!("status.css")),
        "status.js" => (SCRIPT_CONTENT_TYPE, include_str!("status.js")),
        "chart.js" => (SCRIPT_CONTENT_TYPE, include_str!("chart.js")),
        "dom.js" => (SCRIPT_CONTENT_TYPE, include_str!("dom.js")),
        "format.js" => (SCRIPT_CONTENT_TYPE, include_str!("format.js")),
        "tables.js" => (SCRIPT_CONTENT_TYPE, include_str!("tables.js")),
        "tiles.js" => (SCRIPT_CONTENT_TYPE, include_str!("tiles.js")),
        _ => return Err(Problem::NO_ROUTE.into()),
    };
    Ok(respond::build_uncached_response(StatusCode::OK, content_type, text))
}

fn build_html_response(status: StatusCode, text: &'static str) -> Response {
    let mut page = respond::build_uncached_response(status, "text/html; charset=utf-8", text);
    page.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(CSP));
    page
}
