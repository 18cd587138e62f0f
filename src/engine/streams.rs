//! Serial streams. One can't be divided, so the longest start first and the others fill the lanes.

use std::cmp::Reverse;

use arrayvec::ArrayVec;

use super::batch::{self, Extent, MAX_PIECES};
use super::file::check_files;
use super::{Engine, LEAF, Queue, Reader, Span};
use crate::Result;
use crate::sha256::{self, Digest, Gear, Kernel, MAX_LANES, Stream};

/// How far each lane advances between looks at the queue, and so the size of its reads.
const STEP: u64 = 256 << 10;

struct Long<'a, 's> {
    stream: &'s mut Stream,
    rest: Span<'a>,
    /// The most lanes that may share a thread with this stream.
    width: usize,
}

/// The widest gear in which a stream ends by `horizon`.
fn gear_for(kernel: &Kernel, len: u64, horizon: f64) -> &Gear {
    let in_time = |gear: &&Gear| len as f64 * gear.cost <= horizon;
    kernel.useful_gears().iter().rfind(in_time).unwrap_or(&kernel.gears()[0])
}

/// Sets each stream's width. More lanes hash more bytes in all, but each lane is slower, so a very
/// long stream in a wide gear would still be running when all else is done. This finds the
/// earliest time by which the threads can do all the work with no stream running late.
fn set_widths(kernel: &Kernel, threads: usize, long: &mut [Long]) {
    let Some(first) = long.first() else { return };
    let (mut early, mut late) =
        (first.rest.size() as f64, long.iter().map(|each| each.rest.size() as f64).sum());
    while late > early * 1.01 {
        let horizon = f64::sqrt(early * late);
        let time = |each: &Long| {
            let gear = gear_for(kernel, each.rest.size(), horizon);
            each.rest.size() as f64 * gear.cost / gear.lanes as f64
        };
        if long.iter().map(time).sum::<f64>() <= horizon * threads as f64 {
            late = horizon;
        } else {
            early = horizon;
        }
    }
    let fair_share = long.len().div_ceil(threads);
    for each in long {
        each.width = gear_for(kernel, each.rest.size(), late).lanes.min(fair_share);
    }
}

fn run_long<'a>(
    kernel: &Kernel,
    queue: &Queue<Long<'a, '_>>,
    step: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<()> {
    let mut readers: [Reader<'a>; MAX_LANES] = Default::default();
    let mut lanes = ArrayVec::<Long, MAX_LANES>::new();
    loop {
        while lanes.iter().all(|lane| lane.width > lanes.len()) {
            let Some(next) = queue.pop() else { break };
            lanes.push(next);
        }
        if lanes.is_empty() {
            return Ok(());
        }
        let mut work = ArrayVec::<_, MAX_LANES>::new();
        for (lane, reader) in lanes.iter_mut().zip(&mut readers) {
            work.push((&mut *lane.stream, reader.read(lane.rest.take(STEP))?));
        }
        let bytes = work.iter().map(|(_, bytes)| bytes.len() as u64).sum();
        sha256::absorb(kernel, work);
        lanes.retain(|lane| lane.rest.size() > 0);
        step(bytes)?;
    }
}

type Short<'a, 's> = (&'s mut Stream, Span<'a>);

fn batches<'a, 's, 'b>(
    kernel: &Kernel,
    mut short: &'b mut [Short<'a, 's>],
) -> impl Iterator<Item = &'b mut [Short<'a, 's>]> {
    std::iter::from_fn(move || {
        let mut extent = Extent::new(kernel.group());
        for (_, span) in short.iter() {
            if extent.room() == 0 {
                break;
            }
            extent.add(*span);
        }
        short.split_off_mut(..extent.pieces).filter(|batch| !batch.is_empty())
    })
}

impl Engine<'_> {
    /// Gives each stream the bytes of its span.
    pub fn absorb<'a, 's>(
        &mut self,
        work: impl IntoIterator<Item = (&'s mut Stream, Span<'a>)>,
    ) -> Result<()> {
        let (mut long, mut short, mut files, mut bytes) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (stream, span) in work {
            bytes += span.size() + 64;
            if span.file().is_some() {
                files.push(span);
            }
            match span.size() {
                0 => {}
                1..=LEAF => short.push((stream, span)),
                _ => long.push(Long { stream, rest: span, width: 1 }),
            }
        }
        let kernel = self.kernel;
        long.sort_by_key(|each| Reverse(each.rest.size()));
        set_widths(kernel, self.threads, &mut long);
        let long: Queue<_> = long.into_iter().collect();
        let short: Queue<_> = batches(kernel, &mut short).collect();
        self.run(long.count() + short.count(), bytes, |step| {
            run_long(kernel, &long, step)?;
            let (mut reader, mut pieces) = (Reader::default(), Vec::new());
            while let Some(batch) = short.pop() {
                pieces.clear();
                pieces.extend(batch.iter().map(|(_, span)| *span));
                batch::absorb(
                    kernel,
                    &mut reader,
                    &pieces,
                    batch.iter_mut().map(|(stream, _)| &mut **stream),
                    &mut [],
                )?;
                step(pieces.iter().map(Span::size).sum())?;
            }
            Ok(())
        })?;
        check_files(files.iter())
    }

    /// As [`Self::absorb`], for bytes that are no part of the input and so not of its progress.
    pub fn absorb_uncounted<'s>(
        &mut self,
        work: impl IntoIterator<Item = (&'s mut Stream, Span<'s>)>,
    ) -> Result<()> {
        Engine::new(self.kernel, self.threads, None).absorb(work)
    }

    pub fn finish(&mut self, streams: &[Stream]) -> Result<Vec<Digest>> {
        let mut digests = vec![[0; 32]; streams.len()];
        let batches: Queue<_> = streams.chunks(MAX_PIECES).zip(digests.chunks_mut(MAX_PIECES)).collect();
        let kernel = self.kernel;
        self.run(batches.count(), 128 * streams.len() as u64, |step| {
            while let Some((streams, digests)) = batches.pop() {
                sha256::finish(kernel, streams, digests);
                step(0)?;
            }
            Ok(())
        })?;
        drop(batches);
        Ok(digests)
    }
}
