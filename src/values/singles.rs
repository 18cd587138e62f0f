//! Measures a chunk of values in float32, which fills a vector with twice as many as float64 does.
//!
//! No float32 sum takes more than `TERMS` squares before it moves to float64, which keeps its
//! relative error below 1e-6. A chunk that float32 can't measure so well is left to float64.

use super::decode::CHUNK;

const LANES: usize = 16;
const TERMS: usize = 8;
/// If the largest magnitude is at least this, the squares that underflow are too small to matter.
const TINY: f32 = 1e-14;

pub(super) struct Sizes {
    pub largest: f32,
    pub squares: f64,
}

/// None if a value is not finite, or the squares overflow or underflow.
#[inline(always)]
pub(super) fn sizes(values: &[f32; CHUNK]) -> Option<Sizes> {
    // Magnitudes are ordered as their bits are, and the compiler may regroup a maximum of integers.
    let largest = f32::from_bits(values.iter().fold(0, |most, value| value.abs().to_bits().max(most)));
    let mut totals = [0.0; LANES];
    for group in values.as_chunks::<{ LANES * TERMS }>().0 {
        let mut squares = [0.0; LANES];
        for row in group.as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                squares[lane] += row[lane] * row[lane];
            }
        }
        for lane in 0..LANES {
            totals[lane] += f64::from(squares[lane]);
        }
    }
    let squares: f64 = totals.iter().sum();
    (squares.is_finite() && (largest == 0.0 || largest >= TINY)).then_some(Sizes { largest, squares })
}
