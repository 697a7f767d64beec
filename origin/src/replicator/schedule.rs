//! The sizing of filters, and when a snapshot or a new generation is due.

use nullgate_shared::filter::{DigestKind, FilterKind, compute_capacity};

use crate::model::generation::{Compact, Generation};

/// A Bloom filter may retain deleted keys up to a tenth of its key count, or this many if that is more.
const MIN_TOLERATED_DELETES: u64 = 1_000;
/// Past this, the edge's exact set is over twice the size of a Bloom filter.
const MAX_SET_BYTES_PER_KEY: u64 = 3;
const MIN_CUCKOO_KEYS: u64 = 10_000;
const MAX_AGE_SECONDS: u64 = 24 * 60 * 60;

/// A reader that falls behind by less than this can always resume from the journal.
const MIN_SNAPSHOT_SECONDS: u64 = 5;

/// The key count to size a filter of `kind` for. A bulk insert must not make a small cuckoo filter
/// [overfull](is_overfull), since that takes it out of service.
pub(super) fn apply_min_key_count(kind: FilterKind, key_count: u64) -> u64 {
    if kind == FilterKind::Cuckoo { key_count.max(MIN_CUCKOO_KEYS) } else { key_count }
}

/// Whether `capacity` has at least half of the intended spare capacity for `key_count`, and is at most a quarter
/// too large.
pub(super) fn is_capacity_suitable(capacity: u64, key_count: u64) -> bool {
    let ideal_capacity = compute_capacity(key_count);
    (key_count.midpoint(ideal_capacity)..=ideal_capacity + ideal_capacity / 4).contains(&capacity)
}

/// The key count to size a filter for. InnoDB's `estimate` is often 10% off, which costs a second scan, so
/// `last_count` is used unless they differ by more than a factor of two.
pub(super) fn estimate_key_count(estimate: u64, last_count: u64) -> u64 {
    if (last_count / 2..=last_count * 2).contains(&estimate) { last_count } else { estimate }
}

/// RedisBloom lets a cuckoo filter grow to 32 tables by default, and then refuses keys.
pub(super) fn is_overfull(generation: &Generation) -> bool {
    generation.kind == FilterKind::Cuckoo && generation.get_fill_ratio() > 8.0
}

/// Why `generation` is due for a routine rebuild at `now`, in Unix seconds. `None` if it is not.
pub(super) fn find_rebuild_reason(generation: &Generation, now: u64) -> Option<&'static str> {
    // A Bloom filter reaches twice its error rate only at a fill of 1.16, so a build that starts with
    // half of the spare capacity left has time to finish.
    let rebuild_fill_ratio =
        generation.scanned.midpoint(generation.capacity) as f64 / generation.capacity as f64;
    let inserted_count = generation.scanned + generation.added;
    let is_sparse = |compact: Compact| {
        let max_bytes = MAX_SET_BYTES_PER_KEY * generation.capacity.max(inserted_count);
        compact.digest == DigestKind::Integer && compact.snapshot.footprint > max_bytes
    };
    if generation.get_fill_ratio() > rebuild_fill_ratio
        || generation.compact.is_some_and(|compact| inserted_count > compact.capacity)
    {
        Some("the table has grown")
    } else if generation.compact.is_some_and(is_sparse) {
        Some("the keys are no longer dense")
    } else if generation.missed_deletes
        || (!generation.kind.supports_deletion()
            && generation.removed > MIN_TOLERATED_DELETES.max(generation.count_keys() / 10))
    {
        Some("many keys were deleted")
    } else if generation.get_edge_snapshot().is_none() {
        Some("the stored generation has no filter for the edge")
    } else if now.abs_diff(generation.built_at) > MAX_AGE_SECONDS {
        // Or its time is from a clock that was far ahead, and its age is unknown.
        Some("the generation is a day old")
    } else {
        None
    }
}

/// Whether the journal exceeds a quarter of the snapshot's size, within fixed bounds. The check of
/// `older_journal_bytes` trims a burst that would otherwise stay until the next snapshot. `now` is in Unix seconds.
pub(super) fn is_snapshot_due(generation: &Generation, now: u64) -> bool {
    let max_journal_bytes = (generation.snapshot.bytes / 4).clamp(16 << 10, 4 << 20);
    let has_grown = generation.journal_bytes > max_journal_bytes
        || generation.older_journal_bytes > 3 * max_journal_bytes;
    has_grown && now.abs_diff(generation.published_at) > MIN_SNAPSHOT_SECONDS
}

#[cfg(test)]
mod tests {
    use nullgate_shared::journal::{Id, Position};
    use nullgate_shared::snapshot::SnapshotInfo;

    use super::*;
    use crate::model::backing::Backing;

    const BUILT_AT: u64 = 1_000;

    /// A million keys, with capacity for 400,000 more and a snapshot of 4 MB.
    fn build_generation(kind: FilterKind) -> Generation {
        let position = Position::start(Id(1));
        let snapshot = SnapshotInfo { position, bytes: 4_000_000, footprint: 4_000_000 };
        Generation {
            compact: Some(Compact { digest: DigestKind::Hash, capacity: u64::MAX, snapshot, parts: 1 }),
            built_at: BUILT_AT,
            published_at: BUILT_AT,
            scanned: 1_000_000,
            ..Generation::new(kind, Backing::RedisBloom, 1_400_000, 0.0001, snapshot)
        }
    }

    #[test]
    fn a_filter_is_rebuilt_once_half_of_its_spare_capacity_is_used() {
        let find_reason =
            |kind, added| find_rebuild_reason(&Generation { added, ..build_generation(kind) }, BUILT_AT);
        assert_eq!(find_reason(FilterKind::Bloom, 200_000), None);
        assert_eq!(find_reason(FilterKind::Bloom, 200_001), Some("the table has grown"));
        assert_eq!(find_reason(FilterKind::Exact, 9_000_000), None, "an exact set has no capacity");
    }

