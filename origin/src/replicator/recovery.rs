//! Why a session ended, and what the next one may resume from.

use tokio::task::JoinError;

use crate::mysql::binlog::BinlogError;
use crate::store::Conflict;

#[derive(Debug, thiserror::Error)]
pub(super) enum SessionError {
    #[error(transparent)]
    Binlog(#[from] BinlogError),
    /// Most likely in the binlog decoder, which would decode the same event again.
    #[error(transparent)]
    Panicked(#[from] JoinError),
    #[error(transparent)]
    Conflict(#[from] Conflict),
    /// MySQL or the store failed, or changed, in a way that the next session's own checks will detect.
    #[error("{0:#}")]
    Interrupted(#[from] anyhow::Error),
}

/// What a session may reuse of the stored data, if that passes its own checks. From least to most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RecoveryMode {
    Rebuild,
    ResumeFilters,
    ResumeAll,
}

impl RecoveryMode {
    /// The mode of the session after one in this mode that ended with `error`. If that session has not
    /// committed, it has not invalidated what this mode rules out.
    pub fn get_next_mode(self, error: &SessionError, has_committed: bool) -> Self {
        let inherited = if has_committed { Self::ResumeAll } else { self };
        match error {
            SessionError::Binlog(BinlogError::Lost(_)) | SessionError::Panicked(_) => Self::Rebuild,
            // The store returned to an earlier state, and may have restored invalidated rows.
            SessionError::Conflict(Conflict::RevisionMismatch) => inherited.min(Self::ResumeFilters),
            SessionError::Conflict(Conflict::LockLost | Conflict::Missing(_))
            | SessionError::Binlog(BinlogError::Interrupted(_))
            | SessionError::Interrupted(_) => inherited,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RecoveryMode::{Rebuild, ResumeAll, ResumeFilters};
    use super::*;

    #[test]
    fn a_restricted_mode_lasts_until_a_session_has_committed() {
        let disconnect = SessionError::Interrupted(anyhow::anyhow!("disconnected"));
        let mismatch = Conflict::RevisionMismatch.into();
        assert_eq!(ResumeAll.get_next_mode(&BinlogError::Lost("purged".into()).into(), true), Rebuild);
        assert_eq!(Rebuild.get_next_mode(&disconnect, false), Rebuild);
        assert_eq!(Rebuild.get_next_mode(&disconnect, true), ResumeAll);
        assert_eq!(ResumeAll.get_next_mode(&mismatch, true), ResumeFilters);
        assert_eq!(Rebuild.get_next_mode(&mismatch, false), Rebuild);
    }
}
