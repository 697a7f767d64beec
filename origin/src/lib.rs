//! Nullgate's origin: it serves MySQL rows through a cache, and keeps lookups of absent keys away
//! from the database. The crate's interface is the `nullgate` command.
//!
//! Each module uses only those listed after it, which `cargo xtask lint` checks. To see how a read is
//! decided, start at `lookup/decision.rs`.

mod cli;

mod http;

mod resp;

mod listener;

mod app;

mod lookup;

mod replica;

mod replicator;

mod store;

mod mysql;

mod model;

mod telemetry;

mod config;

mod base;

pub use cli::run;
