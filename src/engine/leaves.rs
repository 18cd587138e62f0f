//! The digests of leaves, which are independent and so fill every lane and thread.

use super::batch::{self, Extent, MAX_PIECES};
use super::file::check_files;
use super::{Engine, LEAF, Queue, Reader, Span};
use crate::Result;
use crate::sha256::{self, Digest, Kernel, Stream};
use crate::values::Glance;

/// The leaves that start `skip` bytes into the first span, as many as there are digests to write.
struct Batch<'a, 'b> {
    spans: &'b [Span<'a>],
    skip: u64,
    digests: &'b mut [Digest],
}

/// How many leaves make a batch. Few keep the threads evenly busy on a small job, and keep bytes that
/// are cast in the cache until they are hashed. A transpose needs many rows at once, and a file large reads.
fn batch_size(kernel: &Kernel, span: &Span, leaves_per_thread: usize) -> usize {
    let is_plenty = matches!(span, Span::Memory(_)) && leaves_per_thread > 16 * kernel.group();
    if is_plenty || matches!(span, Span::File { .. }) || !span.is_sequential() {
        kernel.group()
    } else {
        kernel.lanes().min(leaves_per_thread.max(1))
    }
}

fn plan<'a, 'b>(engine: &Engine, spans: &'b [Span<'a>], mut digests: &'b mut [Digest]) -> Vec<Batch<'a, 'b>> {
    let bytes: u64 = spans.iter().map(Span::size).sum();
    let share = (bytes / LEAF).div_ceil(engine.threads_for(bytes) as u64) as usize;
    let new_extent = |span: &Span| Extent::new(batch_size(engine.kernel, span, share));
    let mut batches = Vec::new();
    let mut close = |(first, skip): (usize, u64), extent: Extent| {
        let digests = digests.split_off_mut(..extent.pieces).expect("there is a digest for every leaf");
        if !digests.is_empty() {
            batches.push(Batch { spans: &spans[first..], skip, digests });
        }
    };
    let (mut start, mut extent) = ((0, 0), Extent::new(0));
    for (index, span) in spans.iter().enumerate() {
        let mut rest = *span;
        while rest.size() > 0 {
            match extent.room() {
                0 => {
                    close(start, std::mem::replace(&mut extent, new_extent(span)));
                    start = (index, span.size() - rest.size());
                }
                room => extent.add(rest.take(room * LEAF)),
            }
        }
    }
    close(start, extent);
    batches
}

impl<'a> Batch<'a, '_> {
    fn leaves(&self) -> impl Iterator<Item = Span<'a>> {
        let mut skip = self.skip;
        let leaves = self.spans.iter().copied().flat_map(move |mut rest| {
            let _ = rest.take(std::mem::take(&mut skip));
            std::iter::from_fn(move || (rest.size() > 0).then(|| rest.take(LEAF)))
        });
        leaves.take(self.digests.len())
    }
}

impl Engine<'_> {
    /// The digest of every leaf of every span, in order. Spans are read in the order given.
    pub fn leaves(&mut self, spans: &[Span]) -> Result<Vec<Digest>> {
        Ok(self.glance_at_leaves(spans, false)?.0)
    }

    /// The same, with a glance at each leaf if that is wanted.
    pub fn glance_at_leaves(
        &mut self,
        spans: &[Span],
        is_wanted: bool,
    ) -> Result<(Vec<Digest>, Vec<Glance>)> {
        let count: u64 = spans.iter().map(|span| span.size().div_ceil(LEAF)).sum();
        let bytes: u64 = spans.iter().map(Span::size).sum();
        let mut digests = vec![[0; 32]; count as usize];
        let kernel = self.kernel;
        let mut glances = vec![Glance::default(); if is_wanted { count as usize } else { 0 }];
        let mut unseen = glances.as_mut_slice();
        let with_glances = plan(self, spans, &mut digests).into_iter().map(|batch| {
            let glances = unseen.split_off_mut(..batch.digests.len()).unwrap_or_default();
            (batch, glances)
        });
        let batches: Queue<_> = with_glances.collect();
        self.run(batches.count(), bytes + 64 * count, |step| {
            let mut reader = Reader::default();
            let most = MAX_PIECES.min(count as usize);
            let (mut leaves, mut streams) = (Vec::with_capacity(most), Vec::with_capacity(most));
            while let Some((batch, glances)) = batches.pop() {
                leaves.clear();
                leaves.extend(batch.leaves());
                streams.clear();
                streams.resize_with(leaves.len(), Stream::default);
                batch::absorb(kernel, &mut reader, &leaves, streams.iter_mut(), glances)?;
                sha256::finish(kernel, &streams, batch.digests);
                step(leaves.iter().map(Span::size).sum())?;
            }
            Ok(())
        })?;
        drop(batches);
        check_files(spans.iter())?;
        Ok((digests, glances))
    }
}
