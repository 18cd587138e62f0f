//! The Rust core against `sha2` and NIST's vectors, through every kernel that this CPU can run.

mod engine;
mod kernels;

/// Bytes that cycle mod 251, so that exchanged blocks show.
fn pattern(len: usize, start: usize) -> Vec<u8> {
    (start..start + len).map(|at| (at % 251) as u8).collect()
}

fn sha256(bytes: &[u8]) -> [u8; 32] {
    <sha2::Sha256 as sha2::Digest>::digest(bytes).into()
}

fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(256);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
