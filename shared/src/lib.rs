//! The logic that Nullgate's edge and origin have in common.
//!
//! This crate does no I/O, starts no task, reads no clock and draws no random numbers. Callers
//! pass in the time, as a [`Duration`](std::time::Duration) on a clock of their own, and the ids.
//!
//! A [`ReadRequest`](admission::ReadRequest) is charged to the [`Limiter`](limit::Limiter), validated by a
//! [`KeyRule`](key::KeyRule) and checked against a [`FilterReplica`](replica::FilterReplica). A request for a
//! guarded application gets its keys from the [`Guards`](guard::Guards) instead.

pub mod admission;
pub mod content;
pub mod cors;
pub mod filter;
pub mod folding;
pub mod guard;
pub mod journal;
pub mod key;
pub mod layer;
pub mod limit;
pub mod pacer;
pub mod problem;
pub mod protocol;
pub mod replica;
pub mod snapshot;
pub mod target;
pub mod top;

mod change;
mod reader;

pub use reader::FormatError;
