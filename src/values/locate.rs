//! Where two tensors of one dtype and shape differ. Threads add to one record, whose size has a bound.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// The most marks of an axis. On a longer one, a mark stands for several indices.
const MOST_MARKS: u64 = 1 << 22;
/// The most cells of the map, down and across.
pub const MAP: (u64, u64) = (8, 16);
/// So many elements are first compared as bytes, which passes over most of a tensor with little damage.
const STRETCH: usize = 32;

fn marks(count: u64) -> Vec<AtomicBool> {
    (0..count).map(|_| AtomicBool::new(false)).collect()
}

fn set(mark: &AtomicBool) {
    // A store would take the cache line from the other threads each time.
    if !mark.load(Relaxed) {
        mark.store(true, Relaxed);
    }
}

/// The least and one more than the greatest of some indices.
struct Extent(AtomicU64, AtomicU64);

impl Extent {
    fn new() -> Self {
        Self(u64::MAX.into(), 0.into())
    }

    fn add(&self, first: u64, last: u64) {
        if first < self.0.load(Relaxed) || last >= self.1.load(Relaxed) {
            self.0.fetch_min(first, Relaxed);
            self.1.fetch_max(last + 1, Relaxed);
        }
    }

    fn get(&self) -> (u64, u64) {
        (self.0.load(Relaxed), self.1.load(Relaxed))
    }
}

struct Axis {
    length: u64,
    shift: u32,
    marks: Vec<AtomicBool>,
    extent: Extent,
}

impl Axis {
    fn new(length: u64, most: u64) -> Self {
        let shift = length.div_ceil(most).next_power_of_two().ilog2();
        Self { length, shift, marks: marks(length.div_ceil(1 << shift)), extent: Extent::new() }
    }

    /// The runs of indices at which something differs.
    fn runs(&self) -> Vec<(u64, u64)> {
        let (first, end) = self.extent.get();
        let mut runs: Vec<(u64, u64)> = Vec::new();
        for at in (0..self.marks.len() as u64).filter(|&at| self.marks[at as usize].load(Relaxed)) {
            let (start, stop) = ((at << self.shift).max(first), ((at + 1) << self.shift).min(end));
            match runs.last_mut() {
                Some(last) if last.1 == start => last.1 = stop,
                _ => runs.push((start, stop)),
            }
        }
        runs
    }
}

