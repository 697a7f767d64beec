mod compact;
mod filters;
mod limiter;
mod parsers;
mod redisbloom;
mod templates;

use proptest::test_runner::{Config, RngSeed};

/// Generates the same cases on every run. `PROPTEST_CASES` raises their number.
fn build_seeded_config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
