//! An isolate's state for one resource: its policy, its filter replica, and any snapshot download.

use std::time::Duration;

use nullgate_shared::journal::{Delta, Position};
use nullgate_shared::layer::Layer;
use nullgate_shared::protocol::{EDGE_BUDGET_BYTES, ReplicaUpdate, ResourcePolicy};
use nullgate_shared::replica::{BarrierRound, FilterReplica};
use nullgate_shared::snapshot::{Snapshot, SnapshotInfo};

use crate::flood_detector::FloodDetector;
use crate::snapshot_download::{PartError, SnapshotDownload};

/// The current filter keeps serving while the next generation downloads only if this much of the budget stays
/// free. WASM memory never shrinks, so the resource then keeps two buffers permanently.
const MIN_FREE_BYTES_AFTER_RENEWAL: u64 = EDGE_BUDGET_BYTES * 3 / 5;
/// A renewal is aborted once more than this many changes have accumulated during its download.
const MAX_RENEWAL_CHANGES: usize = 200_000;

pub struct EdgeResource {
    pub policy: ResourcePolicy,
    pub replica: FilterReplica,
    pub flood_detector: FloodDetector,
    /// Whether the last sync brought the replica to the journal head. If not, the next may not either, so no
    /// request waits for it.
    pub is_at_head: bool,
    pub answers: [u64; Layer::ALL.len()],
    /// The position sent in the last sync request.
    reported_position: Option<Position>,
    /// The replica's memory usage, in bytes.
    replica_footprint: u64,
    pub download: Option<Box<SnapshotDownload>>,
    /// During a renewal, the changes since the downloading snapshot, to be applied once it is installed.
    renewal: Option<Delta>,
    /// The previous filter's buffer, for reuse. WASM memory never shrinks, and small allocations soon
    /// fragment a freed block, so each generation would otherwise grow the heap by its full size.
    spare_buffer: Vec<u8>,
}

impl EdgeResource {
    pub fn new(policy: ResourcePolicy) -> Self {
        Self {
            policy,
            replica: FilterReplica::default(),
            flood_detector: FloodDetector::default(),
            is_at_head: false,
            answers: Default::default(),
            reported_position: None,
            replica_footprint: 0,
            download: None,
            renewal: None,
            spare_buffer: Vec::new(),
        }
    }

    /// Returns the bytes used by the replica plus those reserved for the download.
    pub fn get_footprint(&self) -> u64 {
        self.replica_footprint + self.download.as_ref().map_or(0, |download| download.offer.footprint)
    }

    pub fn can_become_fresh(&self, now: Duration) -> bool {
        self.is_at_head && self.flood_detector.is_filter_enabled(now)
    }

    /// Returns the position for a sync request, and records it because the reply's update refers to it.
    pub fn report_position(&mut self) -> Option<Position> {
        self.reported_position = self.replica.get_position();
        self.reported_position
    }

    /// Applies the origin's `update`. Returns the offered snapshot, unless it is already downloading.
    pub fn apply_update(&mut self, round: BarrierRound, update: ReplicaUpdate) -> Option<SnapshotInfo> {
        // A snapshot was installed during the sync, so `update` refers to a replica that no longer exists.
        if self.replica.get_position() != self.reported_position {
            return None;
        }
        let (reaches_head, offer) = match update {
            ReplicaUpdate::Current => (true, None),
            ReplicaUpdate::Apply { delta, reaches_head, renewal } => {
                let offer = self.apply_delta(delta, renewal);
                (reaches_head, offer)
            }
            ReplicaUpdate::Load(offer) => {
                self.discard_replica();
                if let Some(download) = &mut self.download {
                    download.update_offer(offer);
                }
                self.abort_download_unless(Some(offer));
                (false, Some(offer))
            }
            ReplicaUpdate::Discard => {
                self.discard_all();
                (false, None)
            }
        };
        self.is_at_head = reaches_head && self.replica.get_position().is_some();
        if self.is_at_head {
            self.replica.mark_fresh(round, self.replica.get_position());
        }
        offer.filter(|_| self.download.is_none())
    }

    /// Returns `renewal`. If `delta` doesn't apply, discards the replica and download and returns `None`.
    fn apply_delta(&mut self, delta: Delta, renewal: Option<SnapshotInfo>) -> Option<SnapshotInfo> {
        if self.replica.apply_delta(&delta).is_err() {
            self.discard_all();
            return None;
        }
        if let Some(offer) = renewal {
            self.abort_download_unless(None);
            self.renewal = Some(Delta { after: offer.position, ..delta });
        } else if let Some(pending) = &mut self.renewal {
            pending.end = delta.end;
            pending.changes.extend(delta.changes);
            if pending.changes.len() > MAX_RENEWAL_CHANGES {
                self.discard_replica();
            }
        }
        renewal
    }

