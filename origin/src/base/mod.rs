//! Clocks, ids and blocking work.

pub mod clock;
pub mod id;
pub mod task;
