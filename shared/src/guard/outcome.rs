//! The outcome of a guarded request, shared by the metrics, the status and the edge's reports.

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// The key has a row, or at the edge may have one.
    Passed,
    /// Forwarded because the URL is ambiguous, or because no layer could determine membership.
    Unsure,
    Refused,
    /// Forwarded only because `observe` is set.
    WouldRefuse,
    /// The application served a `WouldRefuse` request. It is counted under both outcomes.
    Disagreed,
}

impl Outcome {
    pub const ALL: [Self; 5] =
        [Self::Passed, Self::Unsure, Self::Refused, Self::WouldRefuse, Self::Disagreed];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Whether the application's `status` shows that a refusal would have been wrong. Includes redirects.
pub fn is_served_status(status: u16) -> bool {
    status < 400
}
