//! The response details for a client that exceeds its rate limit.

use super::client::Scope;

/// Why a request was refused, and when the same request would pass.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct LimitExceeded {
    pub scope: Scope,
    pub retry_after_seconds: u64,
    /// The quota and its window in seconds, where they are known.
    pub policy: Option<(u32, u64)>,
}

impl LimitExceeded {
    /// `Retry-After`, and the fields of the IETF's `draft-ietf-httpapi-ratelimit-headers`.
    pub fn build_headers(&self) -> impl Iterator<Item = (&'static str, String)> {
        let (name, retry) = (self.scope.name(), self.retry_after_seconds);
        let policy = self
            .policy
            .map(|(quota, window)| ("ratelimit-policy", format!("\"{name}\";q={quota};w={window}")));
        [("retry-after", retry.to_string()), ("ratelimit", format!("\"{name}\";r=0;t={retry}"))]
            .into_iter()
            .chain(policy)
    }
}
