//! One call into the module for a request, and the background work that runs on that request's CPU time.

use std::time::Duration;

use nullgate_shared::replica::Arrival;
use wasm_bindgen::prelude::*;
use worker::worker_sys;

use crate::download::Download;
use crate::isolate::{self, Isolate};
use crate::sync;

pub struct Invocation {
    /// `Some` when the request is retried after a `Wait`.
    pub waited: Option<Arrival>,
    pub now: Duration,
}

impl Invocation {
    pub fn new(arrived_at: f64, now: f64, syncs_started: Option<f64>) -> Self {
        let waited = syncs_started.map(|syncs_started| Arrival {
            rounds_started: syncs_started as u64,
            at: isolate::to_duration(arrived_at),
        });
        Self { waited, now: isolate::to_duration(now) }
    }

    /// Starts the next sync and the next snapshot part download, unless another request has taken them.
    pub fn start_background_work(&self, context: &worker_sys::Context, is_still_waiting: bool) {
        let (planned, part) = isolate::with_state(|Isolate { gate, .. }| {
            gate.take_background_work(self.waited.is_some(), is_still_waiting, self.now)
        });
        let build_context = || worker::Context::new(JsValue::from(context).unchecked_into());
        if let Some(start) = planned {
            build_context().wait_until(sync::run(start));
        }
        if let Some((resource, claim)) = part {
            build_context().wait_until(Download { resource, claim }.run());
        }
    }
}
