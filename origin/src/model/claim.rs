//! The claim of a deployment on a store's namespace.

use std::time::Duration;

use nullgate_shared::journal::Id;
use serde::{Deserialize, Serialize};

/// One database within one run of a server. It differs between a server and its copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceIdentity {
    /// A fingerprint of the server's UUID, host, port and database. Normally the same after a restart.
    pub location: Id,
    /// A fingerprint of the server's UUID.
    pub server: Id,
    /// In seconds since the Unix epoch, on the server's clock.
    pub started_at: u64,
}

/// Times are since the Unix epoch, on the store's clock, so that the origins' clocks need not agree.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub source: SourceIdentity,
    /// When the deployment made its first claim. It keeps this through restarts and failovers.
    pub created_at: Duration,
    pub renewed_at: Duration,
}
