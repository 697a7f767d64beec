//! An isolate's state, and the decision logic for each mode of the Worker.
//!
//! Nothing here blocks, reads a clock or does I/O. The Worker executes the decisions, as do the benchmark's
//! simulated isolates.

mod flood_detector;
mod guard;
mod request;
mod resource;
mod rows;
mod schedule;
mod snapshot_download;
mod state;

pub use self::guard::GuardDecision;
pub use self::request::Request;
pub use self::resource::EdgeResource;
pub use self::rows::Decision;
pub use self::schedule::{SYNC_TIMEOUT, to_millis_ceil};
pub use self::snapshot_download::{Claim, PART_TIMEOUT, PartError};
pub use self::state::Gate;

#[cfg(test)]
mod fixtures;
#[cfg(test)]
mod tests;
