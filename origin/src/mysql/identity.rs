//! What distinguishes one deployment's database from another's, even if one server is a copy of the other.

use std::time::Duration;

use anyhow::{Context, Result};
use nullgate_shared::journal::Id;
use parking_lot::Mutex;

use super::point::Point;
use super::pool::Pool;
use super::position::BinlogPosition;
use crate::base::id;
use crate::model::claim::SourceIdentity;

/// An origin's read barriers check the server more often than this, so it needs no query of its own.
const MAX_CHECK_AGE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Identity {
    pub source: SourceIdentity,
    /// The servers whose transactions this one has executed. Empty without GTIDs.
    pub(super) ancestors: Vec<Id>,
}

impl Identity {
    /// Whether this server was a replica of the server of `other`, or was restored from its backup.
    pub fn is_descendant_of(&self, other: &SourceIdentity) -> bool {
        self.ancestors.contains(&other.server)
    }
}

/// Reads the identity of the primary, and caches it while the primary stays the same.
pub(super) struct IdentityReader {
    pool: Pool,
    /// The last identity, with its server's name as in `Connection::server`.
    cached: Mutex<Option<(String, Identity)>>,
}

impl IdentityReader {
    pub fn new(pool: Pool) -> Self {
        Self { pool, cached: Mutex::default() }
    }

    /// Fails unless the server has recently proven to be the only writer.
    pub async fn read(&self) -> Result<Identity> {
        let cached = self.cached.lock().clone();
        if let Some((server, identity)) = cached
            && self.pool.get_primary().was_checked_within(&server, MAX_CHECK_AGE)
        {
            return Ok(identity);
        }
        let ancestors = match BinlogPosition::read(&self.pool).await?.point {
            Point::Gtids(set) => {
                set.iter().map(|((uuid, _), _)| id::compute_fingerprint(&uuid.to_string())).collect()
            }
            Point::File(_) => Vec::new(),
        };
        let query = self.pool.run(async |connection| {
            // A copy of a data directory keeps its server UUID. The suffix of a new UUID identifies the host.
            let query = sqlx::query_scalar("SELECT CONCAT_WS(' ', RIGHT(UUID(), 12), @@port, DATABASE())");
            let address: String = query.fetch_one(&mut connection.sql).await?;
            Ok((connection.server.clone(), address))
        });
        let (server, address) = query.await?;
        let (uuid, started_at) = server.split_once('@').context("the server's name has no start time")?;
        let source = SourceIdentity {
            location: id::compute_fingerprint(&(uuid, address)),
            server: id::compute_fingerprint(&uuid),
            started_at: started_at.parse()?,
        };
        let identity = Identity { source, ancestors };
        *self.cached.lock() = Some((server, identity.clone()));
        Ok(identity)
    }
}
