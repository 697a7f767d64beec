//! A simulated isolate: the Worker's decision logic without workerd, run against a real origin. Hundreds of
//! them need no more CPU than one flooded workerd.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nullgate_gate::{Claim, Decision, Gate, Request};
use nullgate_shared::protocol::{
    self, CLIENT_HEADER, COUNTED_CLIENT_HEADER, EDGE_HEADER, SYNC_PATH, format_snapshot_path,
};
use tokio::time::sleep;

use crate::counted::{CountingClient, Response};
use crate::origin::EDGE_SECRET;

pub struct Isolate {
    gate: Mutex<Gate>,
    origin: Arc<CountingClient>,
    round_trip: Duration,
}

fn get_unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Isolate {
    pub fn new(origin: Arc<CountingClient>, round_trip: Duration) -> Arc<Self> {
        Arc::new(Self { gate: Mutex::new(Gate::new(fastrand::u64(..))), origin, round_trip })
    }

    fn lock_gate(&self) -> MutexGuard<'_, Gate> {
        self.gate.lock().expect("the lock is not poisoned")
    }

    /// Handles a GET of `target` from the client `address`. Returns the status, and whether the isolate
    /// answered without forwarding.
    pub async fn get(self: &Arc<Self>, target: &str, address: &str) -> Result<(u16, bool)> {
        let build_request = || Request { method: "GET", target, address: Some(address), header: &|_| None };
        let (arrived_at, mut wait_state) = (get_unix_time(), None);
        loop {
            let decision = self.lock_gate().decide_and_count(&build_request(), wait_state, get_unix_time());
            self.start_background_work(wait_state.is_some(), matches!(decision, Decision::Wait(..)));
            match decision {
                Decision::Refuse(problem) => return Ok((problem.status.as_u16(), true)),
                Decision::AllAbsent(_) => return Ok((200, true)),
                Decision::Forward => break,
                Decision::Wait(delay, arrival) => {
                    wait_state = Some(arrival);
                    sleep(delay).await;
                }
            }
        }
        let client_header = if wait_state.is_some() { COUNTED_CLIENT_HEADER } else { CLIENT_HEADER };
        let headers = format!("{EDGE_HEADER}: {EDGE_SECRET}\r\n{client_header}: {address}\r\n");
        let Response { status, layer, .. } = Box::pin(self.call_origin(target, &headers, &[])).await?;
        self.lock_gate().record_response(
            &build_request(),
            layer.context("the response has no cache-status layer")?,
            arrived_at,
            get_unix_time(),
        );
        Ok((status, false))
    }

    fn start_background_work(self: &Arc<Self>, has_waited: bool, is_still_waiting: bool) {
        let (start, part) =
            self.lock_gate().take_background_work(has_waited, is_still_waiting, get_unix_time());
        if let Some(start) = start {
            tokio::spawn(self.clone().run_sync_loop(start));
        }
        if let Some((resource, claim)) = part {
            tokio::spawn(self.clone().download_part(resource, claim));
        }
    }

    /// Syncs with the origin at the time `start`, and repeats while the gate schedules another sync.
    async fn run_sync_loop(self: Arc<Self>, start: Duration) {
        let mut next_start = Some(start);
        while let Some(start) = next_start {
            sleep(start.saturating_sub(get_unix_time())).await;
            let Some((call, request)) = self.lock_gate().begin_sync(start, get_unix_time()) else { return };
            let body = self.call_as_edge(SYNC_PATH, &protocol::encode(&request)).await;
            let reply = body.and_then(|body| protocol::decode(&body).ok());
            self.lock_gate().finish_sync(call, reply, get_unix_time());
            next_start = self.lock_gate().schedule.plan_next_sync(get_unix_time());
        }
    }

    /// Downloads the snapshot part in `claim`, and passes it to `resource`.
    async fn download_part(self: Arc<Self>, resource: String, claim: Claim) {
        let path = format_snapshot_path(&resource, claim.position, claim.offset);
        let part = self.call_as_edge(&path, &[]).await.unwrap_or_default();
        let mut gate = self.lock_gate();
        let Some(resource) = gate.get_claimed_resource(&resource, claim) else { return };
        let received = match resource.receive(part.len(), |buffer| buffer.copy_from_slice(&part)) {
            Ok(false) => resource.end_part(),
            other => other.map(drop),
        };
        if received.is_err() {
            resource.fail_part(get_unix_time());
        }
    }

    /// Calls `path` with the edge secret, and returns the body if the status is 200.
    async fn call_as_edge(&self, path: &str, body: &[u8]) -> Option<Vec<u8>> {
        let response =
            self.call_origin(path, &format!("authorization: Bearer {EDGE_SECRET}\r\n"), body).await.ok()?;
        (response.status == 200).then_some(response.body)
    }

    /// Sends a request to the origin, with `round_trip` of simulated latency.
    async fn call_origin(&self, target: &str, headers: &str, body: &[u8]) -> Result<Response> {
        sleep(self.round_trip / 2).await;
        let response = self.origin.send_request(target, headers, body).await;
        sleep(self.round_trip / 2).await;
        response
    }
}
