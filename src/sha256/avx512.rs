//! Sixteen lanes of AVX-512, or eight.
#![allow(unsafe_code)]

use std::arch::asm;
#[allow(clippy::wildcard_imports)]
use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx2::Avx2;
use super::wide::{self, Vectors};
use super::{BLOCK, Gear, State};

pub(super) fn gear(cost: f64) -> Option<Gear> {
    let supported = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
    supported.then_some(Gear {
        lanes: 16,
        cost,
        // SAFETY: the gear is handed out only where the CPU has these features.
        run: |states, inputs| unsafe { compress(states, inputs) },
    })
}

/// Eight lanes, for CPUs where SHA-NI can't take the few streams that would leave sixteen idle. It
/// is AVX2's code, to which the compiler adds the rotations and three-input logic of AVX-512.
pub(super) fn half_gear() -> Option<Gear> {
    let supported = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vl");
    supported.then_some(Gear {
        lanes: 8,
        cost: 1.5,
        // SAFETY: the gear is handed out only where the CPU has these features.
        run: |states, inputs| unsafe { compress_half(states, inputs) },
    })
}

#[target_feature(enable = "avx512f,avx512vl")]
fn compress_half(states: &mut [State], inputs: &[&[u8]]) {
    wide::compress(Avx2::new(), states, inputs);
}

#[target_feature(enable = "avx512f,avx512bw")]
fn compress(states: &mut [State], inputs: &[&[u8]]) {
    wide::compress(Avx512, states, inputs);
}

/// Made only by `compress`, which runs only where the CPU has AVX-512.
#[derive(Clone, Copy)]
struct Avx512;

/// Defines methods whose bodies need the instruction set, and nothing else, to be sound.
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: `self` proves that the CPU has the instructions. The bodies read no memory
            // but their arguments, and transmute only between plain integers of one size.
            unsafe { $body }
        }
    )*};
}
pub(super) use methods;

#[target_feature(enable = "avx512f")]
#[inline]
fn opaque(mut vector: __m512i) -> __m512i {
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(zmm_reg) vector, options(pure, nomem, nostack, preserves_flags)) };
    vector
}

impl Vectors<16> for Avx512 {
    type V = __m512i;

    methods! {
        fn pack(words: [u32; 16]) -> __m512i { transmute::<[u32; 16], __m512i>(words) }
        fn unpack(vector: __m512i) -> [u32; 16] { transmute::<__m512i, [u32; 16]>(vector) }
        fn add(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn add_first(a: __m512i, b: __m512i) -> __m512i { opaque(_mm512_add_epi32(a, b)) }
        fn subtract(a: __m512i, b: __m512i) -> __m512i { opaque(_mm512_sub_epi32(a, b)) }
        fn xor3(a: __m512i, b: __m512i, c: __m512i) -> __m512i { _mm512_ternarylogic_epi32::<0x96>(a, b, c) }
        fn choose(e: __m512i, f: __m512i, g: __m512i) -> __m512i { _mm512_ternarylogic_epi32::<0xca>(e, f, g) }
        fn majority(a: __m512i, b: __m512i, c: __m512i) -> __m512i { _mm512_ternarylogic_epi32::<0xe8>(a, b, c) }
        fn rotate(vector: __m512i, bits: i32) -> __m512i { _mm512_rorv_epi32(vector, _mm512_set1_epi32(bits)) }
        fn shift(vector: __m512i, bits: i32) -> __m512i { _mm512_srlv_epi32(vector, _mm512_set1_epi32(bits)) }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn transpose(blocks: [&[u8; BLOCK]; 16]) -> [__m512i; 16] {
            let byte_swap = _mm512_set4_epi32(0x0c0d_0e0f, 0x0809_0a0b, 0x0405_0607, 0x0001_0203);
            let mut rows = [_mm512_setzero_si512(); 16];
            for (row, block) in rows.iter_mut().zip(blocks) {
                *row = _mm512_shuffle_epi8(_mm512_loadu_si512(block.as_ptr().cast()), byte_swap);
            }
            // Transpose the 4 x 4 words within each 128-bit quarter of four rows...
            for r in rows.as_chunks_mut::<4>().0 {
                let low = [_mm512_unpacklo_epi32(r[0], r[1]), _mm512_unpacklo_epi32(r[2], r[3])];
                let high = [_mm512_unpackhi_epi32(r[0], r[1]), _mm512_unpackhi_epi32(r[2], r[3])];
                r[0] = _mm512_unpacklo_epi64(low[0], low[1]);
                r[1] = _mm512_unpackhi_epi64(low[0], low[1]);
                r[2] = _mm512_unpacklo_epi64(high[0], high[1]);
                r[3] = _mm512_unpackhi_epi64(high[0], high[1]);
            }
            // ...and then the 4 x 4 quarters.
            for i in 0..4 {
                let (a, b, c, d) = (rows[i], rows[i + 4], rows[i + 8], rows[i + 12]);
                let even = [_mm512_shuffle_i32x4::<0x88>(a, b), _mm512_shuffle_i32x4::<0x88>(c, d)];
                let odd = [_mm512_shuffle_i32x4::<0xdd>(a, b), _mm512_shuffle_i32x4::<0xdd>(c, d)];
                rows[i] = _mm512_shuffle_i32x4::<0x88>(even[0], even[1]);
                rows[i + 4] = _mm512_shuffle_i32x4::<0x88>(odd[0], odd[1]);
                rows[i + 8] = _mm512_shuffle_i32x4::<0xdd>(even[0], even[1]);
                rows[i + 12] = _mm512_shuffle_i32x4::<0xdd>(odd[0], odd[1]);
            }
            rows
        }
    }
}
