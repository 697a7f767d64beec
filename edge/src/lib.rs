//! Nullgate's edge: a Cloudflare Worker that validates and rate-limits requests, and answers those for absent
//! keys.
//!
//! The Worker's TypeScript calls these synchronous functions and executes the returned action, which avoids
//! the cost of a Rust future per request. The decision logic is in `nullgate-gate`.

mod action;
mod download;
mod forward;
pub mod guard_application;
mod invocation;
mod isolate;
mod origin;
mod replies;
mod request;
pub mod serve_rows;
mod sync;

use std::panic;
use std::time::Duration;

use nullgate_gate::Gate;
use nullgate_shared::problem::Problem;
use wasm_bindgen::prelude::*;
use worker::web_sys;

use self::action::Action;
use self::isolate::Isolate;
use self::replies::ReplyCache;

/// Initializes the isolate. Returns an error reply if `origin_url` or `secret` is missing or invalid.
#[wasm_bindgen]
pub fn configure(origin_url: Option<String>, secret: Option<String>, seed: u64) -> JsValue {
    // `worker`'s own hook terminates the isolate, which would fail the requests that a guard must forward.
    panic::set_hook(Box::new(|panic| worker::console_error!("{panic}")));

    let is_http = |url: web_sys::Url| matches!(url.protocol().as_str(), "http:" | "https:");
    let origin_url = origin_url.filter(|url| web_sys::Url::new(url).is_ok_and(is_http));
    let (Some(origin_url), Some(secret)) = (origin_url, secret.filter(|secret| !secret.trim().is_empty()))
    else {
        return Action::from_problem(&Problem::unavailable(
            "the Worker needs the variable ORIGIN_URL and the secret EDGE_SECRET",
        ))
        .to_js();
    };
    isolate::install(Isolate {
        origin_url: origin_url.trim_end_matches('/').to_owned(),
        secret: secret.trim().to_owned(),
        gate: Gate::new(seed),
        replies: ReplyCache::default(),
        next_warning_at: Duration::ZERO,
        next_request_id: seed.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32),
    });
    JsValue::UNDEFINED
}
