//! The audit: it finds and repairs what the binlog doesn't show, such as a restored dump.
//!
//! | Part | Finds |
//! |---|---|
//! | `monitor` | Table stats that changed with nothing in the binlog to account for it |
//! | `tail` | Keys of the newest rows that the filters lack |
//! | `pass` | Any key that the filters lack, and a sample of wrong cache entries |

mod auditor;
mod budget;
mod cache_check;
mod context;
mod filter_check;
mod handle;
mod monitor;
mod pass;
mod tail;
mod tasks;

pub(super) use self::context::Committed;
pub(super) use self::handle::{AuditHandle, Repair};
pub(super) use self::tasks::run_audit;
