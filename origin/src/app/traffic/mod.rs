//! The traffic of all origins: rates, the last hour's history, and the top clients and keys.
//!
//! Each origin counts its own and shares that through the store, so any of them can answer for all.

pub mod overview;

mod counts;
mod history;
mod recorder;
mod report;
mod top_counter;

pub use self::recorder::Recorder;
pub use self::top_counter::TopCounter;
