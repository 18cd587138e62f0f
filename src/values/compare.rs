//! How far apart the elements of two tensors are.

use super::Vectors;
use super::decode::{CHUNK, Exact, LANES, Number, TINY};
use super::prefetch::prefetched_chunks;
use super::singles::sizes;

/// The errors cover the elements that are finite on both sides.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub struct Comparison {
    /// Elements of one dtype are compared by their bits, so that -0.0 differs from 0.0.
    pub differing: u64,
    pub new_nan: u64,
    pub new_infinite: u64,
    pub largest: f64,
    /// The first element with the largest error or, where there is no error, the first that differs.
    pub worst: Option<u64>,
    /// The L2 norms of the errors and of the expected values.
    pub error_norm: f64,
    pub norm: f64,
}

impl Comparison {
    /// Adds the comparison of later elements, which start at `first`.
    pub fn add(&mut self, later: Self, first: u64) {
        self.differing += later.differing;
        self.new_nan += later.new_nan;
        self.new_infinite += later.new_infinite;
        if later.largest > self.largest || self.worst.is_none() {
            (self.largest, self.worst) = (later.largest, later.worst.map(|index| first + index));
        }
        self.error_norm = self.error_norm.hypot(later.error_norm);
        self.norm = self.norm.hypot(later.norm);
    }
}

/// A dtype, and elements of it.
type Side<'a> = (Number, &'a [u8]);

/// Takes one element at a time, and so serves every dtype and every value.
fn one_by_one((old_type, old): Side, (new_type, new): Side) -> Comparison {
    let mut found = Comparison::default();
    for (index, (old, new)) in old.chunks(old_type.width).zip(new.chunks(new_type.width)).enumerate() {
        let (before, after) = (old_type.exact(old), new_type.exact(new));
        let is_finite = |value: Exact| !value.is_nan() && !value.is_infinite();
        let (error, size) = if is_finite(before) && is_finite(after) {
            (before.distance(after), before.magnitude())
        } else {
            (0.0, 0.0)
        };
        let differs = if old_type == new_type {
            old != new
        } else {
            error > 0.0 || (before.parts() != after.parts() && !(before.is_nan() && after.is_nan()))
        };
        let is_flipped = before.parts().0 * after.parts().0 < 0.0;
        let one = Comparison {
            differing: differs.into(),
            new_nan: (after.is_nan() && !before.is_nan()).into(),
            new_infinite: (after.is_infinite() && (!before.is_infinite() || is_flipped)).into(),
            largest: error,
            worst: differs.then_some(0),
            error_norm: error,
            norm: size,
        };
        found.add(one, index as u64);
    }
    found
}

/// Counts the elements whose bits differ.
#[inline(always)]
fn count_unequal(width: usize, old: &[u8], new: &[u8]) -> u64 {
    #[inline(always)]
    fn count<const WIDTH: usize>(old: &[u8], new: &[u8]) -> u64 {
        let pairs = old.as_chunks::<WIDTH>().0.iter().zip(new.as_chunks::<WIDTH>().0);
        pairs.map(|(old, new)| u32::from(old != new)).sum::<u32>().into()
    }
    match width {
        1 => count::<1>(old, new),
        2 => count::<2>(old, new),
        4 => count::<4>(old, new),
        _ => count::<8>(old, new),
    }
}

