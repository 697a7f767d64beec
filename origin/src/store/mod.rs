//! Storage for filters, cached rows and coordination. `contract.rs` states what the other layers rely on;
//! `redis/` and `memory/` implement it.

pub mod filters;

mod client;
mod commit;
mod contract;
mod memory;
mod redis;
#[cfg(test)]
mod tests;

pub use self::client::{NamespaceAccess, Store, StoreClient, StoreKind};
pub use self::commit::{Commit, Conflict, Target, Upload};
pub use self::contract::{ANNOUNCEMENT_INTERVAL, CommitRequest, Connection, Journal, LOCK_TTL, Unreachable};
