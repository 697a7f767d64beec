//! The decision for a read, the cache in front of the table, and writes.

pub mod inspect;

mod answer;
mod budget;
mod cache_reader;
mod candidate_keys;
mod context;
mod decision;
mod fetch;
mod key_encoding;
mod loader;
mod read_limiter;
mod reply_budget;
mod resource;
mod row_reader;
#[cfg(test)]
mod tests;
mod writer;

pub use self::answer::{Answer, KeyResult};
pub use self::budget::Reservation;
pub use self::candidate_keys::{CandidateKeys, KeyInput, KeyInputError, KeyPart};
pub use self::context::{LookupContext, RowLimits};
pub use self::decision::{Freshness, Lookup};
pub use self::key_encoding::KeyEncoding;
pub use self::resource::{Resource, ResourceDefinition};
pub use self::writer::{WriteError, Writer};
