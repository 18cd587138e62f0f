//! Gathers the elements of a strided view, such as a transposed matrix, in row-major order.

use smallvec::SmallVec;

use super::Vectors;
use super::prefetch::prefetch;
use super::transpose::{ROW, transposed};
use crate::{Error, Result};

const CACHE_LINE: usize = 64;

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    /// The bytes from one index to the next, in the storage and in the output.
    step: isize,
    out_step: usize,
}

type Axes = SmallVec<[Axis; 4]>;

/// Where the elements of a view lie in a block of memory.
pub struct Layout {
    first: usize,
    width: usize,
    /// Outermost first. There is at least one, and those that run on into each other are merged.
    axes: Axes,
}

impl Layout {
    /// Each axis is a length and a step in bytes. Fails unless every element lies within `storage` bytes.
    pub fn new(first: usize, axes: &[(usize, isize)], width: usize, storage: usize) -> Result<Self> {
        let reach = |(size, step): &(usize, isize)| (*size as i128 - 1) * *step as i128;
        let low: i128 = axes.iter().map(reach).filter(|reach| *reach < 0).sum();
        let high: i128 = axes.iter().map(reach).filter(|reach| *reach > 0).sum();
        let length = axes.iter().try_fold(width, |length, (size, _)| length.checked_mul(*size));
        if !matches!(width, 1 | 2 | 4 | 8 | 16)
            || length.is_none_or(|length| length == 0)
            || first as i128 + low < 0
            || first as i128 + high + width as i128 > storage as i128
        {
            return Err(Error::Format("a view reaches outside its storage. Make it contiguous.".into()));
        }
        let (mut merged, mut out_step) = (Axes::new(), width);
        for &(size, step) in axes.iter().rev().filter(|(size, _)| *size > 1) {
            match merged.last_mut() {
                Some(inner) if inner.step.checked_mul(inner.size.cast_signed()) == Some(step) => {
                    inner.size *= size;
                }
                _ => merged.push(Axis { size, step, out_step }),
            }
            out_step *= size;
        }
        if merged.is_empty() {
            merged.push(Axis { size: 1, step: 0, out_step });
        }
        merged.reverse();
        Ok(Self { first, width, axes: merged })
    }

    pub fn size(&self) -> u64 {
        (self.axes[0].size * self.axes[0].out_step) as u64
    }

    /// Writes the view's bytes from `offset` on to `out`. Both ends lie between elements.
    pub fn gather(&self, vectors: Vectors, storage: &[u8], offset: usize, out: &mut [u8]) {
        assert!(offset.is_multiple_of(self.width) && out.len().is_multiple_of(self.width));
        assert!((offset + out.len()) as u64 <= self.size());
        let copy = match self.width {
            1 => block::<1, 16>,
            2 => block::<2, 8>,
            4 => block::<4, 4>,
            8 => block::<8, 2>,
            _ => block::<16, 1>,
        };
        range(&self.axes, self.first, offset, out, &mut |axes, at, out| {
            copy(vectors, axes, storage, at, out);
        });
    }
}

fn advanced(at: usize, axis: Axis, count: usize) -> usize {
    at.wrapping_add_signed(axis.step * count.cast_signed())
}

/// Copies a rectangular block, given its axes and where its first element lies.
type CopyBlock<'a> = &'a mut dyn FnMut(&[Axis], usize, &mut [u8]);

/// Cuts a range of the output into a few rectangular blocks.
fn range(axes: &[Axis], at: usize, mut offset: usize, mut out: &mut [u8], copy: CopyBlock) {
    let outer = axes[0];
    while !out.is_empty() {
        let (start, inside) = (advanced(at, outer, offset / outer.out_step), offset % outer.out_step);
        let whole = if inside == 0 { out.len() / outer.out_step } else { 0 };
        let count = if whole > 0 { whole * outer.out_step } else { out.len().min(outer.out_step - inside) };
        let part = out.split_off_mut(..count).expect("the count is within the output");
        if whole > 0 {
            let mut block = Axes::from_slice(axes);
            block[0].size = whole;
            copy(&block, start, part);
        } else {
            range(&axes[1..], start, inside, part, copy);
        }
        offset += count;
    }
}

