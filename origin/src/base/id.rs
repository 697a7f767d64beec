//! Random and content-derived [`Id`]s.

use nullgate_shared::journal::Id;
use serde::Serialize;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

/// Returns an id from the operating system's randomness, so that origins that start together don't collide.
pub fn generate_random() -> Id {
    Id(xxh3_64(Uuid::new_v4().as_bytes()))
}

/// Hashes the JSON of `value`, so an equal value has the same id on every machine.
pub fn compute_fingerprint(value: &impl Serialize) -> Id {
    Id(xxh3_64(&serde_json::to_vec(value).expect("fingerprinted types have text keys only")))
}
