//! Eight lanes of AVX2, for CPUs without the SHA extensions.
#![allow(unsafe_code)]

#[allow(clippy::wildcard_imports)]
use std::arch::x86_64::*;
use std::mem::transmute;

use super::avx512::methods;
use super::wide::{self, Vectors};
use super::{BLOCK, Gear, State};

pub(super) fn gear() -> Option<Gear> {
    is_x86_feature_detected!("avx2").then_some(Gear {
        lanes: 8,
        cost: 2.6,
        // SAFETY: the gear is handed out only where the CPU has AVX2.
        run: |states, inputs| unsafe { compress(states, inputs) },
    })
}

#[target_feature(enable = "avx2")]
fn compress(states: &mut [State], inputs: &[&[u8]]) {
    wide::compress(Avx2::new(), states, inputs);
}

#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Avx2 {
    /// Safe code can call this only where it is known that the CPU has AVX2.
    #[target_feature(enable = "avx2")]
    pub(super) fn new() -> Self {
        Self(())
    }
}

impl Vectors<8> for Avx2 {
    type V = __m256i;

    methods! {
        fn pack(words: [u32; 8]) -> __m256i { transmute::<[u32; 8], __m256i>(words) }
        fn unpack(vector: __m256i) -> [u32; 8] { transmute::<__m256i, [u32; 8]>(vector) }
        fn add(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn add_first(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn subtract(a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        fn xor3(a: __m256i, b: __m256i, c: __m256i) -> __m256i { _mm256_xor_si256(_mm256_xor_si256(a, b), c) }
        fn shift(vector: __m256i, bits: i32) -> __m256i { _mm256_srlv_epi32(vector, _mm256_set1_epi32(bits)) }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn choose(e: __m256i, f: __m256i, g: __m256i) -> __m256i {
            _mm256_xor_si256(_mm256_and_si256(_mm256_xor_si256(f, g), e), g)
        }

        fn majority(a: __m256i, b: __m256i, c: __m256i) -> __m256i {
            _mm256_xor_si256(_mm256_and_si256(_mm256_xor_si256(a, b), _mm256_xor_si256(b, c)), b)
        }

        fn rotate(vector: __m256i, bits: i32) -> __m256i {
            let right = _mm256_srlv_epi32(vector, _mm256_set1_epi32(bits));
            _mm256_or_si256(right, _mm256_sllv_epi32(vector, _mm256_set1_epi32(32 - bits)))
        }

        fn transpose(blocks: [&[u8; BLOCK]; 8]) -> [__m256i; 16] {
            let byte_swap = _mm256_broadcastsi128_si256(_mm_set_epi32(0x0c0d_0e0f, 0x0809_0a0b, 0x0405_0607, 0x0001_0203));
            let mut words = [_mm256_setzero_si256(); 16];
            for (quarter, r) in words.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                // Lanes 4 to 7 load straight into the upper halves, which leaves 4 x 4 words to transpose.
                for lane in 0..4 {
                    let (low, high) = (&blocks[lane][16 * quarter..][..16], &blocks[lane + 4][16 * quarter..][..16]);
                    r[lane] = _mm256_shuffle_epi8(_mm256_loadu2_m128i(high.as_ptr().cast(), low.as_ptr().cast()), byte_swap);
                }
                let low = [_mm256_unpacklo_epi32(r[0], r[1]), _mm256_unpacklo_epi32(r[2], r[3])];
                let high = [_mm256_unpackhi_epi32(r[0], r[1]), _mm256_unpackhi_epi32(r[2], r[3])];
                r[0] = _mm256_unpacklo_epi64(low[0], low[1]);
                r[1] = _mm256_unpackhi_epi64(low[0], low[1]);
                r[2] = _mm256_unpacklo_epi64(high[0], high[1]);
                r[3] = _mm256_unpackhi_epi64(high[0], high[1]);
            }
            words
        }
    }
}
