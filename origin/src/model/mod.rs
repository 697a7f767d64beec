//! The values that the layers exchange. Nothing here does I/O, or knows which store or server holds them.

pub mod audit;
pub mod backing;
pub mod cache;
pub mod check;
pub mod checkpoint;
pub mod claim;
pub mod generation;
pub mod job;
pub mod resource_spec;
pub mod state;
pub mod table_stats;
