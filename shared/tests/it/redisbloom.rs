//! Tests the dump parsers against responses recorded from RedisBloom.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nullgate_shared::filter::{Filter, FilterKind};
use nullgate_shared::key::Key;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Recording {
    added_integers: (u64, u64),
    added_texts: Vec<String>,
    deleted_integers: Option<(u64, u64)>,
    probed_integers: (u64, u64),
    probes_answered_yes: Vec<u64>,
    scandump: Vec<Chunk>,
}

#[derive(Deserialize)]
struct Chunk {
    base64: String,
}

pub const RECORDINGS: [(&str, FilterKind); 5] = [
    ("bloom-one-layer", FilterKind::Bloom),
    ("bloom-nonscaling", FilterKind::Bloom),
    ("bloom-grown", FilterKind::Bloom),
    ("cuckoo", FilterKind::Cuckoo),
    ("cuckoo-grown", FilterKind::Cuckoo),
];

pub fn read_fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

impl Recording {
    pub fn load(name: &str) -> Self {
        serde_json::from_slice(&read_fixture(&format!("{name}.json"))).unwrap()
    }

    pub fn decode_dump(&self) -> Vec<u8> {
        self.scandump.iter().flat_map(|chunk| BASE64_STANDARD.decode(&chunk.base64).unwrap()).collect()
    }

    fn list_members(&self) -> impl Iterator<Item = Key> {
        let first = self.deleted_integers.map_or(self.added_integers.0, |(_, last)| last + 1);
        (first..=self.added_integers.1)
            .map(Key::integer)
            .chain(self.added_texts.iter().map(|text| Key::text(text, false)))
    }
}

#[test]
fn parsed_filters_match_redisbloom_results() {
    for (name, kind) in RECORDINGS {
        let recording = Recording::load(name);
        let filter = Filter::from_dump(kind, recording.decode_dump()).unwrap();
        assert!(recording.list_members().all(|key| filter.contains(&key)), "{name}");
        let (first, last) = recording.probed_integers;
        let positives: Vec<_> = (first..=last).filter(|id| filter.contains(&Key::integer(*id))).collect();
        assert_eq!(positives, recording.probes_answered_yes, "{name}");
    }
}

#[test]
fn built_bloom_filter_is_byte_identical_to_redisbloom() {
    let recording = Recording::load("bloom-one-layer");
    let mut filter = Filter::new(FilterKind::Bloom, 2_000, 0.0001);
    recording.list_members().for_each(|key| filter.insert(&key));
    let module = Filter::from_dump(FilterKind::Bloom, recording.decode_dump()).unwrap();
    assert!(filter.split_dump()[1] == module.split_dump()[1]);
}

#[test]
fn dump_with_an_unsupported_hash_or_modulus_is_rejected() {
    const OPTIONS: usize = 12;
    const POWER_OF_TWO: usize = 72;
    for offset in [OPTIONS, POWER_OF_TWO] {
        let mut dump = Recording::load("bloom-one-layer").decode_dump();
        dump[offset] = 1;
        assert!(Filter::from_dump(FilterKind::Bloom, dump).is_err());
    }
}