fn mixed(value: u64) -> u64 {
    let value = (value ^ value >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (value ^ value >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(32)
}

/// Numbers whose sums over many elements no order of the elements, or of their nibbles, can change.
fn weights(element: &[u8]) -> [u64; 2] {
    let of_byte = |byte: &u8| mixed((byte & 15).into()).wrapping_add(mixed((byte >> 4).into()));
    let whole = element.iter().fold(0, |state, &byte| mixed(state ^ u64::from(byte)));
    [whole, element.iter().map(of_byte).fold(0, u64::wrapping_add)]
}

pub struct Locator {
    pub width: usize,
    axes: Vec<Axis>,
    rows: u64,
    cells: Vec<AtomicBool>,
    count: AtomicU64,
    flat: Extent,
    has_nonzero: AtomicBool,
    /// The expected elements' `weights` less the actual ones', if they are wanted.
    balances: Option<[AtomicU64; 2]>,
}

/// What a [`Locator`] has found.
pub struct Location {
    pub count: u64,
    /// From the first element that differs to after the last.
    pub flat: (u64, u64),
    /// For each axis, the runs of indices at which something differs.
    pub runs: Vec<Vec<(u64, u64)>>,
    /// The tensor as a matrix of cells, with a `#` where something differs.
    pub map: Vec<String>,
    /// Whether all the actual elements that differ are zero bytes.
    pub is_zeros: bool,
    /// Whether the two seem to hold the same elements, and the same nibbles. False if that was not asked.
    pub is_balanced: [bool; 2],
}

impl Locator {
    /// The shape has an axis, and none of length 0.
    pub fn new(shape: &[u64], width: usize, weighs: bool) -> Self {
        let rows: u64 = shape[..shape.len() - 1].iter().product();
        let most = if shape.len() == 1 { MOST_MARKS >> 6 } else { MOST_MARKS };
        Self {
            width,
            axes: shape.iter().map(|&length| Axis::new(length, most)).collect(),
            rows,
            cells: marks(rows.min(MAP.0) * shape[shape.len() - 1].min(MAP.1)),
            count: 0.into(),
            flat: Extent::new(),
            has_nonzero: false.into(),
            balances: weighs.then(Default::default),
        }
    }

    fn columns(&self) -> &Axis {
        &self.axes[self.axes.len() - 1]
    }

    pub fn elements(&self) -> u64 {
        self.rows * self.columns().length
    }

    /// Compares the elements from number `first` on.
    pub fn add(&self, mut first: u64, mut old: &[u8], mut new: &[u8]) {
        let length = self.columns().length;
        if old == new {
            return;
        }
        while !old.is_empty() {
            let count = (length - first % length).min((old.len() / self.width) as u64);
            let (ours, theirs);
            (ours, old) = old.split_at(count as usize * self.width);
            (theirs, new) = new.split_at(ours.len());
            match self.width {
                _ if ours == theirs => {}
                1 => self.add_in_row::<1>(first, ours, theirs),
                2 => self.add_in_row::<2>(first, ours, theirs),
                4 => self.add_in_row::<4>(first, ours, theirs),
                8 => self.add_in_row::<8>(first, ours, theirs),
                _ => self.add_in_row::<16>(first, ours, theirs),
            }
            first += count;
        }
    }

    /// At least one of the elements differs.
    fn add_in_row<const WIDTH: usize>(&self, first: u64, old: &[u8], new: &[u8]) {
        let (columns, start) = (self.columns(), first % self.columns().length);
        let (mut row, across) = (first / columns.length, columns.length.min(MAP.1));
        let cells = &self.cells[(row * self.rows.min(MAP.0) / self.rows * across) as usize..];
        let (mut count, mut least, mut last, mut has_nonzero) = (0, u64::MAX, 0, false);
        let (mut next_cell, mut balances) = (0, [0u64; 2]);
        let (old, new) = (old.as_chunks::<WIDTH>().0, new.as_chunks::<WIDTH>().0);
        for (number, (old, new)) in old.chunks(STRETCH).zip(new.chunks(STRETCH)).enumerate() {
            let mut unequal =
                old.iter().zip(new).enumerate().fold(0, |bits, (at, (a, b))| bits | u32::from(a != b) << at);
            count += u64::from(unequal.count_ones());
            while unequal != 0 {
                let at = unequal.trailing_zeros() as usize;
                unequal &= unequal - 1;
                last = start + (number * STRETCH + at) as u64;
                least = least.min(last);
                set(&columns.marks[(last >> columns.shift) as usize]);
                if last >= next_cell {
                    let cell = last * across / columns.length;
                    set(&cells[cell as usize]);
                    next_cell = ((cell + 1) * columns.length).div_ceil(across);
                }
                has_nonzero |= new[at] != [0; WIDTH];
                if self.balances.is_some() {
                    let (lost, gained) = (weights(&old[at]), weights(&new[at]));
                    balances = [0, 1].map(|k| balances[k].wrapping_add(lost[k]).wrapping_sub(gained[k]));
                }
            }
        }
        self.count.fetch_add(count, Relaxed);
        self.flat.add(first - start + least, first - start + last);
        columns.extent.add(least, last);
        if has_nonzero {
            set(&self.has_nonzero);
        }
        for (total, own) in self.balances.iter().flatten().zip(balances) {
            total.fetch_add(own, Relaxed);
        }
        for axis in self.axes.iter().rev().skip(1) {
            let index = row % axis.length;
            set(&axis.marks[(index >> axis.shift) as usize]);
            axis.extent.add(index, index);
            row /= axis.length;
        }
    }

    /// Whether every cell has a difference, as have the first and the last index of each axis, and not only by zeros.
    pub fn is_everywhere(&self) -> bool {
        self.cells.iter().all(|cell| cell.load(Relaxed))
            && self.axes.iter().all(|axis| axis.extent.get() == (0, axis.length))
            && self.has_nonzero.load(Relaxed)
    }

    pub fn location(&self) -> Location {
        let line = |cells: &[AtomicBool]| {
            cells.iter().map(|cell| if cell.load(Relaxed) { '#' } else { '.' }).collect()
        };
        Location {
            count: self.count.load(Relaxed),
            flat: self.flat.get(),
            runs: self.axes.iter().map(Axis::runs).collect(),
            map: self.cells.chunks(self.columns().length.min(MAP.1) as usize).map(line).collect(),
            is_zeros: !self.has_nonzero.load(Relaxed),
            is_balanced: [0, 1]
                .map(|k| self.balances.as_ref().is_some_and(|sums| sums[k].load(Relaxed) == 0)),
        }
    }
}