    /// Starts downloading `offer` if it fits in `free_bytes`, alongside the replica or else replacing it.
    /// The replica may be discarded even if `offer` doesn't fit.
    pub fn accept_offer(&mut self, offer: SnapshotInfo, free_bytes: u64) {
        let (required_bytes, free_bytes_without_replica) =
            (offer.get_required_memory(), free_bytes + self.replica_footprint);
        if required_bytes + MIN_FREE_BYTES_AFTER_RENEWAL > free_bytes {
            self.discard_replica();
        }
        if required_bytes <= free_bytes_without_replica {
            let spare_buffer = std::mem::take(&mut self.spare_buffer);
            self.download =
                Some(Box::new(SnapshotDownload::new(offer, spare_buffer, free_bytes_without_replica)));
        }
    }

    /// Appends `length` bytes, written by `fill`, to the claimed part. Returns whether the snapshot is
    /// complete.
    pub fn receive(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) -> Result<bool, PartError> {
        let Some(download) = &mut self.download else { return Err(PartError::Unannounced) };
        let Some(snapshot) = download.extend(length, fill)? else { return Ok(false) };
        self.install_snapshot(snapshot);
        Ok(true)
    }

    /// Ends a claimed part that was not the last.
    pub fn end_part(&mut self) -> Result<(), PartError> {
        self.download.as_deref_mut().map_or(Ok(()), SnapshotDownload::end_part)
    }

    pub(crate) fn install_snapshot(&mut self, snapshot: Snapshot) {
        let (footprint, mut replica) = (snapshot.get_footprint(), FilterReplica::from(snapshot));
        let is_delta_applied = match self.renewal.take() {
            Some(pending) => replica.apply_delta(&pending).is_ok(),
            None => false,
        };
        // If the replica is behind the head, the new filter may lack a key from the old generation's journal.
        let is_at_head = is_delta_applied && self.is_at_head;
        if is_at_head {
            replica.inherit_freshness(&self.replica);
        }
        self.discard_replica();
        self.replica = replica;
        self.replica_footprint = footprint;
        self.is_at_head = is_at_head;
        self.download = None;
    }

    /// Aborts the claimed part and discards the replica: a renewal's snapshot may have been replaced, and the
    /// origin offers a new one only to an isolate without a replica.
    pub fn fail_part(&mut self, now: Duration) {
        self.discard_replica();
        if let Some(download) = &mut self.download {
            download.fail(now);
        }
    }

    /// Discards the replica and the download, and frees their memory.
    pub fn release_memory(&mut self) {
        self.discard_all();
        self.spare_buffer = Vec::new();
    }

    fn discard_all(&mut self) {
        self.discard_replica();
        self.abort_download_unless(None);
    }

    fn discard_replica(&mut self) {
        if let Some(snapshot) = std::mem::take(&mut self.replica).into_snapshot() {
            self.spare_buffer = snapshot.filter.into_buffer();
        }
        self.replica_footprint = 0;
        self.renewal = None;
        self.is_at_head = false;
    }

    fn abort_download_unless(&mut self, offer: Option<SnapshotInfo>) {
        if let Some(download) = self.download.take_if(|download| Some(download.offer) != offer) {
            self.spare_buffer = download.into_buffer();
        }
    }
}

#[cfg(test)]
mod tests {
    use nullgate_shared::journal::Id;
    use nullgate_shared::key::Key;
    use nullgate_shared::replica::{Arrival, Membership};

    use super::*;
    use crate::fixtures::{START, build_add_delta, build_offer, build_policy, build_snapshot};

    const ROUND: BarrierRound = BarrierRound { number: 1, started_at: Duration::ZERO };

    fn build_resource(ids: &[i32]) -> EdgeResource {
        let mut resource = EdgeResource::new(build_policy(Duration::ZERO));
        resource.install_snapshot(build_snapshot(ids));
        resource
    }

    fn sync_resource(resource: &mut EdgeResource, update: ReplicaUpdate) -> Option<SnapshotInfo> {
        resource.report_position();
        resource.apply_update(ROUND, update)
    }

    fn check_id(resource: &EdgeResource, id: i32) -> Membership {
        let arrival = Arrival { rounds_started: 0, at: Duration::ZERO };
        resource.replica.check_membership(&Key::integer(id), arrival, Duration::ZERO)
    }

    fn build_apply_update(delta: Delta) -> ReplicaUpdate {
        ReplicaUpdate::Apply { delta, reaches_head: true, renewal: None }
    }

