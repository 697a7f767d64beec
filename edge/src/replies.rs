//! Caches the action objects returned to the Worker's TypeScript.

use std::collections::HashMap;
use std::time::Duration;

use nullgate_gate::to_millis_ceil;
use nullgate_shared::journal::Id;
use nullgate_shared::problem::Problem;
use nullgate_shared::replica::Arrival;
use wasm_bindgen::JsValue;

use crate::action::Action;

/// Far more than the number of distinct refusals in use at one time.
const MAX_CACHED_REFUSALS: usize = 256;

/// Actions already converted to JavaScript objects. A flood repeats the same few.
#[derive(Default)]
pub struct ReplyCache {
    refusals: HashMap<(Option<Id>, Problem), JsValue>,
    last_wait: Option<((u64, u64), JsValue)>,
}

impl ReplyCache {
    pub fn get_wait(&mut self, delay: Duration, arrival: Arrival) -> JsValue {
        let (millis, syncs_started) = (to_millis_ceil(delay), arrival.rounds_started);
        let cached = self.last_wait.take().filter(|(cached_key, _)| *cached_key == (millis, syncs_started));
        let action =
            cached.map_or_else(|| Action::Wait { millis, syncs_started }.to_js(), |(_, action)| action);
        self.last_wait = Some(((millis, syncs_started), action.clone()));
        action
    }

    /// `policy_version` identifies the policy that `build_action` formats the refusal with.
    pub fn get_refusal(
        &mut self,
        policy_version: Option<Id>,
        problem: Problem,
        build_action: impl FnOnce(&Problem) -> Action<'static>,
    ) -> JsValue {
        if self.refusals.len() == MAX_CACHED_REFUSALS {
            self.refusals.clear();
        }
        self.refusals
            .entry((policy_version, problem))
            .or_insert_with_key(|(_, problem)| build_action(problem).to_js())
            .clone()
    }
}
