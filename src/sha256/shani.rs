//! The x86 SHA extensions, with several streams interleaved to hide the latency of the rounds.
#![allow(unsafe_code)]

use std::arch::asm;
#[allow(clippy::wildcard_imports)]
use std::arch::x86_64::*;

use super::kernel::measured;
use super::{BLOCK, Gear, K, State};

/// The CPU's vendor and its signature, which holds its family.
pub(super) fn identity() -> ([u8; 12], u32) {
    #[allow(unused_unsafe)] // Newer compilers count `__cpuid` as safe.
    // SAFETY: every x86-64 CPU has these two CPUID leaves.
    let (names, version) = unsafe { (__cpuid(0), __cpuid(1)) };
    let words = [names.ebx, names.edx, names.ecx].map(u32::to_le_bytes);
    (std::array::from_fn(|at| words[at / 4][at % 4]), version.eax)
}

pub(super) fn gears() -> Option<Vec<Gear>> {
    let supported = is_x86_feature_detected!("sha") && is_x86_feature_detected!("sse4.1");
    supported.then(|| measured([gear::<1>(), gear::<2>(), gear::<4>()]))
}

fn gear<const LANES: usize>() -> Gear {
    Gear {
        lanes: LANES,
        cost: 1.0,
        // SAFETY: `gears` makes gears only where the CPU has these features.
        run: |states, inputs| unsafe { compress::<LANES>(states, inputs) },
    }
}

#[target_feature(enable = "sha,sse4.1")]
fn load(bytes: &[u8; 16]) -> __m128i {
    // SAFETY: the reference covers 16 bytes, and the load needs no alignment.
    unsafe { bytes.as_ptr().cast::<__m128i>().read_unaligned() }
}

/// Four rounds of one lane. They are one block of assembly because the compiler would otherwise
/// scatter a lane's two `sha256rnds2` among those of other lanes, which costs a third of the speed.
#[target_feature(enable = "sha,sse4.1")]
#[inline]
fn four_rounds([abef, cdgh]: &mut [__m128i; 2], words: __m128i, quad: usize) {
    let constants = &K.0[4 * quad..4 * quad + 4];
    // SAFETY: the CPU has the SHA extensions. The only memory read is `constants`, which is 16
    // bytes long and 16-byte aligned.
    unsafe {
        asm!(
            "paddd xmm0, [{constants}]",
            "sha256rnds2 {cdgh}, {abef}",
            "pshufd xmm0, xmm0, 0x0e",
            "sha256rnds2 {abef}, {cdgh}",
            constants = in(reg) constants.as_ptr(),
            abef = inout(xmm_reg) *abef,
            cdgh = inout(xmm_reg) *cdgh,
            inout("xmm0") words => _,
            options(nostack, readonly, preserves_flags),
        );
    }
}

#[target_feature(enable = "sha,sse4.1")]
fn compress<const LANES: usize>(states: &mut [State], inputs: &[&[u8]]) {
    let byte_swap = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    let count = inputs[0].len() / BLOCK;
    let blocks: [&[[u8; BLOCK]]; LANES] = std::array::from_fn(|lane| &inputs[lane].as_chunks().0[..count]);
    let mut working = [[_mm_setzero_si128(); 2]; LANES];
    for (pair, state) in working.iter_mut().zip(&*states) {
        let s = state.map(u32::cast_signed);
        *pair = [_mm_set_epi32(s[0], s[1], s[4], s[5]), _mm_set_epi32(s[2], s[3], s[6], s[7])];
    }
    for index in 0..count {
        let before = working;
        let mut schedule = [[_mm_setzero_si128(); 4]; LANES];
        macro_rules! quads {
            ($($quad:literal)*) => {$(
                for lane in 0..LANES {
                    let w = &mut schedule[lane];
                    let [now, next, third, last] = [0, 1, 2, 3].map(|ahead| ($quad + ahead) % 4);
                    w[now] = if $quad < 4 {
                        _mm_shuffle_epi8(load(&blocks[lane][index].as_chunks().0[now]), byte_swap)
                    } else {
                        let early = _mm_sha256msg1_epu32(w[now], w[next]);
                        let late = _mm_alignr_epi8::<4>(w[last], w[third]);
                        _mm_sha256msg2_epu32(_mm_add_epi32(early, late), w[last])
                    };
                    four_rounds(&mut working[lane], w[now], $quad);
                }
            )*};
        }
        quads!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        for (pair, before) in working.iter_mut().zip(before) {
            *pair = [_mm_add_epi32(pair[0], before[0]), _mm_add_epi32(pair[1], before[1])];
        }
    }
    for (state, pair) in states.iter_mut().zip(working) {
        // SAFETY: both types are 32 bytes of plain integers.
        let s: State = unsafe { std::mem::transmute(pair) };
        *state = [s[3], s[2], s[7], s[6], s[1], s[0], s[5], s[4]];
    }
}
