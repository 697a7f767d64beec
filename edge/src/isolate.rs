//! The state shared by the requests of one isolate.

use std::cell::RefCell;
use std::fmt;
use std::time::Duration;

use nullgate_gate::Gate;
use worker::js_sys::Date;

use crate::replies::ReplyCache;

pub struct Isolate {
    pub origin_url: String,
    pub secret: String,
    pub gate: Gate,
    pub replies: ReplyCache,
    /// Generates request ids when `cf-ray` is missing.
    pub next_request_id: u64,
    pub next_warning_at: Duration,
}

impl Isolate {
    /// Logs a failure that every request could repeat, at most once in five seconds.
    pub fn warn(&mut self, message: fmt::Arguments) {
        if now() >= self.next_warning_at {
            self.next_warning_at = now() + Duration::from_secs(5);
            worker::console_warn!("{message}");
        }
    }
}

thread_local! {
    static ISOLATE: RefCell<Option<Isolate>> = const { RefCell::new(None) };
}

pub fn install(isolate: Isolate) {
    ISOLATE.set(Some(isolate));
}

/// The closure can't await, so no request holds the state while another runs.
pub fn with_state<T>(operation: impl FnOnce(&mut Isolate) -> T) -> T {
    ISOLATE
        .with_borrow_mut(|isolate| operation(isolate.as_mut().expect("`configure` runs before any request")))
}

pub fn to_duration(epoch_millis: f64) -> Duration {
    Duration::from_millis(epoch_millis as u64)
}

pub fn now() -> Duration {
    to_duration(Date::now())
}
