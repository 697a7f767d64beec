use std::collections::BTreeSet;

use nullgate_shared::FormatError;
use nullgate_shared::filter::{Filter, FilterKind};
use nullgate_shared::journal::{Change, Id, Position};
use nullgate_shared::key::Key;
use nullgate_shared::protocol::get_snapshot_part_range;
use nullgate_shared::snapshot::{Decoder, Snapshot};
use proptest::prelude::*;

use crate::redisbloom::read_fixture;

const POSITION: Position = Position { generation: Id(0xfeed), sequence: 7, entry: Id(0xbeef) };

pub fn build_snapshot(kind: FilterKind, capacity: u64, ids: impl IntoIterator<Item = i64>) -> Snapshot {
    let mut filter = Filter::new(kind, capacity, 0.0001);
    ids.into_iter().for_each(|id| filter.insert(&Key::integer(id)));
    filter.shrink();
    Snapshot { position: POSITION, filter, folding: Default::default() }
}

proptest! {
    #![proptest_config(crate::build_seeded_config())]

    /// The capacity is far too small, so the cuckoo filter evicts, collides and grows.
    #[test]
    fn no_filter_has_false_negatives(toggles in prop::collection::vec(-300..300_i64, 0..800), capacity in 1..200_u64) {
        for kind in FilterKind::ALL {
            let (mut snapshot, mut live) = (build_snapshot(kind, capacity, []), BTreeSet::new());
            for &id in &toggles {
                let change = if live.insert(id) { Change::Add } else { live.remove(&id); Change::Remove };
                snapshot.filter.apply(&change(Key::integer(id)));
            }
            let copy = Snapshot::decode(snapshot.encode()).unwrap();
            prop_assert_eq!(copy.position, POSITION);
            for id in -300..300 {
                let (is_present, is_live) = (copy.filter.contains(&Key::integer(id)), live.contains(&id));
                let is_correct = if kind == FilterKind::Exact { is_present == is_live } else { is_present || !is_live };
                prop_assert!(is_correct, "{kind:?}, {id}");
            }
        }
    }

    #[test]
    fn snapshot_decodes_identically_for_any_chunking(lengths in prop::collection::vec(0..50_usize, 0..40)) {
        for kind in FilterKind::ALL {
            let bytes = build_snapshot(kind, 100, 1..=100).encode();
            let (mut decoder, mut rest) = (Decoder::default(), bytes.as_slice());
            for length in lengths.iter().copied().chain([usize::MAX]) {
                let chunk = rest.split_off(..length.min(rest.len())).unwrap();
                decoder.extend(chunk.len(), |buffer| buffer.copy_from_slice(chunk)).unwrap();
            }
            prop_assert_eq!(decoder.get_received_bytes(), bytes.len() as u64);
            prop_assert_eq!(decoder.finish().unwrap().encode(), bytes);
        }
    }
}

#[test]
fn parts_end_at_the_same_offsets_wherever_they_start() {
    let parts = [0, 100, 65_536, 100_000, 524_288, 600_000, usize::MAX]
        .map(|offset| get_snapshot_part_range(offset, 600_000));
    let expected = [0..65_536, 100..65_536, 65_536..524_288, 100_000..524_288, 524_288..600_000].map(Some);
    assert_eq!(parts.split_at(5), (&expected[..], &[None, None][..]));
}

#[test]
fn full_filter_stays_within_its_error_rate() {
    for (kind, max_rate) in
        [(FilterKind::Bloom, 0.0001), (FilterKind::Cuckoo, 0.015), (FilterKind::Exact, 0.0)]
    {
        let filter = build_snapshot(kind, 104_000, 1..=104_000).filter;
        let false_positives =
            (1_000_001..=2_000_000).filter(|id| filter.contains(&Key::integer(*id))).count();
        assert!(false_positives as f64 / 1e6 <= max_rate, "{kind:?}: {false_positives} per million");
    }
}

#[test]
fn exact_set_distinguishes_boundary_values() {
    let mut filter = Filter::new(FilterKind::Exact, 0, 0.0);
    filter.insert(&Key::integer(u64::MAX));
    assert!(filter.contains(&Key::integer(u64::MAX)));
    assert!(!filter.contains(&Key::integer(u64::MAX - 1)) && !filter.contains(&Key::integer(u32::MAX)));
}

#[test]
fn version_1_snapshots_still_decode() {
    for kind in FilterKind::ALL {
        let stored = Snapshot::decode(read_fixture(&format!("snapshot-v1-{}.bin", kind.name()))).unwrap();
        assert_eq!((stored.position, stored.filter.get_kind()), (POSITION, kind));
        assert!((1..=100).all(|id| stored.filter.contains(&Key::integer(id))));
        assert!(!stored.filter.contains(&Key::integer(101)));
    }
}

#[test]
fn corrupt_or_newer_snapshot_is_rejected() {
    let valid = build_snapshot(FilterKind::Bloom, 100, 1..=100).encode();
    for offset in 0..valid.len() {
        let mut flipped = valid.clone();
        flipped[offset] ^= 1;
        assert!(Snapshot::decode(flipped).is_err(), "bit flip at {offset}");
        assert!(Snapshot::decode(valid[..offset].to_vec()).is_err(), "truncation at {offset}");
    }
    let mut newer = valid;
    newer[8] = 3;
    let first_chunk_result = Decoder::default().extend(50, |buffer| buffer.copy_from_slice(&newer[..50]));
    assert_eq!(first_chunk_result, Err(FormatError::Version(3)));
    assert_eq!(Snapshot::decode(newer).unwrap_err(), FormatError::Version(3));
}

#[test]
fn a_snapshot_of_version_2_folds_as_its_column_did() {
    // A table of `José`, `Straße` and `bob ` under latin1_german2_ci.
    let bytes = read_fixture("snapshot-v2-folding.bin");
    let stored = Snapshot::decode(bytes.clone()).unwrap();
    let may_contain = |text| stored.may_contain(&Key::text(text, false));
    assert!(["JOSÉ", "jose", "strasse", "bob", "BOB  "].into_iter().all(may_contain));
    assert!(!["josa", "strase", " bob"].into_iter().any(may_contain));
    assert_eq!(stored.encode(), bytes);
}
