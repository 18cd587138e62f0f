//! Arm's SHA-2 instructions, with several streams interleaved to hide the latency of the rounds.
#![allow(unsafe_code)]

#[allow(clippy::wildcard_imports)]
use std::arch::aarch64::*;

use super::kernel::measured;
use super::{BLOCK, Gear, K, State};

pub(super) fn gears() -> Option<Vec<Gear>> {
    let supported = cfg!(target_endian = "little") && std::arch::is_aarch64_feature_detected!("sha2");
    supported.then(|| measured([gear::<1>(), gear::<2>(), gear::<4>()]))
}

fn gear<const LANES: usize>() -> Gear {
    Gear {
        lanes: LANES,
        cost: 1.0,
        // SAFETY: `gears` makes gears only where the CPU has the SHA-2 instructions.
        run: |states, inputs| unsafe { compress::<LANES>(states, inputs) },
    }
}

#[target_feature(enable = "sha2")]
fn words(four: &[u32; 4]) -> uint32x4_t {
    // SAFETY: the reference covers four words.
    unsafe { vld1q_u32(four.as_ptr()) }
}

#[target_feature(enable = "sha2")]
fn big_endian_words(bytes: &[u8; 16]) -> uint32x4_t {
    // SAFETY: the reference covers 16 bytes, and the load needs no alignment.
    vreinterpretq_u32_u8(vrev32q_u8(unsafe { vld1q_u8(bytes.as_ptr()) }))
}

#[target_feature(enable = "sha2")]
fn compress<const LANES: usize>(states: &mut [State], inputs: &[&[u8]]) {
    let count = inputs[0].len() / BLOCK;
    let blocks: [&[[u8; BLOCK]]; LANES] = std::array::from_fn(|lane| &inputs[lane].as_chunks().0[..count]);
    let mut working = [[vdupq_n_u32(0); 2]; LANES];
    for (pair, state) in working.iter_mut().zip(&*states) {
        let halves = state.as_chunks().0;
        *pair = [words(&halves[0]), words(&halves[1])];
    }
    for index in 0..count {
        let before = working;
        let mut schedule = [[vdupq_n_u32(0); 4]; LANES];
        macro_rules! quads {
            ($($quad:literal)*) => {$(
                let constants = words(&K.0.as_chunks().0[$quad]);
                for lane in 0..LANES {
                    let w = &mut schedule[lane];
                    let [now, next, third, last] = [0, 1, 2, 3].map(|ahead| ($quad + ahead) % 4);
                    w[now] = if $quad < 4 {
                        big_endian_words(&blocks[lane][index].as_chunks().0[now])
                    } else {
                        vsha256su1q_u32(vsha256su0q_u32(w[now], w[next]), w[third], w[last])
                    };
                    let sum = vaddq_u32(w[now], constants);
                    let [abcd, efgh] = working[lane];
                    working[lane] = [vsha256hq_u32(abcd, efgh, sum), vsha256h2q_u32(efgh, abcd, sum)];
                }
            )*};
        }
        quads!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        for (pair, before) in working.iter_mut().zip(before) {
            *pair = [vaddq_u32(pair[0], before[0]), vaddq_u32(pair[1], before[1])];
        }
    }
    for (state, pair) in states.iter_mut().zip(working) {
        // SAFETY: both types are 32 bytes of plain integers.
        *state = unsafe { std::mem::transmute::<[uint32x4_t; 2], State>(pair) };
    }
}
