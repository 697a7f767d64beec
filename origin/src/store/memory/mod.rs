//! The store of a single origin, in its own memory.

mod cache;
mod connection;
mod coordination;
mod data;
mod entries;
mod filters;

pub(super) use self::data::MemoryStore;
