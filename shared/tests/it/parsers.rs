//! Fuzzing by mutation of real inputs. Each parser must reject its input or return a working value, using
//! memory proportional to the input's size and not to the sizes in its header.

use nullgate_shared::filter::{Filter, FilterKind};
use nullgate_shared::journal::{Change, Entry, Id};
use nullgate_shared::key::{Key, KeyKind, KeyRule};
use nullgate_shared::replica::FilterReplica;
use nullgate_shared::snapshot::Snapshot;
use nullgate_shared::target::Target;
use proptest::prelude::*;
use proptest::sample::Index;
use xxhash_rust::xxh3::xxh3_64;

use crate::compact::build_compact_snapshot;
use crate::filters::build_snapshot;
use crate::redisbloom::{RECORDINGS, Recording, read_fixture};

/// Roaring sizes its index by a count that it has checked against 65,536 containers.
const FIXED_ALLOWANCE: u64 = 4 << 20;

/// Integers to write over the input, mostly within its header, and where to truncate it.
type Mutation = (Vec<(Index, bool, u64, usize)>, Option<Index>);

fn generate_mutation() -> impl Strategy<Value = Mutation> {
    let word = prop_oneof![any::<u64>(), 0..300_u64, (0..64_u32).prop_map(|bit| 1 << bit), Just(u64::MAX)];
    let overwrite =
        (any::<Index>(), prop::bool::weighted(0.8), word, prop::sample::select(&[1, 2, 4, 8][..]));
    (prop::collection::vec(overwrite, 0..4), prop::option::weighted(0.2, any::<Index>()))
}

fn apply_mutation(mut bytes: Vec<u8>, (overwrites, truncate_at): &Mutation) -> Vec<u8> {
    for (position, in_header, word, width) in overwrites {
        let offset = position.index(if *in_header { bytes.len().min(120) } else { bytes.len() });
        bytes[offset..].iter_mut().zip(&word.to_le_bytes()[..*width]).for_each(|(byte, new)| *byte = *new);
    }
    bytes.truncate(truncate_at.map_or(usize::MAX, |truncate_at| truncate_at.index(bytes.len())));
    bytes
}

/// Whatever a reader accepts must behave as a filter.
fn read_within_bounds(bytes: Vec<u8>, read: impl FnOnce(Vec<u8>) -> Option<Filter>) {
    let (size, mut filter) = (bytes.len() as u64, None);
    let peak = allocation_counter::measure(|| filter = read(bytes)).bytes_max;
    assert!(peak <= FIXED_ALLOWANCE + 64 * size, "{peak} bytes for an input of {size}");
    if let Some(mut filter) = filter {
        for key in (0..20).map(Key::integer) {
            filter.apply(&Change::Remove(key.clone()));
            filter.insert(&key);
            assert!(filter.contains(&key));
        }
        Snapshot { filter, ..build_snapshot(FilterKind::Exact, 0, []) }.encode();
    }
}

fn build_sample(kind: FilterKind) -> Snapshot {
    build_snapshot(kind, 500, (0..300).chain((1..40).map(|step| step * 70_001)).chain([-1, 1 << 40]))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: crate::build_seeded_config().cases.max(3_000), ..crate::build_seeded_config() })]

    #[test]
    fn corrupt_dump_is_rejected_or_usable(recording in 0..RECORDINGS.len(), mutation in generate_mutation()) {
        static DUMPS: std::sync::LazyLock<[Vec<u8>; 5]> = std::sync::LazyLock::new(|| RECORDINGS.map(|(name, _)| Recording::load(name).decode_dump()));
        read_within_bounds(apply_mutation(DUMPS[recording].clone(), &mutation), |dump| Filter::from_dump(RECORDINGS[recording].1, dump).ok());
    }

    /// The checksum is recomputed, or it would reject every input before the parser runs.
    #[test]
    fn forged_snapshot_is_rejected_or_usable(kind in prop::option::weighted(0.75, prop::sample::select(&FilterKind::ALL[..])), mutation in generate_mutation()) {
        let small_bloom = || build_compact_snapshot(9, false, (0..9).map(Key::integer)).0;
        let mut bytes = kind.map_or_else(small_bloom, build_sample).encode();
        bytes.truncate(bytes.len() - 8);
        let mut forged = apply_mutation(bytes, &mutation);
        forged.extend(xxh3_64(&forged).to_le_bytes());
        read_within_bounds(forged, |bytes| Some(Snapshot::decode(bytes).ok()?.filter));
    }

    #[test]
    fn forged_folding_is_rejected_or_usable(mutation in generate_mutation(), key in ".{0,9}") {
        let stored = Snapshot::decode(read_fixture("snapshot-v2-folding.bin")).unwrap();
        let (encoded, folding) = (stored.encode(), stored.folding.encode());
        let mut forged = encoded[..encoded.len() - folding.len() - 12].to_vec();
        let folding = apply_mutation(folding, &mutation);
        forged.extend(folding.iter().chain(&(folding.len() as u32).to_le_bytes()));
        forged.extend(xxh3_64(&forged).to_le_bytes());
        if let Ok(mut snapshot) = Snapshot::decode(forged) {
            let key = Key::text(&key, false);
            snapshot.filter.insert(&snapshot.folding.canonicalize(&key));
            prop_assert!(snapshot.may_contain(&key));
        }
    }

    #[test]
    fn corrupt_journal_entry_is_rejected_or_applied(kind in prop::sample::select(&FilterKind::ALL[..]), mutation in generate_mutation()) {
        let snapshot = build_sample(kind);
        let changes = vec![Change::Add(Key::integer(u64::MAX)), Change::Remove(Key::integer(5)), Change::Add(Key::text("naïve", false))];
        let entry = serde_json::to_vec(&Entry { after: snapshot.position, id: Id(1), changes }).unwrap();
        read_within_bounds(apply_mutation(entry, &mutation), |bytes| {
            let mut replica = FilterReplica::from(snapshot);
            replica.apply(&serde_json::from_slice(&bytes).ok()?).ok()?;
            Some(replica.into_snapshot()?.filter)
        });
    }

    #[test]
    fn an_accepted_key_is_already_canonical(target in r"/u(/|\?keys=)([-0-9aAé,+]|%[0-9a-fA-F]{0,2}){0,8}") {
        for kind in [KeyKind::Integer { min: -99, max: 99 }, KeyKind::Text { max_chars: 5, fold_case: true }] {
            let rule = KeyRule::from(kind);
            for key in Target::parse(&target).and_then(|target| target.parse_keys(&rule)).iter().flat_map(|keys| keys.get_candidates()) {
                prop_assert_eq!(&rule.parse(&[key.as_str()]).unwrap(), key);
                prop_assert!(matches!(kind, KeyKind::Text { .. }) || *key == Key::integer(key.as_integer().unwrap()), "{key}");
            }
        }
    }
}
