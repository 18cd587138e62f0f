//! The digests of a set of tensors, whose bytes may arrive in any number of pieces.

use std::collections::HashMap;

use super::{Clues, Scheme, Table, Tensor};
use crate::engine::{Engine, LEAF, Reader, Span};
use crate::error::quoted;
use crate::sha256::Stream;
use crate::values::Glance;
use crate::{Error, Result};

/// How many leaves are hashed before their digests are folded in and dropped: 16 GiB of input.
const WAVE: u64 = 1 << 18;

pub struct Hasher {
    scheme: Scheme,
    tensors: Vec<Tensor>,
    /// Under `tree` a tensor's stream takes its leaves' digests; otherwise, its bytes.
    streams: Vec<Stream>,
    received: Vec<u64>,
    /// Leaves that a piece began and did not end.
    open_leaves: HashMap<usize, Stream>,
    /// For each tensor, what has been seen of how many of its bytes. It is empty unless clues are wanted.
    glances: Vec<(Glance, u64)>,
}

impl Hasher {
    /// `dtype_text` gives, by a tensor's position, its dtype under `strict` where that is not torch's.
    pub fn new<'t>(
        scheme: Scheme,
        tensors: Vec<Tensor>,
        dtype_text: impl Fn(usize) -> Option<&'t str>,
    ) -> Result<Self> {
        let mut streams = vec![Stream::default(); tensors.len()];
        if scheme == Scheme::Strict {
            let mut prefix = String::new();
            for (slot, (tensor, stream)) in tensors.iter().zip(&mut streams).enumerate() {
                prefix.clear();
                tensor.strict_prefix(dtype_text(slot), &mut prefix)?;
                stream.update(prefix.as_bytes());
            }
        }
        let received = vec![0; tensors.len()];
        Ok(Self { scheme, tensors, streams, received, open_leaves: HashMap::new(), glances: Vec::new() })
    }

    /// Only `tree` gives any.
    #[must_use]
    pub fn taking_clues(mut self, is_wanted: bool) -> Self {
        self.glances.resize(if is_wanted { self.tensors.len() } else { 0 }, Default::default());
        self
    }

    /// Takes the next piece of each tensor named by its position. Positions must ascend.
    pub fn update(&mut self, engine: &mut Engine, pieces: &[(usize, Span)]) -> Result<()> {
        assert!(pieces.is_sorted_by(|a, b| a.0 < b.0), "positions must ascend");
        for (slot, span) in pieces {
            self.received[*slot] += span.size();
        }
        if self.scheme != Scheme::Tree {
            return engine.absorb(select(&mut self.streams, pieces.iter().copied()));
        }
        let (mut wave, mut room) = (Vec::new(), WAVE);
        for &(slot, span) in pieces {
            let mut rest = self.trim_to_leaves(slot, span)?;
            while rest.size() > 0 {
                let part = rest.take(room * LEAF);
                room -= part.size().div_ceil(LEAF);
                wave.push((slot, part));
                if room == 0 {
                    self.fold(engine, &std::mem::take(&mut wave))?;
                    room = WAVE;
                }
            }
        }
        self.fold(engine, &wave)
    }

    /// Takes the digests of a tensor's next leaves, which were hashed elsewhere and cover `nbytes`.
    pub fn add_leaves(&mut self, slot: usize, digests: &[u8], nbytes: u64) {
        assert!(self.scheme == Scheme::Tree && self.received[slot].is_multiple_of(LEAF));
        assert_eq!(digests.len() as u64, 32 * nbytes.div_ceil(LEAF));
        self.received[slot] += nbytes;
        assert!(nbytes.is_multiple_of(LEAF) || self.received[slot] == self.tensors[slot].nbytes);
        self.streams[slot].update(digests);
    }

    /// The same for all leaves of all tensors, end to end.
    pub fn add_all_leaves(&mut self, engine: &mut Engine, mut digests: Span) -> Result<()> {
        self.received = self.tensors.iter().map(|tensor| tensor.nbytes).collect();
        let lengths = self.received.iter().map(|nbytes| 32 * nbytes.div_ceil(LEAF));
        assert_eq!(lengths.clone().sum::<u64>(), digests.size());
        engine.absorb_uncounted(self.streams.iter_mut().zip(lengths.map(|len| digests.take(len))))
    }

    /// Hashes the ends of a piece that belong to leaves shared with its neighbours, and returns
    /// the complete leaves between them.
    fn trim_to_leaves<'a>(&mut self, slot: usize, mut span: Span<'a>) -> Result<Span<'a>> {
        let (end, is_last) = (self.received[slot], self.received[slot] == self.tensors[slot].nbytes);
        let into_leaf = (end - span.size()) % LEAF;
        if into_leaf > 0
            && let Some(mut leaf) = self.open_leaves.remove(&slot)
        {
            leaf.update(Reader::default().read(span.take(LEAF - into_leaf))?);
            if leaf.position() == LEAF || is_last {
                self.streams[slot].update(&leaf.digest());
            } else {
                self.open_leaves.insert(slot, leaf);
            }
        }
        if is_last {
            return Ok(span);
        }
        let whole = span.take(span.size() / LEAF * LEAF);
        if span.size() > 0 {
            self.open_leaves.entry(slot).or_default().update(Reader::default().read(span)?);
        }
        Ok(whole)
    }

    fn fold(&mut self, engine: &mut Engine, wave: &[(usize, Span)]) -> Result<()> {
        let spans: Vec<_> = wave.iter().map(|(_, span)| *span).collect();
        let (digests, glances) = engine.glance_at_leaves(&spans, !self.glances.is_empty())?;
        let mut glances = glances.into_iter();
        for (slot, span) in wave.iter().take(glances.len()) {
            let (whole, seen) = &mut self.glances[*slot];
            glances.by_ref().take(span.size().div_ceil(LEAF) as usize).for_each(|leaf| whole.add(leaf));
            *seen += span.size();
        }
        let mut rest = digests.as_flattened();
        let shares = wave.iter().map(|(slot, span)| {
            let share = rest.split_off(..32 * span.size().div_ceil(LEAF) as usize);
            (*slot, Span::Memory(share.expect("there is a digest for every leaf")))
        });
        engine.absorb_uncounted(select(&mut self.streams, shares))
    }

    /// Fails unless every tensor got exactly its bytes: a partial digest is never given.
    pub fn finish(mut self, engine: &mut Engine) -> Result<Table> {
        for ((tensor, stream), received) in self.tensors.iter().zip(&mut self.streams).zip(self.received) {
            if received != tensor.nbytes {
                return Err(Error::Format(format!(
                    "tensor {} gave {received} bytes where {} were due. Don't resize a tensor while it is being read.",
                    quoted(&tensor.name),
                    tensor.nbytes
                )));
            }
            if self.scheme == Scheme::Tree {
                stream.update(&received.to_le_bytes());
            }
        }
        let digests = engine.finish(&self.streams)?;
        let clues_of = |(slot, tensor): (usize, &Tensor)| {
            let (glance, _) = self.glances.get(slot).filter(|(_, seen)| *seen == tensor.nbytes)?;
            Some(Clues { is_finite: glance.is_finite(&tensor.dtype), sum: Some(glance.sum) })
        };
        let mut table = Table::new(self.scheme);
        table.clues = self.tensors.iter().enumerate().map(clues_of).collect();
        (table.tensors, table.digests) = (self.tensors, digests);
        Ok(table)
    }
}

/// Pairs each span with the stream at its position. Positions ascend.
fn select<'s, 'a>(
    streams: &'s mut [Stream],
    pieces: impl Iterator<Item = (usize, Span<'a>)>,
) -> impl Iterator<Item = (&'s mut Stream, Span<'a>)> {
    let (mut streams, mut next) = (streams.iter_mut(), 0);
    pieces.map(move |(slot, span)| {
        let stream = streams.nth(slot - next).expect("the position is a tensor's");
        next = slot + 1;
        (stream, span)
    })
}
