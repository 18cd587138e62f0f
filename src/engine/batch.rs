//! A batch: neighbouring pieces of at most a leaf, which one thread reads at once and spreads
//! over its lanes.

use std::cmp::Reverse;

use arrayvec::ArrayVec;

use super::{LEAF, Reader, Span};
use crate::Result;
use crate::sha256::{self, Kernel, Stream};
use crate::values::{Glance, Vectors};

pub(super) const MAX_PIECES: usize = 1024;
const MAX_BYTES: u64 = 2 << 20;

/// Decides where a batch ends.
pub(super) struct Extent {
    pub pieces: usize,
    pub bytes: u64,
    /// How many more full leaves fit.
    vacant: u64,
}

impl Extent {
    pub fn new(leaves: usize) -> Self {
        Self { pieces: 0, bytes: 0, vacant: leaves as u64 }
    }

    /// How many more leaves could join.
    pub fn room(&self) -> u64 {
        if self.bytes >= MAX_BYTES { 0 } else { self.vacant.min((MAX_PIECES - self.pieces) as u64) }
    }

    pub fn add(&mut self, span: Span) {
        self.pieces += span.size().div_ceil(LEAF) as usize;
        self.bytes += span.size();
        self.vacant -= span.size() / LEAF;
    }
}

/// Gives each stream its piece. The pieces are those of one [`Extent`]. Any `glances` get one of each.
pub(super) fn absorb<'a, 's>(
    kernel: &Kernel,
    reader: &mut Reader<'a>,
    pieces: &[Span<'a>],
    streams: impl Iterator<Item = &'s mut Stream>,
    glances: &mut [Glance],
) -> Result<()> {
    let mut read = reader.read_all(pieces)?;
    let mut work = ArrayVec::<_, MAX_PIECES>::new();
    for (stream, piece) in streams.zip(pieces) {
        let bytes = match piece {
            Span::Memory(bytes) => *bytes,
            _ => read.split_off(..piece.size() as usize).expect("the read covers every piece"),
        };
        work.push((work.len(), stream, bytes));
    }
    work.sort_unstable_by_key(|(_, _, bytes)| Reverse(bytes.len()));
    sha256::absorb(kernel, work.iter_mut().map(|(_, stream, bytes)| (&mut **stream, *bytes)));
    // The hashing hides the wait for memory, so it comes first. Its last bytes are the likeliest to be in the cache.
    if !glances.is_empty() {
        let vectors = Vectors::best();
        work.iter().rev().for_each(|(at, _, bytes)| glances[*at] = Glance::at(vectors, bytes));
    }
    Ok(())
}
