use std::sync::atomic::{AtomicU64, Ordering};

use proptest::prelude::*;
use rxhash::Error;
use rxhash::engine::{Engine, LEAF, SourceFile, Span};
use rxhash::scheme::{Hasher, Scheme, Tensor};
use rxhash::sha256::{self, Digest};

use crate::{pattern, seeded, sha256};

fn reference(scheme: Scheme, name: &str, bytes: &[u8]) -> Digest {
    match scheme {
        Scheme::Tree => {
            let leaves = bytes.chunks(65_536).flat_map(sha256);
            sha256(&leaves.chain((bytes.len() as u64).to_le_bytes()).collect::<Vec<_>>())
        }
        Scheme::Flat => sha256(bytes),
        Scheme::Strict => {
            sha256(&[format!("{name}torch.uint8({},)", bytes.len()).as_bytes(), bytes].concat())
        }
    }
}

fn hasher(scheme: Scheme, sizes: &[u64]) -> Hasher {
    let tensor = |(n, &nbytes): (usize, &u64)| Tensor {
        name: format!("t{n}"),
        dtype: "U8".into(),
        shape: [nbytes].into_iter().collect(),
        nbytes,
    };
    Hasher::new(scheme, sizes.iter().enumerate().map(tensor).collect(), |_| None).unwrap()
}

fn engine(threads: usize) -> Engine<'static> {
    Engine::new(sha256::chosen().unwrap(), threads, None)
}

fn size() -> impl Strategy<Value = u64> {
    let near = |unit: u64, most: u64| (1..most, 0..3u64).prop_map(move |(count, off)| count * unit + off - 1);
    prop_oneof![4 => 0..200u64, 2 => near(64, 40), 3 => near(LEAF, 5), 1 => near(LEAF, 20), 1 => 0..400_000u64]
}

proptest! {
    #![proptest_config(seeded(24))]

    /// Each tensor comes in two pieces, each from memory or from a file.
    #[test]
    fn every_kernel_and_thread_count(
        tensors in prop::collection::vec((size(), 0..=4u64, any::<[bool; 2]>()), 1..40),
    ) {
        let sizes: Vec<_> = tensors.iter().map(|tensor| tensor.0).collect();
        let data = pattern(sizes.iter().sum::<u64>() as usize, 0);
        let stored = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(stored.path(), &data).unwrap();
        let file = &SourceFile::new(stored.path().into()).unwrap();
        let (mut rounds, mut whole, mut start) = ([vec![], vec![]], vec![], 0);
        for (slot, (size, quarters, in_file)) in tensors.into_iter().enumerate() {
            let cuts = [start, start + size * quarters / 4, start + size];
            for (round, pieces) in rounds.iter_mut().enumerate() {
                let (offset, end) = (cuts[round], cuts[round + 1]);
                let memory = Span::Memory(&data[offset as usize..end as usize]);
                pieces.push((slot, if in_file[round] { Span::File { file, offset, len: end - offset } } else { memory }));
            }
            whole.push(&data[start as usize..cuts[2] as usize]);
            start += size;
        }
        for scheme in Scheme::ALL {
            let expected: Vec<_> = whole.iter().enumerate().map(|(n, bytes)| reference(scheme, &format!("t{n}"), bytes)).collect();
            for kernel in sha256::available() {
                for threads in [1, 2, 7] {
                    let (mut engine, mut hasher) = (Engine::new(kernel, threads, None), hasher(scheme, &sizes));
                    for pieces in &rounds {
                        hasher.update(&mut engine, pieces).unwrap();
                    }
                    prop_assert_eq!(&hasher.finish(&mut engine).unwrap().digests, &expected);
                }
            }
        }
    }
}

#[test]
fn more_tiny_tensors_than_fit_a_batch() {
    let data = pattern(5000, 0);
    let sizes: Vec<_> = (0..4000).map(|n| n % 130).collect();
    let bytes = |slot: usize| &data[slot..][..sizes[slot] as usize];
    for scheme in Scheme::ALL {
        let mut hasher = hasher(scheme, &sizes);
        let pieces: Vec<_> = (0..sizes.len()).map(|slot| (slot, Span::Memory(bytes(slot)))).collect();
        hasher.update(&mut engine(2), &pieces).unwrap();
        for (slot, digest) in hasher.finish(&mut engine(2)).unwrap().digests.iter().enumerate() {
            assert_eq!(*digest, reference(scheme, &format!("t{slot}"), bytes(slot)));
        }
    }
}

#[test]
fn a_tensor_that_falls_short_has_no_digest() {
    let mut hasher = hasher(Scheme::Flat, &[4]);
    hasher.update(&mut engine(1), &[(0, Span::Memory(b"abc"))]).unwrap();
    assert!(matches!(hasher.finish(&mut engine(1)), Err(Error::Format(_))));
}

#[test]
fn a_watcher_cancels_every_thread() {
    let steps = AtomicU64::new(0);
    let mut refuse = |_| false;
    let mut engine = Engine::new(sha256::chosen().unwrap(), 3, Some(&mut refuse));
    let outcome = engine.run(3, u64::MAX, |step| {
        loop {
            steps.fetch_add(1, Ordering::Relaxed);
            step(1)?;
        }
    });
    assert!(matches!(outcome, Err(Error::Cancelled)) && steps.into_inner() > 0);
}
