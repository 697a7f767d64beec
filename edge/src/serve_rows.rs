//! The exports for `rows.ts`, which runs in front of the origin's rows.

use nullgate_gate::{Decision, Gate, Request};
use nullgate_shared::layer::Layer;
use nullgate_shared::limit::{LimitExceeded, Scope};
use nullgate_shared::problem::Problem;
use nullgate_shared::protocol::REQUEST_ID_HEADER;
use wasm_bindgen::prelude::*;
use worker::{web_sys, worker_sys};

use crate::action::Action;
use crate::forward;
use crate::invocation::Invocation;
use crate::isolate::{self, Isolate};
use crate::request::{extract_target, get_header, read_request};

/// Decides on a request. A retry after a `Wait` passes that action's `syncs_started` and the original
/// `arrived_at`.
#[wasm_bindgen]
#[expect(clippy::too_many_arguments, reason = "each field of an object would cost a call into JavaScript")]
pub fn decide(
    method: &str,
    url: &str,
    address: &str,
    headers: &web_sys::Headers,
    context: &worker_sys::Context,
    arrived_at: f64,
    now: f64,
    syncs_started: Option<f64>,
) -> JsValue {
    let invocation = Invocation::new(arrived_at, now, syncs_started);
    let request = Request {
        method,
        target: extract_target(url),
        address: Some(address),
        header: &|name| get_header(headers, name),
    };
    let decision = isolate::with_state(|isolate| {
        isolate.gate.decide_and_count(&request, invocation.waited, invocation.now)
    });
    invocation.start_background_work(context, matches!(decision, Decision::Wait(..)));
    isolate::with_state(|isolate| match decision {
        Decision::Refuse(problem) => refuse(isolate, &request, problem, None),
        Decision::AllAbsent(keys) => {
            let action = Action::all_absent(keys, get_header(headers, "if-none-match").as_deref());
            action.with_headers(get_cors_headers(&isolate.gate, &request).into_iter().flatten()).to_js()
        }
        Decision::Wait(delay, arrival) => isolate.replies.get_wait(delay, arrival),
        Decision::Forward => forward::build_action(isolate, &request, headers, &invocation),
    })
}

/// Checks the response to a forwarded request. Returns `undefined` to relay it, or a reply to send instead.
/// Also updates the miss and rate-limit counts. If the origin did not answer, logs and counts a refusal.
#[wasm_bindgen]
pub fn check_response(
    original: &web_sys::Request,
    request_id: &str,
    status: Option<u16>,
    cache_status: Option<String>,
    arrived_at: f64,
) -> JsValue {
    let answered_by = cache_status.as_deref().and_then(Layer::from_origin_cache_status);
    isolate::with_state(|isolate| match answered_by {
        Some(layer) => {
            if Gate::uses_responses_from(layer) {
                let (arrived_at, now) = (isolate::to_duration(arrived_at), isolate::now());
                read_request(original, |request| {
                    isolate.gate.record_response(request, layer, arrived_at, now)
                });
            }
            JsValue::UNDEFINED
        }
        None if status == Some(200) => JsValue::UNDEFINED,
        // A proxy's own 404 would report an existing row as missing.
        None => {
            isolate.warn(format_args!("request {request_id} got no answer from the origin"));
            let problem = Problem::unavailable("the origin did not answer");
            read_request(original, |request| count_and_refuse(isolate, request, problem, Some(request_id)))
        }
    })
}

/// Returns the client's key for Cloudflare's Rate Limiting binding, or `None` if it is or may be
/// allow-listed.
#[wasm_bindgen]
pub fn get_binding_key(address: &str) -> Option<String> {
    let request = Request { method: "", target: "", address: Some(address), header: &|_| None };
    isolate::with_state(|Isolate { gate, .. }| {
        Some(format!("{:x}", gate.get_policy().and(gate.identify_client(&request).get_address_subject())?.id))
    })
}

/// Builds the reply to a request that the binding refused. The binding returns only a boolean, so
/// `Retry-After` is its full period, the only delay certain to suffice.
/// Also counts the refusal.
#[wasm_bindgen]
pub fn build_binding_refusal(original: &web_sys::Request, period_seconds: u32) -> JsValue {
    let exceeded =
        LimitExceeded { scope: Scope::Address, retry_after_seconds: period_seconds.into(), policy: None };
    let problem = Problem::rate_limited(exceeded);
    isolate::with_state(|isolate| {
        read_request(original, |request| count_and_refuse(isolate, request, problem, None))
    })
}

/// Builds the reply to a request during which the module trapped.
#[wasm_bindgen]
pub fn build_failure_reply() -> JsValue {
    Action::from_problem(&Problem::unavailable("the Worker failed and has restarted")).to_js()
}

/// `None` if there is no policy, CORS is off, or the request's `Origin` is missing or not allowed.
fn get_cors_headers<'a>(gate: &'a Gate, request: &Request) -> Option<[(&'static str, &'a str); 5]> {
    gate.get_policy()
        .map(|policy| &policy.cors)
        .filter(|cors| cors.is_enabled())?
        .get_headers(&(request.header)("origin")?)
}

fn refuse(isolate: &mut Isolate, request: &Request, problem: Problem, request_id: Option<&str>) -> JsValue {
    let cors_headers = get_cors_headers(&isolate.gate, request);
    if cors_headers.is_none() && request_id.is_none() {
        return isolate.replies.get_refusal(None, problem, Action::from_problem);
    }
    let extra_headers =
        cors_headers.into_iter().flatten().chain(request_id.map(|id| (REQUEST_ID_HEADER, id)));
    Action::from_problem(&problem).with_headers(extra_headers).to_js()
}

/// Refuses for a reason found outside the gate, which therefore has not counted it.
fn count_and_refuse(
    isolate: &mut Isolate,
    request: &Request,
    problem: Problem,
    request_id: Option<&str>,
) -> JsValue {
    isolate.gate.count_refusal(request, problem.layer);
    refuse(isolate, request, problem, request_id)
}
