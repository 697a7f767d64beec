//! Which server this process treats as the primary.

use std::time::Duration;

use parking_lot::RwLock;
use tokio::time::Instant;

/// A running server can be made a replica, or join a group.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Shared by all pools of a process, so that no connection to a demoted server is reused, even if that server
/// still responds.
pub struct Primary {
    /// The setting `mysql_unrelated_sources`.
    pub unrelated_sources: Vec<String>,
    state: RwLock<PrimaryState>,
}

enum PrimaryState {
    /// No position has been read yet.
    Unknown,
    /// `checked_at` is when it last passed every check. Rows can be read from it even if it hasn't.
    Known {
        server: String,
        checked_at: Option<Instant>,
    },
    Demoted,
}

impl Primary {
    pub fn new(unrelated_sources: Vec<String>) -> Self {
        Self { unrelated_sources, state: RwLock::new(PrimaryState::Unknown) }
    }

    /// Whether `server` must not be used: another server is the primary, or the last primary was demoted.
    pub fn is_excluded(&self, server: &str) -> bool {
        match &*self.state.read() {
            PrimaryState::Unknown => false,
            PrimaryState::Known { server: primary, .. } => primary != server,
            PrimaryState::Demoted => true,
        }
    }

    /// Whether `server` passed every check within `CHECK_INTERVAL`.
    pub fn was_checked_recently(&self, server: &str) -> bool {
        self.was_checked_within(server, CHECK_INTERVAL)
    }

    /// Whether `server` is the primary and passed every check within `max_age`.
    pub fn was_checked_within(&self, server: &str, max_age: Duration) -> bool {
        matches!(
            &*self.state.read(),
            PrimaryState::Known { server: primary, checked_at: Some(checked_at) }
                if primary == server && checked_at.elapsed() < max_age
        )
    }

    /// Records `server` as the primary.
    pub fn set_current(&self, server: &str, passed_every_check: bool) {
        let checked_at = passed_every_check.then(Instant::now);
        *self.state.write() = PrimaryState::Known { server: server.to_owned(), checked_at };
    }

    /// Records that `server` is not the only writer. Has no effect if another server is the primary.
    pub fn demote(&self, server: &str) {
        if !self.is_excluded(server) {
            *self.state.write() = PrimaryState::Demoted;
        }
    }
}
