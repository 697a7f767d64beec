//! The compact filters that the edge receives.

use nullgate_shared::filter::{CompactBuilder, DigestKind, Filter, FilterKind};
use nullgate_shared::journal::{Change, Delta, Id, Position};
use nullgate_shared::key::Key;
use nullgate_shared::replica::{FilterReplica, JournalGap};
use nullgate_shared::snapshot::Snapshot;

use crate::filters::build_snapshot;
use crate::redisbloom::read_fixture;

pub fn build_compact_snapshot(
    expected: u64,
    are_integers: bool,
    keys: impl Iterator<Item = Key>,
) -> (Snapshot, u64) {
    let mut builder = CompactBuilder::new(expected, are_integers);
    for page in keys.collect::<Vec<_>>().chunks(10_000) {
        builder.extend(page);
    }
    let (filter, capacity) = builder.finish();
    (Snapshot::new(Position::start(Id(1)), filter, &Default::default()), capacity)
}

fn build_key(number: u64) -> Key {
    Key::text(&format!("key-{number}"), false)
}

fn measure_false_positive_rate(filter: &Filter) -> f64 {
    (1 << 40..).take(200_000).filter(|number| filter.contains(&build_key(*number))).count() as f64 / 200_000.0
}

#[test]
fn filter_is_sized_regardless_of_the_estimate_and_has_1_percent_false_positives_when_full() {
    for expected in [800_000, 1_300_000] {
        let (mut snapshot, capacity) = build_compact_snapshot(expected, false, (0..1_000_000).map(build_key));
        assert_eq!((snapshot.encode().len() / 1_000, capacity), (1_350, 1_125_000));
        for number in 1_000_000..capacity {
            snapshot.filter.insert(&build_key(number));
        }
        let filter = Snapshot::decode(snapshot.encode()).unwrap().filter;
        assert!((0..capacity).all(|number| filter.contains(&build_key(number))));
        assert!(measure_false_positive_rate(&filter) < 0.0105);
    }
}

#[test]
fn table_over_the_budget_gets_a_size_capped_filter_without_false_negatives() {
    let (snapshot, _) = build_compact_snapshot(100_000_000, false, (0..4_300_000).map(build_key));
    assert_eq!(snapshot.get_footprint() / 1_000, 36_000);
    assert!((0..4_300_000).step_by(7).all(|number| snapshot.may_contain(&build_key(number))));
}

#[test]
fn only_dense_integers_become_an_exact_set() {
    let build_kind = |are_integers, count: u64, step: u64| {
        build_compact_snapshot(count, are_integers, (0..count).map(|index| Key::integer(index * step)))
            .0
            .filter
            .get_kind()
    };
    assert_eq!([build_kind(true, 3, 1), build_kind(true, 500_000, 3)], [FilterKind::Exact; 2]);
    let others = [
        build_kind(false, 500, 1),
        build_kind(true, 0, 1),
        build_kind(true, 3, 1 << 40),
        build_kind(true, 500_000, 100),
    ];
    assert_eq!(others, [FilterKind::Bloom; 4]);
}

#[test]
fn ascii_filter_has_a_reduced_folding_and_finds_every_equivalent_key() {
    let full = Snapshot::decode(read_fixture("snapshot-v2-folding.bin")).unwrap().folding;
    let canonical = |text| full.canonicalize(&Key::text(text, false)).into_owned();
    let (Snapshot { position, filter, .. }, _) =
        build_compact_snapshot(2, false, ["José", "Straße"].map(canonical).into_iter());
    let mut snapshot = Snapshot::new(position, filter, &full);
    assert!(snapshot.folding.get_footprint() < full.get_footprint());
    let may_contain = |snapshot: &Snapshot, text| snapshot.may_contain(&Key::text(text, false));
    assert!(
        may_contain(&snapshot, "JOSÉ ")
            && may_contain(&snapshot, "strasse")
            && !may_contain(&snapshot, "Þor")
    );
    snapshot.filter.insert(&canonical("þor"));
    assert!(may_contain(&snapshot, "Þor") && !may_contain(&snapshot, "josa"));
}

#[test]
fn delta_is_equivalent_to_its_key_changes_and_requires_a_matching_digest_kind() {
    let changes = [Change::Add(Key::integer(500)), Change::Remove(Key::integer(5))];
    let filters = || {
        let small_bloom = build_compact_snapshot(9, false, (1..10).map(Key::integer)).0;
        [
            build_snapshot(FilterKind::Exact, 0, 1..10),
            build_snapshot(FilterKind::Cuckoo, 99, 1..10),
            small_bloom,
        ]
    };
    for (snapshot, mut expected) in filters().into_iter().zip(filters()) {
        let (kind, position) = (snapshot.filter.get_digest_kind().unwrap(), snapshot.position);
        let digests = changes.iter().filter_map(|change| kind.digest_change(change)).collect();
        let (delta, mut replica) =
            (Delta { after: position, end: position, kind, changes: digests }, FilterReplica::from(snapshot));
        assert_eq!(replica.apply_delta(&Delta { kind: DigestKind::Hash, ..delta.clone() }), Err(JournalGap));
        replica.apply_delta(&delta).unwrap();
        for change in &changes {
            expected.filter.apply(change);
        }
        assert_eq!(replica.into_snapshot().unwrap().encode(), expected.encode(), "{kind:?}");
    }
}
