//! This origin's filter replicas, the read barrier that keeps them fresh, and the edge's feed.

mod barrier;
mod digest_log;
mod edge_budget;
mod edge_feed;
mod edge_journal;
mod edge_snapshots;
mod health;
mod resource;
mod runner;
#[cfg(test)]
mod tests;

pub use self::barrier::{BARRIER_TIMEOUT, Priority, ReadBarrier};
pub use self::edge_budget::select_edge_snapshots;
pub use self::edge_feed::EdgeFeed;
pub use self::health::Stage;
pub use self::resource::{Catalog, ResourceReplica, TRANSFER_TIMEOUT};
pub use self::runner::{BarrierRunner, STATE_TTL};
