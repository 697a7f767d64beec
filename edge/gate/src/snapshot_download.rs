//! Downloads a snapshot one part at a time.
//!
//! The runtime spends milliseconds of CPU per megabyte received, and limits CPU time per request. So each
//! request downloads one part.

use std::time::Duration;

use nullgate_shared::FormatError;
use nullgate_shared::journal::Position;
use nullgate_shared::protocol::{EDGE_BUDGET_BYTES, count_snapshot_parts};
use nullgate_shared::snapshot::{Decoder, Snapshot, SnapshotInfo};

pub const PART_TIMEOUT: Duration = Duration::from_secs(5);
/// A claim that has neither succeeded nor failed within this time was cancelled, or is blocked in the cache.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(6);
/// A large snapshot is worthwhile only in a large flood. Each part after the first costs as much as this many
/// forwarded requests.
const MISSES_PER_PART: usize = 16;
const RETRY_DELAY: Duration = Duration::from_secs(3);

/// One request's exclusive lease on downloading the part that starts at `offset`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Claim {
    pub position: Position,
    pub offset: u64,
    /// `false` after a failure, which a cached part may have caused.
    pub use_cache: bool,
    claimed_at: Duration,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PartError {
    #[error("a snapshot part is empty")]
    Empty,
    #[error("the snapshot is larger than announced")]
    TooLarge,
    #[error("the snapshot does not match the offered position")]
    Unannounced,
    #[error(transparent)]
    Format(#[from] FormatError),
}

/// The bytes live here and not in the downloading task, which the runtime can drop without running
/// its destructors.
pub struct SnapshotDownload {
    pub offer: SnapshotInfo,
    decoder: Decoder,
    claim: Option<Claim>,
    next_claim_at: Duration,
    use_cache: bool,
    /// The number of flood misses still required before the first part is downloaded.
    remaining_misses: usize,
}

impl SnapshotDownload {
    pub fn new(offer: SnapshotInfo, spare_buffer: Vec<u8>, free_bytes: u64) -> Self {
        Self {
            offer,
            decoder: Decoder::with_buffer(allocate_buffer(offer, spare_buffer, free_bytes)),
            claim: None,
            next_claim_at: Duration::ZERO,
            use_cache: true,
            remaining_misses: MISSES_PER_PART * count_snapshot_parts(offer.bytes as usize).saturating_sub(1),
        }
    }

    pub fn into_buffer(self) -> Vec<u8> {
        self.decoder.into_buffer()
    }

    pub fn get_missing_bytes(&self) -> u64 {
        self.offer.bytes - self.decoder.get_received_bytes()
    }

    pub fn count_flood_miss(&mut self) {
        self.remaining_misses = self.remaining_misses.saturating_sub(1);
    }

    /// Until the download starts, a later snapshot of the same generation replaces the current offer.
    /// Otherwise each new offer would reset `remaining_misses`.
    pub fn update_offer(&mut self, offer: SnapshotInfo) {
        let is_compatible = offer.position.generation == self.offer.position.generation
            && offer.get_required_memory() <= self.offer.get_required_memory();
        if self.remaining_misses > 0 && is_compatible {
            self.offer = offer;
        }
    }

    pub fn can_be_claimed(&self, now: Duration) -> bool {
        self.remaining_misses == 0 && now >= self.next_claim_at
    }

    /// Claims the next part, and invalidates any earlier claim.
    pub fn claim(&mut self, now: Duration) -> Claim {
        self.next_claim_at = now + CLAIM_TIMEOUT;
        self.use_cache &= self.claim.is_none();
        let claim = Claim {
            position: self.offer.position,
            offset: self.decoder.get_received_bytes(),
            use_cache: self.use_cache,
            claimed_at: now,
        };
        self.claim = Some(claim);
        claim
    }

    pub fn is_claimed_by(&self, claim: Claim) -> bool {
        self.claim == Some(claim)
    }

    /// Appends `length` bytes, written by `fill`, to the claimed part. The last byte returns the snapshot
    /// immediately: a task cancelled before a separate final step would leave no part to claim.
    /// Returns `None` while bytes are missing. An error discards all received bytes.
    pub fn extend(
        &mut self,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Option<Snapshot>, PartError> {
        let extended = if length as u64 > self.get_missing_bytes() {
            Err(PartError::TooLarge)
        } else {
            self.decoder.extend(length, fill).map_err(PartError::from)
        };
        if let Err(error) = extended {
            self.decoder = Decoder::with_buffer(std::mem::take(&mut self.decoder).into_buffer());
            return Err(error);
        }
        if self.get_missing_bytes() > 0 {
            return Ok(None);
        }
        let snapshot = std::mem::take(&mut self.decoder).finish()?;
        if snapshot.position == self.offer.position {
            Ok(Some(snapshot))
        } else {
            Err(PartError::Unannounced)
        }
    }

    /// Ends a claimed part that was not the last.
    pub fn end_part(&mut self) -> Result<(), PartError> {
        if self.claim.is_some_and(|claim| claim.offset == self.decoder.get_received_bytes()) {
            return Err(PartError::Empty);
        }
        self.claim = None;
        self.next_claim_at = Duration::ZERO;
        Ok(())
    }

    /// Releases the claim after a failure. The received bytes are kept, unless they were found to be invalid.
    pub fn fail(&mut self, now: Duration) {
        self.claim = None;
        self.next_claim_at = now + RETRY_DELAY;
        self.use_cache = false;
    }
}

/// Returns `spare` if it is large enough. A new buffer is rounded up so that later generations fit too. One
/// that exceeds half the budget gets all of `free_bytes`, since the isolate has no memory for a second.
fn allocate_buffer(offer: SnapshotInfo, spare: Vec<u8>, free_bytes: u64) -> Vec<u8> {
    if spare.capacity() as u64 >= offer.bytes {
        return spare;
    }
    drop(spare);
    let rounded = offer.bytes.next_power_of_two();
    Vec::with_capacity(
        if rounded > EDGE_BUDGET_BYTES / 2 { free_bytes } else { rounded.min(free_bytes) } as usize
    )
}

#[cfg(test)]
mod tests {
    use nullgate_shared::filter::{Filter, FilterKind};
    use nullgate_shared::journal::Id;

    use super::*;
    use crate::fixtures::build_offer;

    const NOW: Duration = Duration::from_secs(1_000);

    fn build_download() -> (SnapshotDownload, Vec<u8>) {
        let (position, filter) = (Position::start(Id(1)), Filter::new(FilterKind::Bloom, 100, 0.01));
        let bytes = Snapshot { position, filter, folding: Default::default() }.encode();
        (
            SnapshotDownload::new(
                SnapshotInfo { position, bytes: bytes.len() as u64, footprint: 0 },
                Vec::new(),
                EDGE_BUDGET_BYTES,
            ),
            bytes,
        )
    }

    fn write_chunk(download: &mut SnapshotDownload, chunk: &[u8]) -> Option<Snapshot> {
        download.extend(chunk.len(), |buffer| buffer.copy_from_slice(chunk)).unwrap()
    }

    #[test]
    fn a_cancelled_part_is_resumed_where_it_stopped() {
        let (mut download, bytes) = build_download();
        let cancelled = download.claim(NOW);
        assert!(write_chunk(&mut download, &bytes[..50]).is_none());
        assert!(!download.can_be_claimed(NOW) && download.can_be_claimed(NOW + CLAIM_TIMEOUT));

        let successor = download.claim(NOW + CLAIM_TIMEOUT);
        assert!(successor.offset == 50 && !successor.use_cache && !download.is_claimed_by(cancelled));
        assert_eq!(write_chunk(&mut download, &bytes[50..]).unwrap().encode(), bytes);
    }

    #[test]
    fn large_snapshot_download_requires_a_large_flood() {
        let mut download = SnapshotDownload::new(build_offer(1, 36_000_000), Vec::new(), EDGE_BUDGET_BYTES);
        for _ in 0..69 * MISSES_PER_PART {
            assert!(!download.can_be_claimed(NOW));
            download.count_flood_miss();
            download.update_offer(build_offer(1, 35_999_999));
        }
        assert_eq!(download.get_missing_bytes(), 35_999_999);
        assert!(download.can_be_claimed(NOW));
    }

    #[test]
    fn empty_part_fails_and_is_retried_after_a_delay() {
        let (mut download, _) = build_download();
        download.claim(NOW);
        assert_eq!(download.end_part().unwrap_err(), PartError::Empty);
        download.fail(NOW);
        assert!(!download.can_be_claimed(NOW) && download.can_be_claimed(NOW + RETRY_DELAY));
    }
}
