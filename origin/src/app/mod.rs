//! Start-up, the checks before it, background tasks, and the services that the listeners call.

pub mod explain;
#[cfg(test)]
pub mod harness;
pub mod status;
pub mod traffic;

mod backends;
mod exclusion;
mod faults;
mod followed_source;
mod gauges;
mod guarding;
mod health;
mod jobs;
mod key_batch;
mod limiter;
mod origin;
mod preflight;
mod readiness;
mod reads;
mod registry;
mod tasks;

pub use self::backends::Backends;
pub use self::exclusion::Exclusion;
pub use self::guarding::GuardService;
pub use self::health::Health;
pub use self::jobs::{JOB_POLL_INTERVAL, JobProgress, Jobs};
pub use self::key_batch::KeyBatch;
pub use self::limiter::FleetLimiter;
pub use self::origin::{Origin, Services};
pub use self::preflight::Preflight;
pub use self::reads::{Caller, ReadResult, ReadService};
pub use self::registry::{InspectedResource, Registry};
