//! A batch: neighbouring pieces of at most a leaf, which one thread reads at once and spreads
//! over its lanes.

use std::cmp::Reverse;

use arrayvec::ArrayVec;

use super::{LEAF, Reader, Span};
use crate::Result;
use crate::sha256::{self, Kernel, Stream};

pub(super) const MAX_PIECES: usize = 1024;
const MAX_BYTES: u64 = 2 << 20;

/// Decides where a batch ends.
pub(super) struct Extent<'a> {
    pub pieces: usize,
    pub bytes: u64,
    /// How many more full leaves fit.
    vacant: u64,
    last: Option<Span<'a>>,
}

impl<'a> Extent<'a> {
    pub fn new(kernel: &Kernel) -> Self {
        Self { pieces: 0, bytes: 0, vacant: kernel.group() as u64, last: None }
    }

    /// How many leaves of `span` could join. None can if they would need a second read.
    pub fn room(&self, span: &Span<'a>) -> u64 {
        let follows = match (&self.last, span) {
            (None, _) | (Some(Span::Memory(_)), Span::Memory(_)) => true,
            (Some(last), _) => last.join(span).is_some(),
        };
        if !follows || self.bytes >= MAX_BYTES {
            return 0;
        }
        self.vacant.min((MAX_PIECES - self.pieces) as u64)
    }

    pub fn add(&mut self, span: Span<'a>) {
        self.pieces += span.size().div_ceil(LEAF) as usize;
        self.bytes += span.size();
        self.vacant -= span.size() / LEAF;
        self.last = Some(span);
    }
}

/// Gives each stream its piece. The pieces are those of one [`Extent`].
pub(super) fn absorb<'a, 's>(
    kernel: &Kernel,
    reader: &mut Reader<'a>,
    pieces: &[Span<'a>],
    streams: impl Iterator<Item = &'s mut Stream>,
) -> Result<()> {
    let mut read: &[u8] = match pieces[0] {
        Span::Memory(_) => &[],
        Span::File { file, offset, .. } => {
            reader.read(Span::File { file, offset, len: pieces.iter().map(Span::size).sum() })?
        }
    };
    let mut work = ArrayVec::<_, MAX_PIECES>::new();
    for (stream, piece) in streams.zip(pieces) {
        let bytes = match piece {
            Span::Memory(bytes) => *bytes,
            Span::File { len, .. } => read.split_off(..*len as usize).expect("the read covers every piece"),
        };
        work.push((stream, bytes));
    }
    work.sort_unstable_by_key(|(_, bytes)| Reverse(bytes.len()));
    sha256::absorb(kernel, work.iter_mut().map(|(stream, bytes)| (&mut **stream, *bytes)));
    Ok(())
}
