//! Work that any process can request from the leader.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Display, EnumString, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Job {
    /// Builds a new generation, and invalidates the cached rows.
    Rebuild,
    /// Writes a snapshot at the journal's head.
    Publish,
    /// Runs a pass of the audit at full speed.
    Verify,
}
