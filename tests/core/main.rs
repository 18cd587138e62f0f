//! The Rust core against `sha2`, through every kernel that this CPU can run.

mod engine;
mod kernels;
mod lanes;

use lanes::pattern;

fn sha256(bytes: &[u8]) -> [u8; 32] {
    <sha2::Sha256 as sha2::Digest>::digest(bytes).into()
}

fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(256);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
mod values;
