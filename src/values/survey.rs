//! What one tensor holds: its counts of NaN, infinity and zeros, and the size of its values.

use super::Vectors;
use super::decode::{CHUNK, LANES, Number, TINY};
use super::singles::sizes;

#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub struct Survey {
    pub nan: u64,
    pub infinite: u64,
    /// Of either sign.
    pub zeros: u64,
    /// The largest magnitude and the L2 norm of the finite values.
    pub largest: f64,
    pub norm: f64,
}

impl Survey {
    pub fn add(&mut self, other: Self) {
        self.nan += other.nan;
        self.infinite += other.infinite;
        self.zeros += other.zeros;
        self.largest = self.largest.max(other.largest);
        self.norm = self.norm.hypot(other.norm);
    }
}

#[inline(always)]
fn narrow(dtype: Number, input: &[u8]) -> Survey {
    let (mut found, mut values) = (Survey::default(), [0.0; CHUNK]);
    let (mut squares, mut largest) = ([0.0; LANES], [0.0; LANES]);
    for bytes in input.chunks(CHUNK * dtype.width) {
        dtype.decode(bytes, &mut values);
        let own = &mut values[..bytes.len() / dtype.width];
        found.zeros += own.iter().map(|value| u64::from(*value == 0.0)).sum::<u64>();
        // Values that are not finite are rare, so they are set aside only where there are any.
        if own.iter().fold(false, |any, value| any | !value.is_finite()) {
            for value in own.iter_mut().filter(|value| !value.is_finite()) {
                *(if value.is_nan() { &mut found.nan } else { &mut found.infinite }) += 1;
                *value = 0.0;
            }
        }
        for group in values.as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                let size = group[lane].abs();
                squares[lane] += size * size;
                largest[lane] = if size > largest[lane] { size } else { largest[lane] };
            }
        }
    }
    found.norm = squares.iter().sum::<f64>().sqrt();
    found.largest = largest.into_iter().fold(0.0, f64::max);
    found
}

#[inline(always)]
fn singles(dtype: Number, input: &[u8]) -> Survey {
    let (mut found, mut unusual, mut values) = (Survey::default(), Survey::default(), [0.0; CHUNK]);
    let mut squares = 0.0;
    for bytes in input.chunks(CHUNK * dtype.width) {
        dtype.decode_singles(bytes, &mut values);
        let Some(sizes) = sizes(&values) else {
            unusual.add(narrow(dtype, bytes));
            continue;
        };
        let own = &values[..bytes.len() / dtype.width];
        found.zeros += u64::from(own.iter().map(|value| u32::from(*value == 0.0)).sum::<u32>());
        found.largest = found.largest.max(sizes.largest.into());
        squares += sizes.squares;
    }
    found.norm = squares.sqrt();
    found.add(unusual);
    found
}

pub fn survey(vectors: Vectors, dtype: Number, input: &[u8]) -> Survey {
    if dtype.is_narrow() {
        let found = vectors.run(
            #[inline(always)]
            || if dtype.is_single() { singles(dtype, input) } else { narrow(dtype, input) },
        );
        // Only the squares of float64 values can overflow or underflow.
        if found.norm.is_finite() && (found.largest == 0.0 || found.largest >= TINY) {
            return found;
        }
    }
    let mut found = Survey::default();
    for value in input.chunks(dtype.width).map(|bytes| dtype.exact(bytes)) {
        let (nan, infinite) = (value.is_nan(), value.is_infinite() && !value.is_nan());
        let size = if nan || infinite { 0.0 } else { value.magnitude() };
        let zeros = (size == 0.0 && !nan && !infinite).into();
        found.add(Survey { nan: nan.into(), infinite: infinite.into(), zeros, largest: size, norm: size });
    }
    found
}

/// A run of zero bytes is of interest from this length on.
pub const LONG_RUN: usize = 4096;

/// The long runs of zero bytes, and those at either end. Where there are none, it reads a few bytes of each page.
pub fn zero_runs(bytes: &[u8]) -> Vec<(usize, usize)> {
    let zeros_from = |at: usize| bytes[at..].iter().take_while(|byte| **byte == 0).count();
    let (mut runs, mut done) = (Vec::new(), 0);
    for at in (0..bytes.len()).step_by(LONG_RUN).chain(bytes.len().checked_sub(1)) {
        if at >= done && bytes[at] == 0 {
            let start = at - bytes[..at].iter().rev().take_while(|byte| **byte == 0).count();
            let pages = bytes[at..].chunks_exact(256).take_while(|page| **page == [0; 256]).count();
            done = at + 256 * pages + zeros_from(at + 256 * pages);
            if done - start >= LONG_RUN || start == 0 || done == bytes.len() {
                runs.push((start, done));
            }
        }
    }
    runs
}
