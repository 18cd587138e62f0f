//! Runs one message through a chosen lane of a kernel. Both test programs use it.

use rxhash::scheme::hex;
use rxhash::sha256::{self, BLOCK, Digest, Gear, INITIAL};

/// Bytes that cycle mod 251, so that exchanged blocks show.
pub fn pattern(len: usize, start: usize) -> Vec<u8> {
    (start..start + len).map(|at| (at % 251) as u8).collect()
}

/// Hashes a message in one lane of a gear, with other bytes in the other lanes.
pub fn in_lane(gear: &Gear, lane: usize, message: &[u8]) -> Digest {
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

pub fn check_every_lane(message: &[u8], digest: &str) {
    for kernel in sha256::available() {
        for gear in kernel.gears() {
            for lane in 0..gear.lanes {
                let found = hex(&in_lane(gear, lane, message));
                assert_eq!(found, digest, "{}, lane {lane} of {}", kernel.name(), gear.lanes);
            }
        }
    }
}
