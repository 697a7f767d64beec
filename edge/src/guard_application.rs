//! The exports for `guard.ts`, which runs in front of a guarded application.

use nullgate_gate::{GuardDecision, Request};
use nullgate_shared::guard::is_served_status;
use wasm_bindgen::prelude::*;
use worker::{web_sys, worker_sys};

use crate::action::Action;
use crate::invocation::Invocation;
use crate::isolate::{self, Isolate};
use crate::request::{extract_target, get_header};

/// Decides on a request. Returns `undefined` to forward it. A retry after a `Wait` passes that action's
/// `syncs_started` and the original `arrived_at`.
#[wasm_bindgen]
pub fn decide_guarded(
    method: &str,
    url: &str,
    original: &web_sys::Request,
    context: &worker_sys::Context,
    arrived_at: f64,
    now: f64,
    syncs_started: Option<f64>,
) -> JsValue {
    let invocation = Invocation::new(arrived_at, now, syncs_started);
    let header = &|name: &str| get_header(&original.headers(), name);
    let request = Request { method, target: extract_target(url), address: None, header };
    let decision = isolate::with_state(|isolate| {
        isolate.gate.decide_guarded(&request, invocation.waited, invocation.now)
    });
    invocation.start_background_work(context, matches!(decision, GuardDecision::Wait(..)));
    match decision {
        GuardDecision::Pass => JsValue::UNDEFINED,
        GuardDecision::Observe(guard) => Action::Observe { guard }.to_js(),
        GuardDecision::Wait(delay, arrival) => {
            isolate::with_state(|isolate| isolate.replies.get_wait(delay, arrival))
        }
        GuardDecision::Refuse(problem) => isolate::with_state(|Isolate { gate, replies, .. }| {
            let settings = gate.guards.get_settings();
            replies.get_refusal(gate.get_policy_version(), problem, |problem| {
                Action::from_guard_refusal(settings, problem)
            })
        }),
    }
}

/// Records the application's `status` for a request that the guard with `template` would have refused.
#[wasm_bindgen]
pub fn observe_status(template: &str, status: u16) {
    if is_served_status(status) {
        isolate::with_state(|isolate| isolate.gate.count_disagreement(template));
    }
}
