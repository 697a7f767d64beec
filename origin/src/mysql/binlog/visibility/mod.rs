//! Proving that logged commits are visible to readers.
//!
//! A server logs a transaction before readers can see it. If the replicator acted in between:
//!
//! - it could invalidate a row, an origin could read and cache the old row or a sentinel again, and that entry
//!   would outlive the commit;
//! - it could start a stream after an insert that its scan doesn't see yet, so the filter would lack the key.
//!
//! So it invalidates, advances its checkpoint and starts a scan only once the earlier commits are proven visible.
//! Until then read barriers fail, and lookups go to the table. No proof relies on a delay or locks a row.
//!
//! With GTIDs, a GTID joins `gtid_executed` only after its rows are visible. The modules `mysql` and `mariadb`
//! have the proofs for file positions.

mod mariadb;
mod mysql;
pub mod sessions;

use anyhow::{Result, anyhow, ensure};

use self::mariadb::{GroupCommitProof, XaWait};
use self::mysql::CommitCountProof;
use self::sessions::RunningStatements;
use crate::mysql::binlog::error::BinlogError;
use crate::mysql::point::{FilePosition, Point};
use crate::mysql::release::Product;
use crate::mysql::xid::Xid;
use crate::mysql::{BinlogPosition, Endpoint, Pool};

/// The commits up to a position, which may still be in progress.
#[derive(Clone)]
pub struct Commits {
    pub(super) position: BinlogPosition,
    /// Whether a transaction is known to end exactly at `position`.
    pub(super) ends_transaction: bool,
    /// The XA transactions among the latest commits. `None` means any that are prepared now.
    pub(super) xa: Option<Vec<Xid>>,
    /// Whether one of the latest commits may become visible after commits that were logged later.
    pub(super) has_unordered_commit: bool,
}

impl Commits {
    /// The commits up to `position`, ignoring XA transactions.
    pub fn up_to(position: BinlogPosition) -> Self {
        Self { position, ends_transaction: false, xa: Some(Vec::new()), has_unordered_commit: false }
    }

    /// The commits before `position`, at which a follower starts. It will never read them.
    pub fn before_start(position: BinlogPosition) -> Self {
        Self { xa: None, ..Self::up_to(position) }
    }

    /// The commits before `position` that were not read for some table, and may therefore finish out of order.
    pub fn unread_before(position: BinlogPosition) -> Self {
        Self { has_unordered_commit: true, ..Self::up_to(position) }
    }

    /// Whether a proof for later commits would hold for these too.
    pub fn are_ordered(&self) -> bool {
        !self.has_unordered_commit && self.xa.as_ref().is_some_and(Vec::is_empty)
    }
}

/// The state of one proof that `commits` are visible.
pub struct Visibility {
    commits: Commits,
    /// The position up to which an earlier proof has shown commits to be visible.
    proven: Option<FilePosition>,
    mysql_proof: CommitCountProof,
    mariadb_proof: GroupCommitProof,
    statements: RunningStatements,
    xa: XaWait,
}

impl Visibility {
    /// `proven` is a position whose commits are already known to be visible.
    pub fn new(commits: &Commits, proven: Option<&BinlogPosition>) -> Self {
        Self {
            commits: commits.clone(),
            proven: proven.and_then(|proven| proven.point.as_file()).cloned(),
            mysql_proof: CommitCountProof::default(),
            mariadb_proof: GroupCommitProof::default(),
            statements: RunningStatements::default(),
            xa: XaWait { awaited: commits.xa.clone(), is_awaiting: false },
        }
    }

    /// Makes one attempt at the proof. On success, returns a position that includes the commits and up to which all
    /// are visible. `now` must just have been read.
    pub async fn check(
        &mut self,
        endpoint: &Endpoint,
        pool: &Pool,
        now: &BinlogPosition,
    ) -> Result<Option<BinlogPosition>> {
        if !now.includes(&self.commits.position) {
            return Ok(None);
        }
        // A GTID joins `gtid_executed` only once its rows are visible.
        let (Some(end), Some(binlog_end)) = (self.commits.position.point.as_file(), now.point.as_file())
        else {
            return Ok(Some(now.clone()));
        };
        let proven = self.proven.clone().filter(|proven| proven >= end);
        let Commits { ends_transaction, has_unordered_commit, .. } = self.commits;
        let query = pool.run(async |connection| {
            ensure!(connection.server == now.server, "MySQL restarted or failed over");
            let (product, sql) = (connection.release.product, &mut connection.sql);
            match product {
                Product::Mariadb if !self.xa.have_ended(sql).await? => Ok(None),
                Product::Mariadb if has_unordered_commit => {
                    Ok(self.statements.have_finished(sql).await?.then(|| end.clone()))
                }
                _ if proven.is_some() => Ok(proven),
                Product::Mariadb => {
                    self.mariadb_proof
                        .check(sql, end, ends_transaction, binlog_end, &mut self.statements)
                        .await
                }
                Product::Mysql => self.mysql_proof.check(sql, end, binlog_end).await,
            }
        });
        let visible = match query.await? {
            Some(visible) => Some(visible),
            None => self.mariadb_proof.check_in_binlog(endpoint, now, self.proven.as_ref(), end).await?,
        };
        Ok(visible.map(|visible| BinlogPosition::new(&now.server, Point::File(visible))))
    }

    /// Why the checks so far have proven nothing.
    pub fn describe_delay(&self) -> &'static str {
        if self.xa.is_awaiting {
            "an XA transaction stays prepared; XA RECOVER lists it"
        } else if self.statements.lacks_process_grant {
            "without the PROCESS grant, only an idle MariaDB proves a commit visible; `nullgate doctor` prints the grant"
        } else {
            "a commit is not known to have finished"
        }
    }

    /// The error for a proof that has timed out.
    pub fn to_timeout_error(&self) -> BinlogError {
        if self.commits.has_unordered_commit && !self.xa.is_awaiting {
            // A new stream would time out on the same transaction.
            BinlogError::Lost(format!("a transaction used an Aria table, and {}", self.describe_delay()))
        } else {
            BinlogError::Interrupted(anyhow!(self.describe_delay()))
        }
    }
}
