//! Fixtures for the unit tests.

use std::time::Duration;

use nullgate_shared::filter::{DigestKind, Filter, FilterKind};
use nullgate_shared::journal::{Change, Delta, Id, Position};
use nullgate_shared::key::{Key, KeyKind};
use nullgate_shared::protocol::ResourcePolicy;
use nullgate_shared::snapshot::{Snapshot, SnapshotInfo};

pub const START: Position = Position { generation: Id(1), sequence: 0, entry: Id(1) };

pub fn build_policy(max_staleness: Duration) -> ResourcePolicy {
    ResourcePolicy { rule: KeyKind::Integer { min: 0, max: 255 }.into(), max_staleness, is_public: true }
}

pub fn build_snapshot(ids: &[i32]) -> Snapshot {
    let mut filter = Filter::new(FilterKind::Exact, 0, 0.0);
    for id in ids {
        filter.insert(&Key::integer(*id));
    }
    Snapshot { position: START, filter, folding: Default::default() }
}

pub fn build_offer(generation: u64, bytes: u64) -> SnapshotInfo {
    SnapshotInfo { position: Position::start(Id(generation)), bytes, footprint: bytes }
}

pub fn build_add_delta(id: u64, after: Position) -> Delta {
    let end = Position { sequence: after.sequence + 1, entry: Id(id), ..after };
    Delta { after, end, kind: DigestKind::Integer, changes: vec![Change::Add(id)] }
}
