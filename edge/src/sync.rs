//! The background task that syncs with the origin.

use std::time::Duration;

use nullgate_gate::{SYNC_TIMEOUT, to_millis_ceil};
use nullgate_shared::protocol::{self, SYNC_PATH, SyncReply, SyncRequest};
use worker::js_sys::Uint8Array;
use worker::{Delay, Result, web_sys};

use crate::isolate;
use crate::origin::call_origin;

/// Within the free plan's 50 subrequests, and the 30 s of `wait_until`.
const MAX_SYNCS: usize = 20;

/// Runs the sync planned for `start`, then any that requests have started to wait for in the meantime.
pub async fn run(mut start: Duration) {
    for sync_number in 1..=MAX_SYNCS {
        sync_once(start).await;
        if sync_number == MAX_SYNCS {
            return;
        }
        let Some(next) = isolate::with_state(|isolate| isolate.gate.schedule.plan_next_sync(isolate::now()))
        else {
            return;
        };
        start = next;
    }
}

async fn sync_once(start: Duration) {
    if let Some(delay) = start.checked_sub(isolate::now()).filter(|delay| !delay.is_zero()) {
        Delay::from(Duration::from_millis(to_millis_ceil(delay))).await;
    }
    let started = isolate::with_state(|isolate| isolate.gate.begin_sync(start, isolate::now()));
    let Some((round, request)) = started else { return };
    let reply = send_request(&request).await;
    isolate::with_state(|isolate| {
        let reply =
            reply.inspect_err(|error| isolate.warn(format_args!("a sync with the origin failed: {error}")));
        isolate.gate.finish_sync(round, reply.ok(), isolate::now());
    });
}

async fn send_request(request: &SyncRequest) -> Result<SyncReply> {
    let body = protocol::encode(request);
    let response = web_sys::Response::from(call_origin(SYNC_PATH, Some(&body), SYNC_TIMEOUT).await?);
    // `Response::bytes` would call into JavaScript for every 4 kB.
    let bytes = Uint8Array::new(&response.array_buffer()?.await?).to_vec();
    protocol::decode(&bytes).map_err(|error| error.to_string().into())
}
