//! Transposes square tiles whose rows are 16 bytes long.
#![allow(unsafe_code)]

use super::Vectors;

pub(super) const ROW: usize = 16;
type Row = [u8; ROW];

/// `SIDE` is the number of elements in a row, and so of rows.
#[inline(always)]
pub(super) fn transposed<const SIDE: usize>(vectors: Vectors, rows: [Row; SIDE]) -> [Row; SIDE] {
    #[cfg(target_arch = "x86_64")]
    if vectors != Vectors::PORTABLE {
        return interleaved(rows);
    }
    let (width, _) = (ROW / SIDE, vectors);
    std::array::from_fn(|row| std::array::from_fn(|byte| rows[byte / width][row * width + byte % width]))
}

/// Interleaving the upper half of the rows with the lower half rotates the bits of each element's
/// position by one. Doing that once for each bit of a row's number swaps rows with columns.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn interleaved<const SIDE: usize>(rows: [Row; SIDE]) -> [Row; SIDE] {
    use std::arch::x86_64::{
        __m128i, _mm_unpackhi_epi8, _mm_unpackhi_epi16, _mm_unpackhi_epi32, _mm_unpackhi_epi64,
        _mm_unpacklo_epi8, _mm_unpacklo_epi16, _mm_unpacklo_epi32, _mm_unpacklo_epi64,
    };
    // SAFETY: every x86-64 CPU has these instructions, and a vector is any 16 bytes.
    unsafe {
        let mut rows = rows.map(|row| std::mem::transmute::<Row, __m128i>(row));
        for _ in 0..SIDE.ilog2() {
            let before = rows;
            for pair in 0..SIDE / 2 {
                let (a, b) = (before[pair], before[pair + SIDE / 2]);
                (rows[2 * pair], rows[2 * pair + 1]) = match SIDE {
                    16 => (_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)),
                    8 => (_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)),
                    4 => (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)),
                    _ => (_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)),
                };
            }
        }
        rows.map(|row| std::mem::transmute::<__m128i, Row>(row))
    }
}
