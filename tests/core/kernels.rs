use std::io::Write;

use proptest::prelude::*;
use rxhash::sha256::{self, Stream};

use crate::lanes::check_every_lane;
use crate::{pattern, seeded, sha256};

/// Writes past the test harness's capture.
fn tell(text: &str) {
    std::io::stderr().write_all(format!("{text}\n").as_bytes()).unwrap();
}

#[test]
fn the_standards_examples() {
    tell(&format!(
        "kernels under test: {:?}",
        sha256::available().map(sha256::Kernel::name).collect::<Vec<_>>()
    ));
    check_every_lane(b"", "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    check_every_lane(b"abc", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    check_every_lane(
        &vec![b'a'; 1_000_000],
        "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0",
    );
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn streams_that_pause_anywhere(parts in prop::collection::vec((0..400usize, 0..400usize), 1..40)) {
        let messages: Vec<_> = parts.iter().enumerate().map(|(n, (a, b))| pattern(a + b, n)).collect();
        for kernel in sha256::available() {
            let mut streams = vec![Stream::default(); parts.len()];
            let halves = || messages.iter().zip(&parts).map(|(message, (cut, _))| message.split_at(*cut));
            sha256::absorb(kernel, streams.iter_mut().zip(halves().map(|half| half.0)));
            sha256::absorb(kernel, streams.iter_mut().zip(halves().map(|half| half.1)));
            let mut digests = vec![[0; 32]; parts.len()];
            sha256::finish(kernel, &streams, &mut digests);
            prop_assert_eq!(digests, messages.iter().map(|message| sha256(message)).collect::<Vec<_>>());
        }
    }
}