#[inline(always)]
#[allow(clippy::float_cmp)] // Equality is exactly the question here.
fn narrow((old_type, old): Side, (new_type, new): Side) -> Comparison {
    let (mut found, mut before, mut after) = (Comparison::default(), [0.0; CHUNK], [0.0; CHUNK]);
    let chunks = old.chunks(CHUNK * old_type.width).zip(new.chunks(CHUNK * new_type.width));
    for (number, (old, new)) in chunks.enumerate() {
        old_type.decode(old, &mut before);
        new_type.decode(new, &mut after);
        let (mut errors, mut squares, mut largest) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
        for (old, new) in before.as_chunks::<LANES>().0.iter().zip(after.as_chunks::<LANES>().0) {
            for lane in 0..LANES {
                let error = (new[lane] - old[lane]).abs();
                errors[lane] += error * error;
                squares[lane] += old[lane] * old[lane];
                largest[lane] = if error > largest[lane] { error } else { largest[lane] };
            }
        }
        let mut chunk = Comparison {
            differing: if old_type == new_type {
                count_unequal(old_type.width, old, new)
            } else {
                before.iter().zip(&after).map(|(a, b)| u64::from(a != b)).sum()
            },
            largest: largest.into_iter().fold(0.0, f64::max),
            error_norm: errors.iter().sum::<f64>().sqrt(),
            norm: squares.iter().sum::<f64>().sqrt(),
            ..Comparison::default()
        };
        // A sum that is not finite shows a value that is not, or a square that overflows.
        // Those are rare enough for the slow way.
        if !(chunk.error_norm + chunk.norm).is_finite()
            || (0.0 < chunk.largest && chunk.largest < TINY)
            || (chunk.norm < TINY && before.iter().any(|value| *value != 0.0))
            || (chunk.largest == 0.0 && chunk.differing > 0 && found.worst.is_none())
        {
            chunk = one_by_one((old_type, old), (new_type, new));
        } else if chunk.largest > found.largest {
            let is_worst = |(old, new): (&f64, &f64)| (new - old).abs() == chunk.largest;
            chunk.worst = before.iter().zip(&after).position(is_worst).map(|index| index as u64);
        }
        found.add(chunk, (number * CHUNK) as u64);
    }
    found
}

/// Takes the sums in float32. A difference may be rounded there, but rounding keeps the order, so
/// the exact largest error lies in a chunk that has the largest rounded one. Only those are read again,
/// and not even those if nothing was rounded and an earlier chunk has as large an error.
#[inline(always)]
#[allow(clippy::float_cmp)] // Equality is exactly the question here.
fn singles((old_type, old): Side, (new_type, new): Side) -> Comparison {
    let (mut before, mut errors) = ([0.0; CHUNK], [0.0; CHUNK]);
    let chunks = old.chunks(CHUNK * old_type.width).zip(new.chunks(CHUNK * new_type.width));
    let (mut measured, mut largest) = (Vec::with_capacity(chunks.len()), 0.0);
    for (old, new) in
        prefetched_chunks(old, CHUNK * old_type.width).zip(prefetched_chunks(new, CHUNK * new_type.width))
    {
        old_type.decode_singles(old, &mut before);
        new_type.decode_singles(new, &mut errors);
        let mut rounded = 0;
        for (error, before) in errors.iter_mut().zip(&before) {
            let after = std::mem::replace(error, *error - before);
            rounded |= u32::from(after - *error != *before) | u32::from(*error + before != after);
        }
        let differing = if old_type == new_type {
            count_unequal(old_type.width, old, new)
        } else {
            errors.iter().map(|error| u32::from(*error != 0.0)).sum::<u32>().into()
        };
        let both = sizes(&errors).zip(sizes(&before));
        largest = both.as_ref().map_or(largest, |(errors, _)| errors.largest.max(largest));
        measured.push((differing, both, rounded == 0));
    }
    let (mut found, mut error_squares, mut squares) = (Comparison::default(), 0.0, 0.0);
    for (number, ((old, new), (differing, both, is_exact))) in chunks.zip(measured).enumerate() {
        let is_no_worse = is_exact && found.worst.is_some() && found.largest >= f64::from(largest);
        match both {
            Some((errors, before)) if errors.largest < largest || differing == 0 || is_no_worse => {
                found.differing += differing;
                (error_squares, squares) = (error_squares + errors.squares, squares + before.squares);
            }
            _ => found.add(narrow((old_type, old), (new_type, new)), (number * CHUNK) as u64),
        }
    }
    found.error_norm = found.error_norm.hypot(f64::sqrt(error_squares));
    found.norm = found.norm.hypot(f64::sqrt(squares));
    found
}

/// Compares expected elements with as many actual ones.
pub fn compare(vectors: Vectors, expected: Side, actual: Side) -> Comparison {
    assert_eq!(expected.1.len() / expected.0.width, actual.1.len() / actual.0.width);
    if !(expected.0.is_narrow() && actual.0.is_narrow()) {
        return one_by_one(expected, actual);
    }
    vectors.run(
        #[inline(always)]
        || {
            let are_singles = expected.0.is_single() && actual.0.is_single();
            if are_singles { singles(expected, actual) } else { narrow(expected, actual) }
        },
    )
}
