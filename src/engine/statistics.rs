//! Runs the comparison or the survey of whole tensors on all threads, a piece at a time.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::file::check_files;
use super::{Engine, LEAF, Queue, Reader, Span};
use crate::Result;
use crate::values::{self, Comparison, Locator, Number, Survey, Vectors};

/// The elements in one piece. Results are added up in the order of the pieces, so that no sum
/// depends on the number of threads.
const PIECE: u64 = LEAF;

type Runs = Vec<(usize, usize)>;

/// Elements of one dtype.
#[derive(Clone, Copy)]
pub struct Elements<'a> {
    pub dtype: Number,
    pub span: Span<'a>,
}

impl<'a> Elements<'a> {
    fn pieces(self) -> impl Iterator<Item = Span<'a>> {
        let (mut rest, size) = (self.span, PIECE * self.dtype.width as u64);
        std::iter::from_fn(move || (rest.size() > 0).then(|| rest.take(size)))
    }
}

impl Engine<'_> {
    /// The result of `work` for each task. It gets two readers, and says how many bytes it has read.
    fn each_piece<'a, T: Send, R: Default + Clone + Send>(
        &mut self,
        tasks: Vec<T>,
        bytes: u64,
        work: impl Fn(T, &mut [Reader<'a>; 2]) -> Result<(R, u64)> + Sync,
    ) -> Result<Vec<R>> {
        let mut results = vec![R::default(); tasks.len()];
        let queue: Queue<_> = tasks.into_iter().zip(&mut results).collect();
        self.run(queue.count(), bytes, |step| {
            let mut readers = Default::default();
            while let Some((task, result)) = queue.pop() {
                let read;
                (*result, read) = work(task, &mut readers)?;
                step(read)?;
            }
            Ok(())
        })?;
        drop(queue);
        Ok(results)
    }

    /// Compares two tensors that have equally many elements.
    pub fn compare<'a>(&mut self, expected: Elements<'a>, actual: Elements<'a>) -> Result<Comparison> {
        let tasks = expected.pieces().zip(actual.pieces()).collect();
        let pieces = self.each_piece(tasks, expected.span.size(), |(old, new), [first, second]| {
            let sides = ((expected.dtype, first.read(old)?), (actual.dtype, second.read(new)?));
            Ok((values::compare(Vectors::best(), sides.0, sides.1), old.size()))
        })?;
        check_files([expected.span, actual.span].iter())?;
        let mut whole = Comparison::default();
        for (number, piece) in pieces.into_iter().enumerate() {
            whole.add(piece, number as u64 * PIECE);
        }
        Ok(whole)
    }

    /// Whether each pair has equal bytes. A pair's first difference ends the reading of it.
    pub fn are_equal<'a>(&mut self, pairs: &[(Span<'a>, Span<'a>)]) -> Result<Vec<bool>> {
        let differ: Vec<_> =
            pairs.iter().map(|(old, new)| AtomicBool::new(old.size() != new.size())).collect();
        let mut tasks = Vec::new();
        for (&(mut old, mut new), differs) in pairs.iter().zip(&differ) {
            let (mut number, mut size) = (0, 4096);
            while old.size() > 0 {
                tasks.push((number.min(1), old.take(size), new.take(size), differs));
                (number, size) = (number + 1, 4 * LEAF);
            }
        }
        // Each pair's first few bytes come before all else, as they settle most pairs that differ.
        tasks.sort_by_key(|(is_later, ..)| *is_later);
        let bytes = pairs.iter().map(|(old, _)| old.size()).sum();
        self.each_piece(tasks, bytes, |(_, old, new, differs), [first, second]| {
            if !differs.load(Relaxed) && first.read(old)? != second.read(new)? {
                differs.store(true, Relaxed);
            }
            Ok(((), old.size()))
        })?;
        check_files(pairs.iter().flat_map(|(old, new)| [old, new]))?;
        Ok(differ.iter().map(|differs| !differs.load(Relaxed)).collect())
    }

    /// Shows the locator some ranges of two tensors, each after the number of its first element.
    pub fn locate<'a>(&mut self, locator: &Locator, ranges: &[(u64, Span<'a>, Span<'a>)]) -> Result<()> {
        let (mut tasks, size) = (Vec::new(), PIECE * locator.width as u64);
        for &(mut first, mut old, mut new) in ranges {
            while old.size() > 0 {
                tasks.push((first, old.take(size), new.take(size)));
                first += PIECE;
            }
        }
        let bytes = ranges.iter().map(|(_, old, _)| old.size()).sum();
        self.each_piece(tasks, bytes, |(at, old, new), [first, second]| {
            locator.add(at, first.read(old)?, second.read(new)?);
            Ok(((), old.size()))
        })?;
        check_files(ranges.iter().flat_map(|(_, old, new)| [old, new]))
    }

    /// The first few offsets at which the span has these bytes, among the multiples of `width`.
    pub fn find(&mut self, span: Span, wanted: &[u8], width: usize) -> Result<Vec<u64>> {
        const FEW: usize = 8;
        let finder = memchr::memmem::Finder::new(wanted);
        let tasks = (0..span.size()).step_by(4 * LEAF as usize).collect();
        let found = self.each_piece(tasks, span.size(), |start, [reader, _]| {
            let mut rest = span;
            let _ = rest.take(start);
            let places = finder.find_iter(reader.read(rest.take(4 * LEAF + (wanted.len() - width) as u64))?);
            let aligned = places.filter(|at| at % width == 0).map(|at| start + at as u64);
            Ok((aligned.take(FEW).collect::<Vec<_>>(), 0))
        })?;
        check_files([span].iter())?;
        Ok(found.into_iter().flatten().take(FEW).collect())
    }

    /// For each tensor, its figures and its runs of zero bytes that are long or lie at an end.
    pub fn survey(&mut self, tensors: &[Elements]) -> Result<Vec<(Survey, Runs)>> {
        let numbered = tensors.iter().enumerate();
        let tasks = numbered.flat_map(|(slot, each)| each.pieces().map(move |piece| (slot, piece))).collect();
        let bytes = tensors.iter().map(|each| each.span.size()).sum();
        let pieces = self.each_piece(tasks, bytes, |(slot, piece), [reader, _]| {
            let bytes = reader.read(piece)?;
            let survey = values::survey(Vectors::best(), tensors[slot].dtype, bytes);
            Ok(((slot, survey, values::zero_runs(bytes), bytes.len()), piece.size()))
        })?;
        check_files(tensors.iter().map(|each| &each.span))?;
        let mut found = vec![(Survey::default(), Runs::new()); tensors.len()];
        let mut offsets = vec![0; tensors.len()];
        for (slot, piece, runs, len) in pieces {
            let ((survey, joined), offset) = (&mut found[slot], offsets[slot]);
            survey.add(piece);
            for (start, stop) in runs {
                let start =
                    joined.pop_if(|last| last.1 == offset + start).map_or(offset + start, |last| last.0);
                joined.pop_if(|last| last.0 > 0 && last.1 - last.0 < values::LONG_RUN);
                joined.push((start, offset + stop));
            }
            offsets[slot] += len;
        }
        Ok(found)
    }
}