/// Calls `visit` with the offsets, in the storage and in the output, of every index of `axes`.
fn each_index(axes: &[Axis], at: usize, to: usize, visit: &mut impl FnMut(usize, usize)) {
    let Some((outer, inner)) = axes.split_first() else { return visit(at, to) };
    for index in 0..outer.size {
        each_index(inner, advanced(at, *outer, index), to + index * outer.out_step, visit);
    }
}

fn block<const WIDTH: usize, const SIDE: usize>(
    vectors: Vectors,
    axes: &[Axis],
    storage: &[u8],
    at: usize,
    out: &mut [u8],
) {
    let (&last, outer) = axes.split_last().expect("a layout has an axis");
    let is_dense = |axis: &Axis| axis.step == WIDTH.cast_signed();
    if is_dense(&last) {
        let run = last.size * WIDTH;
        each_index(outer, at, 0, &mut |at, to| out[to..to + run].copy_from_slice(&storage[at..at + run]));
    } else if let Some(dense) = outer.iter().position(is_dense) {
        let mut rest = Axes::from_slice(outer);
        let rows = rest.remove(dense);
        each_index(&rest, at, 0, &mut |at, to| {
            vectors.run(
                #[inline(always)]
                || transpose::<WIDTH, SIDE>(vectors, rows, last, storage, at, &mut out[to..]),
            );
        });
    } else {
        each_index(outer, at, 0, &mut |at, to| {
            let row = out[to..to + last.size * WIDTH].as_chunks_mut::<WIDTH>().0;
            for (column, element) in row.iter_mut().enumerate() {
                element.copy_from_slice(&storage[advanced(at, last, column)..][..WIDTH]);
            }
        });
    }
}

/// Copies a matrix whose columns are contiguous in the storage. It takes a band of columns at a
/// time, so that every cache line is used whole, on the side that is read and on the side that is written.
#[inline(always)]
fn transpose<const WIDTH: usize, const SIDE: usize>(
    vectors: Vectors,
    rows: Axis,
    columns: Axis,
    storage: &[u8],
    at: usize,
    out: &mut [u8],
) {
    let band = CACHE_LINE / WIDTH;
    if rows.size < SIDE || columns.size < SIDE {
        for column in 0..columns.size {
            prefetch(storage, advanced(at, columns, column + band));
            let elements =
                storage[advanced(at, columns, column)..][..rows.size * WIDTH].as_chunks::<WIDTH>().0;
            for (row, element) in elements.iter().enumerate() {
                out[row * rows.out_step + column * WIDTH..][..WIDTH].copy_from_slice(element);
            }
        }
        return;
    }
    for first in (0..columns.size).step_by(band) {
        for row in (0..rows.size).step_by(SIDE) {
            // The last tile of a row or column overlaps the one before it, which does no harm.
            let top = row.min(rows.size - SIDE);
            let starts_a_line = (row * WIDTH).is_multiple_of(CACHE_LINE);
            for column in (first..columns.size.min(first + band)).step_by(SIDE) {
                let left = column.min(columns.size - SIDE);
                let mut tile = [[0; ROW]; SIDE];
                for index in 0..SIDE {
                    let from = advanced(at + top * WIDTH, columns, left + index);
                    if starts_a_line {
                        prefetch(storage, advanced(from, columns, band));
                    }
                    tile[index].copy_from_slice(&storage[from..from + ROW]);
                }
                for (index, line) in transposed(vectors, tile).iter().enumerate() {
                    let to = (top + index) * rows.out_step + left * WIDTH;
                    out[to..to + ROW].copy_from_slice(line);
                }
            }
        }
    }
}
