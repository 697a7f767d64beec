//! The replicator: it follows the binlog, and maintains the filters and the validity of the cache.
//!
//! Every origin runs a [`Replicator`]. The one that acquires the store's lock is the leader, and runs a session
//! until a failure. The next session resumes from the stored state.

mod audit;
mod backlog;
mod build;
mod context;
mod election;
mod filter;
mod ownership;
mod recovery;
mod requests;
mod resource;
mod scan;
mod schedule;
mod schema;
mod session;
mod snapshot_task;
mod swap;
#[cfg(test)]
mod tests;

pub use self::election::Replicator;
pub use self::ownership::Ownership;
