//! Builds the request that is forwarded to the origin.

use nullgate_gate::Request;
use nullgate_shared::protocol::{CLIENT_HEADER, COUNTED_CLIENT_HEADER, EDGE_HEADER, REQUEST_ID_HEADER};
use wasm_bindgen::JsValue;
use worker::js_sys::{JSON, Object};
use worker::web_sys;

use crate::action::{self, Action, Headers};
use crate::invocation::Invocation;
use crate::isolate::Isolate;
use crate::request::get_header;

pub fn build_action(
    isolate: &mut Isolate,
    request: &Request,
    received: &web_sys::Headers,
    invocation: &Invocation,
) -> JsValue {
    let mut headers = match isolate.gate.get_unexpired_policy(invocation.now) {
        Some(policy) => {
            let cors_names =
                if policy.cors.is_enabled() { &["origin", "access-control-request-method"][..] } else { &[] };
            let names = ["if-none-match"].iter().chain(cors_names);
            action::collect_headers(names.filter_map(|name| Some((*name, get_header(received, name)?))))
        }
        // Without a current policy, the header that the origin rate-limits users by is unknown.
        None => collect_end_to_end_headers(received),
    };
    let user = isolate.gate.get_policy().and_then(|policy| policy.limits.per_user.as_ref());
    if let Some((name, value)) =
        user.and_then(|limit| Some((&limit.header, get_header(received, &limit.header)?)))
    {
        headers.insert(name.to_lowercase().into(), value.into());
    }
    let client_header = if invocation.waited.is_some() { COUNTED_CLIENT_HEADER } else { CLIENT_HEADER };
    headers.insert(client_header.into(), request.address());
    isolate.next_request_id = isolate.next_request_id.wrapping_add(1);
    let request_id =
        get_header(received, "cf-ray").unwrap_or_else(|| format!("{:016x}", isolate.next_request_id));
    headers.insert(REQUEST_ID_HEADER.into(), request_id.into());
    headers.insert(EDGE_HEADER.into(), isolate.secret.as_str().into());
    Action::Forward { url: [&isolate.origin_url, request.target].concat(), method: request.method, headers }
        .to_js()
}

/// Returns the client's headers, except Nullgate's own, Cloudflare's, hop-by-hop and body headers.
fn collect_end_to_end_headers(received: &web_sys::Headers) -> Headers<'static> {
    const EXCLUDED_PREFIXES: [&str; 9] = [
        "nullgate-",
        "cf-",
        "content-",
        "host",
        "connection",
        "keep-alive",
        "transfer-encoding",
        "upgrade",
        "expect",
    ];
    let json = Object::from_entries(received).and_then(|object| JSON::stringify(&object));
    let mut headers: Headers =
        json.ok().and_then(|json| serde_json::from_str(&String::from(json)).ok()).unwrap_or_default();
    headers.retain(|name, _| !EXCLUDED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
    headers
}
