//! Streams that can pause, and the loops that keep a kernel's lanes filled with them.

use arrayvec::ArrayVec;

use super::choice::compress_alone;
use super::{BLOCK, Digest, INITIAL, Kernel, MAX_LANES, State};

/// A SHA-256 computation in progress.
#[derive(Clone)]
pub struct Stream {
    state: State,
    /// The last `len % BLOCK` bytes, which don't fill a block yet.
    tail: [u8; BLOCK],
    len: u64,
}

impl Default for Stream {
    fn default() -> Self {
        Self { state: INITIAL, tail: [0; BLOCK], len: 0 }
    }
}

impl Stream {
    /// How many bytes it has taken.
    pub fn position(&self) -> u64 {
        self.len
    }

    /// Takes bytes on one lane. [`absorb`] is faster for several streams.
    pub fn update(&mut self, input: &[u8]) {
        let blocks = self.take(input);
        if !blocks.is_empty() {
            compress_alone(&mut self.state, blocks);
        }
    }

    pub fn digest(&self) -> Digest {
        let mut state = self.state;
        let (padding, len) = self.padding();
        compress_alone(&mut state, &padding[..len]);
        to_digest(&state)
    }

    /// Deals with both ragged ends of `input`, and returns the whole blocks between them, which
    /// the caller must compress into `self.state`.
    fn take<'a>(&mut self, mut input: &'a [u8]) -> &'a [u8] {
        let held = (self.len % BLOCK as u64) as usize;
        self.len += input.len() as u64;
        if held > 0 {
            let (head, rest) = input.split_at(input.len().min(BLOCK - held));
            self.tail[held..held + head.len()].copy_from_slice(head);
            if held + head.len() < BLOCK {
                return &[];
            }
            compress_alone(&mut self.state, &self.tail);
            input = rest;
        }
        let (blocks, tail) = input.split_at(input.len() - input.len() % BLOCK);
        self.tail[..tail.len()].copy_from_slice(tail);
        blocks
    }

    /// The closing one or two blocks, and their length.
    fn padding(&self) -> ([u8; 2 * BLOCK], usize) {
        let held = (self.len % BLOCK as u64) as usize;
        let len = (held + 9).next_multiple_of(BLOCK);
        let mut padding = [0; 2 * BLOCK];
        padding[..held].copy_from_slice(&self.tail[..held]);
        padding[held] = 0x80;
        padding[len - 8..len].copy_from_slice(&self.len.wrapping_mul(8).to_be_bytes());
        (padding, len)
    }
}

fn to_digest(state: &State) -> Digest {
    let mut digest = [0; 32];
    for (bytes, word) in digest.as_chunks_mut().0.iter_mut().zip(state) {
        *bytes = word.to_be_bytes();
    }
    digest
}

/// Gives each stream its input. A lane that runs dry takes the next stream at once, so the lanes
/// stay fullest when the longest inputs come first.
pub fn absorb<'a>(kernel: &Kernel, work: impl IntoIterator<Item = (&'a mut Stream, &'a [u8])>) {
    let waiting = work.into_iter().map(|(stream, input)| {
        let blocks = stream.take(input);
        (&mut stream.state, blocks)
    });
    run_lanes(kernel, waiting);
}

/// Writes the digest of each stream.
pub fn finish(kernel: &Kernel, streams: &[Stream], digests: &mut [Digest]) {
    assert_eq!(streams.len(), digests.len());
    for (streams, digests) in streams.chunks(MAX_LANES).zip(digests.chunks_mut(MAX_LANES)) {
        let closing = |stream: &Stream| (stream.state, stream.padding());
        let mut lanes: ArrayVec<_, MAX_LANES> = streams.iter().map(closing).collect();
        run_lanes(kernel, lanes.iter_mut().map(|(state, (padding, len))| (state, &padding[..*len])));
        for (digest, (state, _)) in digests.iter_mut().zip(&lanes) {
            *digest = to_digest(state);
        }
    }
}

fn run_lanes<'a>(kernel: &Kernel, waiting: impl Iterator<Item = (&'a mut State, &'a [u8])>) {
    let mut waiting = waiting.filter(|(_, blocks)| !blocks.is_empty()).fuse();
    let mut lanes = ArrayVec::<(&mut State, &[u8]), MAX_LANES>::new();
    let mut states = [INITIAL; MAX_LANES];
    let mut inputs: [&[u8]; MAX_LANES] = [&[]; MAX_LANES];
    loop {
        lanes.extend(waiting.by_ref().take(kernel.lanes() - lanes.len()));
        let Some(step) = lanes.iter().map(|(_, blocks)| blocks.len()).min() else {
            return;
        };
        for (lane, (state, blocks)) in lanes.iter_mut().enumerate() {
            states[lane] = **state;
            (inputs[lane], *blocks) = blocks.split_at(step);
        }
        kernel.compress(&mut states[..lanes.len()], &inputs[..lanes.len()]);
        for ((state, _), new) in lanes.iter_mut().zip(&states) {
            **state = *new;
        }
        lanes.retain(|(_, blocks)| !blocks.is_empty());
    }
}
