//! Each kernel on the leaves of 64 MiB, on one core, beside the crate `tape-sha256`.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use rxhash::engine::{Engine, LEAF, Span};
use rxhash::sha256::{self, Digest};
use sha2::Digest as _;

fn leaves(criterion: &mut Criterion) {
    let data: Vec<u8> = (0..64usize << 20).map(|at| (at % 251) as u8).collect();
    let leaves: Vec<&[u8]> = data.chunks(LEAF as usize).collect();
    let expected: Vec<Digest> = leaves.iter().map(|leaf| sha2::Sha256::digest(leaf).into()).collect();
    let mut group = criterion.benchmark_group("leaves");
    group.throughput(Throughput::BytesDecimal(data.len() as u64));
    for kernel in sha256::available() {
        let run = || Engine::new(kernel, 1, None).leaves(&[Span::Memory(&data)]).unwrap();
        group.bench_function(kernel.name(), |bencher| bencher.iter(|| assert!(run() == expected)));
    }
    group.bench_function("tape-sha256", |bencher| {
        bencher.iter(|| {
            let mut digests = vec![[0; 32]; leaves.len()];
            tape_sha256::hash_many(&leaves, &mut digests);
            assert!(digests == expected);
        });
    });
}

criterion_group!(benches, leaves);
criterion_main!(benches);