    /// Returns a replica of id 1 advanced to generation 2 by adding id 5, and its pending snapshot's
    /// position.
    fn start_renewal(bytes: u64) -> (EdgeResource, Position) {
        let (mut resource, offer) = (build_resource(&[1]), build_offer(2, bytes));
        let delta = Delta { end: build_add_delta(5, offer.position).end, ..build_add_delta(5, START) };
        let offered = sync_resource(
            &mut resource,
            ReplicaUpdate::Apply { delta, reaches_head: true, renewal: Some(offer) },
        );
        resource.accept_offer(offered.unwrap(), EDGE_BUDGET_BYTES);
        (resource, offer.position)
    }

    #[test]
    fn delta_marks_the_replica_fresh_only_if_it_reaches_the_head() {
        for (reaches_head, expected) in [(true, Membership::Absent), (false, Membership::Unknown)] {
            let mut resource = build_resource(&[]);
            sync_resource(
                &mut resource,
                ReplicaUpdate::Apply { delta: build_add_delta(5, START), reaches_head, renewal: None },
            );
            assert_eq!([check_id(&resource, 5), check_id(&resource, 6)], [Membership::Maybe, expected]);
            assert_eq!(resource.is_at_head, reaches_head);
        }
    }

    #[test]
    fn invalidated_filter_or_divergent_delta_discards_the_replica() {
        for update in [ReplicaUpdate::Discard, build_apply_update(build_add_delta(5, Position::start(Id(9))))]
        {
            let mut resource = build_resource(&[]);
            sync_resource(&mut resource, update);
            assert_eq!(
                (resource.replica.get_position(), check_id(&resource, 6)),
                (None, Membership::Unknown)
            );
        }
    }

    #[test]
    fn offer_is_returned_once_and_replaced_by_a_newer_one() {
        let mut resource = build_resource(&[]);
        let (first, second) = (build_offer(2, 100), build_offer(3, 200));
        assert_eq!(sync_resource(&mut resource, ReplicaUpdate::Load(first)), Some(first));
        resource.accept_offer(first, 100);
        assert_eq!(
            (sync_resource(&mut resource, ReplicaUpdate::Load(first)), resource.get_footprint()),
            (None, 100)
        );
        assert_eq!(
            (sync_resource(&mut resource, ReplicaUpdate::Load(second)), resource.get_footprint()),
            (Some(second), 0)
        );
    }

    #[test]
    fn update_for_a_replaced_replica_is_ignored() {
        let mut resource = EdgeResource::new(build_policy(Duration::ZERO));
        resource.report_position();
        resource.install_snapshot(build_snapshot(&[]));
        resource.apply_update(ROUND, ReplicaUpdate::Discard);
        assert_eq!(
            (resource.replica.get_position(), check_id(&resource, 6)),
            (Some(START), Membership::Unknown)
        );
    }

    #[test]
    fn renewal_keeps_serving_and_retains_keys_added_during_the_download() {
        let (mut resource, position) = start_renewal(100);
        let concurrent_delta = build_add_delta(6, resource.replica.get_position().unwrap());
        sync_resource(&mut resource, build_apply_update(concurrent_delta.clone()));
        assert_eq!([1, 7].map(|id| check_id(&resource, id)), [Membership::Maybe, Membership::Absent]);

        resource.install_snapshot(Snapshot { position, ..build_snapshot(&[2]) });
        assert_eq!([2, 5, 6].map(|id| check_id(&resource, id)), [Membership::Maybe; 3]);
        assert_eq!(
            (check_id(&resource, 1), resource.replica.get_position()),
            (Membership::Absent, Some(concurrent_delta.end))
        );
        assert!(resource.is_at_head);
    }

    #[test]
    fn replica_renewed_behind_the_head_is_not_fresh() {
        let (mut resource, position) = start_renewal(100);
        let delta = build_add_delta(6, resource.replica.get_position().unwrap());
        sync_resource(&mut resource, ReplicaUpdate::Apply { delta, reaches_head: false, renewal: None });
        resource.install_snapshot(Snapshot { position, ..build_snapshot(&[]) });
        assert_eq!(check_id(&resource, 1), Membership::Unknown);
    }

    #[test]
    fn a_renewal_that_is_too_large_or_fails_becomes_a_plain_load() {
        let (mut failed, position) = start_renewal(100);
        failed.fail_part(Duration::ZERO);
        for mut resource in [start_renewal(EDGE_BUDGET_BYTES / 2).0, failed] {
            assert!(resource.replica.get_position().is_none() && resource.download.is_some());
            resource.install_snapshot(Snapshot { position, ..build_snapshot(&[2]) });
            assert_eq!(
                (resource.replica.get_position(), check_id(&resource, 5)),
                (Some(position), Membership::Unknown)
            );
        }
    }
}
