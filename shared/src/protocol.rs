//! The protocol between the edge and the origin.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::FormatError;
use crate::cors::Cors;
use crate::guard::{GuardPolicy, Outcome};
use crate::journal::{Delta, Id, Position};
use crate::key::KeyRule;
use crate::layer::Layer;
use crate::limit::{Limits, SubjectCounts};
use crate::snapshot::SnapshotInfo;
use crate::top::TopLists;

/// The path includes the version, so on a version mismatch the sync fails and the edge forwards requests.
pub const SYNC_PATH: &str = "/_nullgate/v2/catch-up";
pub const SNAPSHOTS_PATH: &str = "/_nullgate/v2/snapshots";

/// Carries the edge secret on a forwarded request. Only `Authorization` grants access to `/_nullgate/`, so a
/// forwarded request never has it.
pub const EDGE_HEADER: &str = "nullgate-edge";
/// The client's address, on a request that the origin is to count against the rate limit.
pub const CLIENT_HEADER: &str = "nullgate-client";
/// The client's address, on a request that waited at the edge, which has already reported its count.
pub const COUNTED_CLIENT_HEADER: &str = "nullgate-counted-client";
pub const REQUEST_ID_HEADER: &str = "x-request-id";

/// An isolate's memory budget for filters. Loading one can briefly double that, and an isolate has 128 MB.
pub const EDGE_BUDGET_BYTES: u64 = 40_000_000;

/// The maximum snapshot bytes that one edge request downloads, at a few milliseconds of CPU time.
const PART_BYTES: usize = 512 * 1024;
/// Smaller, because the request that downloads the first part also compiles the decoder.
const FIRST_PART_BYTES: usize = 64 * 1024;
/// No more journal entries are added to a sync reply once it has this many changes, which cost the edge about
/// as much CPU time as one snapshot part.
pub const MAX_REPLY_CHANGES: usize = 8_000;

/// The part of the configuration that the edge receives.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub resources: BTreeMap<String, ResourcePolicy>,
    pub limits: Limits,
    pub cors: Cors,
    pub guards: GuardPolicy,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ResourcePolicy {
    pub rule: KeyRule,
    pub max_staleness: Duration,
    /// Whether its rows are served publicly. If not, the edge uses the resource only for guards.
    pub is_public: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SyncRequest {
    /// The version of the edge's current policy.
    pub policy: Option<Id>,
    /// The resources whose filters are enabled in this isolate, with their replicas' positions.
    pub replicas: BTreeMap<String, Option<Position>>,
    pub subject_counts: Vec<SubjectCounts>,
    /// The edge's answer counts since its last sync. The resource is empty for unrouted requests.
    pub answers: Vec<(String, Layer, u64)>,
    /// The guarded request counts since the last sync, by template.
    pub guarded: Vec<(String, Outcome, u64)>,
    /// The top clients and missed keys among the requests in `answers` and `guarded`.
    pub top: TopLists,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SyncReply {
    pub policy_version: Id,
    /// `None` if the edge already has this version.
    pub policy: Option<Policy>,
    /// A resource is omitted if the origin's read barrier failed for it.
    pub replicas: BTreeMap<String, ReplicaUpdate>,
    /// The cluster-wide counts of the reported clients that the edge has undercounted.
    pub subject_counts: Vec<SubjectCounts>,
}

/// How the edge advances its replica towards the journal head.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplicaUpdate {
    /// The replica is at the head.
    Current,
    /// `renewal` is set when `delta` crosses into a new generation. The old filter stays valid while the edge
    /// downloads that snapshot, and `delta` also includes all changes since the snapshot.
    Apply {
        delta: Delta,
        reaches_head: bool,
        renewal: Option<SnapshotInfo>,
    },
    Load(SnapshotInfo),
    /// There is no filter, or none that fits the edge.
    Discard,
}

/// Encodes a sync request or reply with postcard. In JSON a digest would take over twice the bytes.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(message).expect("a message has no collection of unknown length")
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, FormatError> {
    postcard::from_bytes_exact(body).map_err(|_| FormatError::Malformed("invalid sync message"))
}

/// Returns the URL path of the snapshot part that starts at `offset`.
pub fn format_snapshot_path(resource: &str, position: Position, offset: u64) -> String {
    format!("{SNAPSHOTS_PATH}/{resource}/{}/{offset}", position.entry)
}

/// Returns the byte range of the part that starts at `offset`. Parts end at fixed offsets, so an edge that
/// resumes an interrupted part then requests the same parts as all others, and finds them in the cache.
/// `None` if `offset` is at or past the end of the snapshot.
pub fn get_snapshot_part_range(offset: usize, snapshot_bytes: usize) -> Option<Range<usize>> {
    let size = if offset < FIRST_PART_BYTES { FIRST_PART_BYTES } else { PART_BYTES };
    (offset < snapshot_bytes).then(|| offset..(offset + 1).next_multiple_of(size).min(snapshot_bytes))
}

pub fn count_snapshot_parts(snapshot_bytes: usize) -> usize {
    let next_part = |part: &Range<usize>| get_snapshot_part_range(part.end, snapshot_bytes);
    std::iter::successors(get_snapshot_part_range(0, snapshot_bytes), next_part).count()
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::*;
    use crate::guard::{Guard, Settings};
    use crate::key::{ColumnRule, KeyKind};
    use crate::limit::UserLimit;

    /// postcard encodes no field names, so a type must deserialize with the same shape as it serializes.
    #[test]
    fn full_policy_round_trips_and_a_truncated_one_is_rejected() {
        let text = KeyKind::Text { max_chars: 9, fold_case: true };
        let patterned = ColumnRule { pattern: "[a-z]+".to_owned().try_into().ok(), ..text.into() };
        let rule = KeyRule(vec![patterned, KeyKind::Integer { min: -1, max: u64::MAX.into() }.into()]);
        let resource = ResourcePolicy { rule, max_staleness: Duration::from_secs(1), is_public: true };
        let guard = Guard { template: "/{id}".into(), resource: "users".into(), key: vec!["id".into()] };
        let policy = Policy {
            resources: [("users".into(), resource)].into(),
            limits: Limits {
                requests: NonZeroU32::MAX,
                window: Duration::from_secs(10),
                per_user: Some(UserLimit { header: "x-api-key".into(), requests: NonZeroU32::MIN }),
                misses: Some(NonZeroU32::MIN),
                allow: ["192.0.2.0/24", "2001:db8::/32"].map(|range| range.parse().unwrap()).into(),
            },
            cors: vec!["https://example.com".to_owned()].try_into().unwrap(),
            guards: GuardPolicy {
                guards: vec![guard],
                settings: Settings { reserved: vec!["me".into()], ..Settings::default() },
            },
        };
        let encoded = encode(&policy);
        assert_eq!(decode(&encoded), Ok(policy));
        assert!((0..encoded.len()).all(|length| decode::<Policy>(&encoded[..length]).is_err()));
    }
}
