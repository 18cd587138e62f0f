use std::io::Write;

use proptest::prelude::*;
use rxhash::scheme::{from_hex, hex};
use rxhash::sha256::{self, BLOCK, Digest, Gear, INITIAL, Stream};

use crate::{pattern, seeded, sha256};

/// Writes past the test harness's capture.
fn tell(text: &str) {
    std::io::stderr().write_all(format!("{text}\n").as_bytes()).unwrap();
}

/// Hashes a message in one lane of a gear, with other bytes in the other lanes.
fn in_lane(gear: &Gear, lane: usize, message: &[u8]) -> Digest {
    let mut padded = [message, &[0x80]].concat();
    padded.resize((message.len() + 9).next_multiple_of(BLOCK) - 8, 0);
    padded.extend((8 * message.len() as u64).to_be_bytes());
    let others = pattern(padded.len() + gear.lanes, 0);
    let mut inputs: Vec<_> = others.windows(padded.len()).take(gear.lanes).collect();
    inputs[lane] = &padded;
    let mut states = vec![INITIAL; gear.lanes];
    gear.compress(&mut states, &inputs);
    states[lane].map(u32::to_be_bytes).as_flattened().try_into().unwrap()
}

fn check_every_lane(message: &[u8], digest: &str) {
    for kernel in sha256::available() {
        for gear in kernel.gears() {
            for lane in 0..gear.lanes {
                let found = hex(&in_lane(gear, lane, message));
                assert_eq!(found, digest, "{}, lane {lane} of {}", kernel.name(), gear.lanes);
            }
        }
    }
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

/// The values of one key in one of NIST's CAVP files, if those are beside the checkout.
fn cavp(file: &str, key: &str) -> Option<Vec<String>> {
    let path = format!("{}/../shared/data/nist/{file}.rsp", env!("CARGO_MANIFEST_DIR"));
    let text =
        std::fs::read_to_string(path).inspect_err(|_| tell(&format!("skipped: no {file}.rsp"))).ok()?;
    Some(
        text.lines()
            .filter_map(|line| line.strip_prefix(key)?.strip_prefix(" = "))
            .map(String::from)
            .collect(),
    )
}

#[test]
fn cavp_messages() {
    for file in ["SHA256ShortMsg", "SHA256LongMsg"] {
        let Some(lengths) = cavp(file, "Len") else { return };
        assert!(lengths.len() >= 64);
        for ((bits, text), digest) in
            lengths.iter().zip(cavp(file, "Msg").unwrap()).zip(cavp(file, "MD").unwrap())
        {
            let byte = |at: usize| u8::from_str_radix(&text[2 * at..2 * at + 2], 16).unwrap();
            let message: Vec<_> = (0..bits.parse::<usize>().unwrap() / 8).map(byte).collect();
            check_every_lane(&message, &digest);
        }
    }
}

#[test]
fn cavp_monte_carlo() {
    let Some(seed) = cavp("SHA256Monte", "Seed") else { return };
    let checkpoints = cavp("SHA256Monte", "MD").unwrap();
    assert_eq!(checkpoints.len(), 100);
    for gear in sha256::available().flat_map(sha256::Kernel::gears) {
        let mut last = from_hex(&seed[0]).unwrap();
        for expected in &checkpoints {
            let mut three = [last; 3];
            for round in 0..1000 {
                last = in_lane(gear, round % gear.lanes, three.as_flattened());
                three = [three[1], three[2], last];
            }
            assert_eq!(&hex(&last), expected);
        }
    }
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
