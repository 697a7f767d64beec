//! Routine operations on a busy database must not invalidate the filter or affect other resources.
//! `cargo xtask week` does the same on ten million rows, and measures it.

mod alters;
mod bounds;
mod imports;
mod quiet_commits;
mod redis_capacity;
mod restarts;
mod rollouts;
mod statement_format;
mod unserved_columns;

use crate::app::*;
use crate::probes::*;

const FILTER_KINDS: [&str; 3] = ["bloom", "exact", "cuckoo"];