    #[test]
    fn a_filter_is_rebuilt_once_its_compact_one_is_full() {
        let snapshot = build_generation(FilterKind::Bloom).snapshot;
        let compact = Some(Compact { digest: DigestKind::Hash, capacity: 1_125_000, snapshot, parts: 2 });
        let find_reason = |added| {
            find_rebuild_reason(
                &Generation { added, compact, ..build_generation(FilterKind::Bloom) },
                BUILT_AT,
            )
        };
        assert_eq!([125_000, 125_001].map(find_reason), [None, Some("the table has grown")]);
    }

    #[test]
    fn an_exact_set_for_the_edge_is_rebuilt_once_sparse_ids_exceed_its_size_limit() {
        let find_reason = |footprint| {
            let snapshot = SnapshotInfo { footprint, ..build_generation(FilterKind::Bloom).snapshot };
            let compact =
                Some(Compact { digest: DigestKind::Integer, capacity: u64::MAX, snapshot, parts: 1 });
            find_rebuild_reason(&Generation { compact, ..build_generation(FilterKind::Bloom) }, BUILT_AT)
        };
        assert_eq!([4_200_000, 4_200_001].map(find_reason), [None, Some("the keys are no longer dense")]);
    }

    #[test]
    fn only_a_cuckoo_filter_can_be_too_full_to_serve() {
        let is_overfull = |kind, added| is_overfull(&Generation { added, ..build_generation(kind) });
        assert!(is_overfull(FilterKind::Cuckoo, 11_000_000));
        assert!(!is_overfull(FilterKind::Cuckoo, 10_000_000) && !is_overfull(FilterKind::Bloom, 11_000_000));
    }

    #[test]
    fn deletes_cause_a_rebuild_only_if_the_filter_retains_their_keys() {
        let find_reason =
            |kind, removed| find_rebuild_reason(&Generation { removed, ..build_generation(kind) }, BUILT_AT);
        assert_eq!(find_reason(FilterKind::Bloom, 90_000), None);
        assert_eq!(find_reason(FilterKind::Bloom, 92_000), Some("many keys were deleted"));
        assert_eq!(find_reason(FilterKind::Cuckoo, 900_000), None);
        let purged = Generation { missed_deletes: true, ..build_generation(FilterKind::Cuckoo) };
        assert_eq!(find_rebuild_reason(&purged, BUILT_AT), Some("many keys were deleted"));
    }

    #[test]
    fn a_small_table_tolerates_a_thousand_deletes() {
        let find_reason = |removed| {
            find_rebuild_reason(
                &Generation { scanned: 2_000, removed, ..build_generation(FilterKind::Bloom) },
                BUILT_AT,
            )
        };
        assert_eq!([1_000, 1_001].map(find_reason), [None, Some("many keys were deleted")]);
    }

    #[test]
    fn the_journal_may_reach_16_kib_for_any_snapshot_and_never_over_4_mib() {
        for (snapshot_bytes, max_bytes) in [(100, 16 << 10), (1 << 30, 4 << 20)] {
            let is_due = |journal_bytes| {
                let mut generation = Generation { journal_bytes, ..build_generation(FilterKind::Bloom) };
                generation.snapshot.bytes = snapshot_bytes;
                is_snapshot_due(&generation, BUILT_AT + 60)
            };
            assert_eq!([max_bytes, max_bytes + 1].map(is_due), [false, true]);
        }
    }

    #[test]
    fn a_generation_is_rebuilt_after_a_day() {
        let find_reason = |now| find_rebuild_reason(&build_generation(FilterKind::Bloom), now);
        assert_eq!([0, BUILT_AT + MAX_AGE_SECONDS].map(find_reason), [None, None]);
        assert_eq!(find_reason(BUILT_AT + MAX_AGE_SECONDS + 1), Some("the generation is a day old"));
        let from_the_future =
            Generation { built_at: 365 * MAX_AGE_SECONDS, ..build_generation(FilterKind::Bloom) };
        assert_eq!(find_rebuild_reason(&from_the_future, BUILT_AT), Some("the generation is a day old"));
    }

    #[test]
    fn a_snapshot_is_due_for_a_long_journal_but_not_right_after_the_last() {
        let is_due = |journal_bytes, older_journal_bytes, seconds| {
            let generation =
                Generation { journal_bytes, older_journal_bytes, ..build_generation(FilterKind::Bloom) };
            is_snapshot_due(&generation, BUILT_AT + seconds)
        };
        assert!(!is_due(1_000_000, 3_000_000, 60));
        assert!(is_due(1_000_001, 0, 60));
        assert!(is_due(0, 3_000_001, 60), "a burst from before the last snapshot is trimmed");
        assert!(!is_due(9_000_000, 0, MIN_SNAPSHOT_SECONDS));
    }

    #[test]
    fn the_last_count_is_preferred_to_an_estimate_within_a_factor_of_two() {
        assert_eq!(
            [0, 800, 1_300, 5_000].map(|estimate| estimate_key_count(estimate, 1_000)),
            [0, 1_000, 1_000, 5_000]
        );
    }

    #[test]
    fn a_capacity_computed_from_a_key_count_is_suitable_for_it() {
        for key_count in [0, 1, 99_999, 1_000_000, 10_000_000_000] {
            assert!(is_capacity_suitable(compute_capacity(key_count), key_count), "{key_count}");
        }
        assert!(!is_capacity_suitable(compute_capacity(0), 1_000_000));
        assert!(!is_capacity_suitable(compute_capacity(1_000_000), 0));
    }
}
