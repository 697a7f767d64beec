//! The point of a source's history up to which the stored state is current.

use nullgate_shared::journal::Id;
use serde::{Deserialize, Serialize};

/// Only the source that produced it interprets it. Its JSON is part of the Redis layout.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// Names one run of one server.
    pub server: String,
    /// The transactions that have been applied.
    #[serde(rename = "checkpoint")]
    pub point: String,
    /// The stream's offset in the log, against which a restart of the server is verified.
    pub mark: Option<serde_json::Value>,
    /// A fingerprint of the server's triggers, views and routines at `point`, if they are known.
    pub programs: Option<Id>,
}
