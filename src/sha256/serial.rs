//! One stream on an x86 CPU without the SHA extensions, where `sha2` has half of OpenSSL's speed.
//!
//! A block's message schedule does not depend on the state. So AVX2 works out the schedules of
//! eight blocks at once, and only the rounds are left to the scalar units.
#![allow(unsafe_code)]

use std::arch::asm;

use super::avx2::Avx2;
use super::wide::{Vectors, next_word};
use super::{BLOCK, Gear, K, State};

const BLOCKS: usize = 8;

/// For each round and block, the word of the schedule plus the round's constant.
#[repr(align(64))]
struct Schedules([[u32; BLOCKS]; 64]);

pub(super) fn gear() -> Option<Gear> {
    let supported = is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2");
    supported.then_some(Gear {
        lanes: 1,
        cost: 1.0,
        // SAFETY: the gear is handed out only where the CPU has these features.
        run: |states, inputs| unsafe { compress(&mut states[0], inputs[0]) },
    })
}

#[target_feature(enable = "avx2,bmi1,bmi2")]
fn compress(state: &mut State, input: &[u8]) {
    let (s, mut schedules) = (Avx2::new(), Schedules([[0; BLOCKS]; 64]));
    for blocks in input.as_chunks::<BLOCK>().0.chunks(BLOCKS) {
        let mut w = s.transpose(std::array::from_fn(|lane| blocks.get(lane).unwrap_or(&blocks[0])));
        for (quarter, rows) in schedules.0.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            macro_rules! words {
                ($($t:literal)*) => {$(
                    if quarter > 0 {
                        w[$t] = next_word(s, &w, $t);
                    }
                    rows[$t] = s.unpack(s.add(w[$t], s.pack([K.0[16 * quarter + $t]; BLOCKS])));
                )*};
            }
            words!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        }
        for block in 0..blocks.len() {
            rounds(state, &schedules, block);
        }
    }
}

/// The rounds are assembly because the compiler's version spills registers and is a quarter slower.
/// The order of the instructions is the fastest that a search found on Skylake.
#[target_feature(enable = "bmi1,bmi2")]
#[allow(clippy::many_single_char_names)] // The names are the standard's.
fn rounds(state: &mut State, schedules: &Schedules, block: usize) {
    let [mut a, mut b, mut c, mut d, mut e, mut f, mut g, mut h] = *state;
    let mut b_xor_c = b ^ c;
    assert!(block < BLOCKS);
    for rows in schedules.0.as_chunks::<16>().0 {
        let words = rows.as_flattened()[block..].as_ptr();
        macro_rules! sixteen {
            ($($row:literal)*) => {$(
                let a_xor_b: u32;
                // SAFETY: the CPU has BMI1 and BMI2. The only memory read is `rows[$row][block]`.
                unsafe {
                    asm!(
                        "andn {next:e}, {e:e}, {g:e}",
                        "add {h:e}, [{words} + {offset}]",
                        "add {h:e}, {next:e}",
                        "mov {next:e}, {f:e}",
                        "rorx {part:e}, {e:e}, 11",
                        "rorx {sum:e}, {e:e}, 6",
                        "and {next:e}, {e:e}",
                        "xor {sum:e}, {part:e}",
                        "rorx {part:e}, {e:e}, 25",
                        "xor {sum:e}, {part:e}",
                        "add {h:e}, {next:e}",
                        "add {h:e}, {sum:e}",
                        "mov {next:e}, {a:e}",
                        "xor {next:e}, {b:e}",
                        "and {majority:e}, {next:e}",
                        "xor {majority:e}, {b:e}",
                        "rorx {sum:e}, {a:e}, 2",
                        "rorx {part:e}, {a:e}, 13",
                        "add {d:e}, {h:e}",
                        "xor {sum:e}, {part:e}",
                        "rorx {part:e}, {a:e}, 22",
                        "xor {sum:e}, {part:e}",
                        "add {h:e}, {majority:e}",
                        "add {h:e}, {sum:e}",
                        words = in(reg) words,
                        offset = const $row * size_of::<[u32; BLOCKS]>(),
                        a = in(reg) a, b = in(reg) b, d = inout(reg) d,
                        e = in(reg) e, f = in(reg) f, g = in(reg) g, h = inout(reg) h,
                        majority = inout(reg) b_xor_c => _,
                        next = out(reg) a_xor_b,
                        sum = out(reg) _, part = out(reg) _,
                        options(pure, nostack, readonly),
                    );
                }
                (h, g, f, e, d, c, b, a, b_xor_c) = (g, f, e, d, c, b, a, h, a_xor_b);
            )*};
        }
        sixteen!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }
    for (total, new) in state.iter_mut().zip([a, b, c, d, e, f, g, h]) {
        *total = total.wrapping_add(new);
    }
}
