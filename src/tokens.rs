//! Digests of token ids, which are widened to int64 as they are hashed.

use arrayvec::ArrayVec;

use crate::engine::{Engine, Queue, Reader, Span};
use crate::error::quoted;
use crate::sha256::{self, Digest, MAX_LANES, Stream};
use crate::{Cause, Error, Result};

/// Ids widened at a time for each lane: few enough for all lanes to stay in the cache.
const STEP: usize = 1024;
const SERIAL_STEP: usize = 128;
/// Ids read at a time for each lane.
const READ: u64 = 1 << 16;

#[derive(Clone, Copy)]
pub struct IdType {
    width: usize,
    /// Returns false if an id does not fit.
    widen: fn(&[u8], &mut [[u8; 8]]) -> bool,
}

macro_rules! id_type {
    ($integer:ty) => {
        IdType {
            width: size_of::<$integer>(),
            widen: |input, output| {
                for (wide, bytes) in output.iter_mut().zip(input.as_chunks().0) {
                    *wide = (i128::from(<$integer>::from_le_bytes(*bytes)) as i64).to_le_bytes();
                }
                i64::try_from(i128::from(<$integer>::MAX)).is_ok() || output.iter().all(|wide| wide[7] < 0x80)
            },
        }
    };
}

impl IdType {
    pub fn named(dtype: &str) -> Result<Self> {
        Ok(match dtype {
            "U8" => id_type!(u8),
            "I8" => id_type!(i8),
            "U16" => id_type!(u16),
            "I16" => id_type!(i16),
            "U32" => id_type!(u32),
            "I32" => id_type!(i32),
            "U64" => id_type!(u64),
            "I64" => id_type!(i64),
            _ => return Err(Error::Setting(format!("{} is not an integer dtype.", quoted(dtype)))),
        })
    }

    fn widened<'a>(self, ids: &[u8], scratch: &'a mut [[u8; 8]; STEP]) -> Result<&'a [u8]> {
        let wide = &mut scratch[..ids.len() / self.width];
        if !(self.widen)(ids, wide) {
            return Err(Error::Refused(
                Cause::IdTooLarge,
                "an id is too large for int64. Check that the ids are read as the right dtype.".into(),
            ));
        }
        Ok(wide.as_flattened())
    }
}

/// Gives one stream the ids of a span.
pub fn absorb_ids(engine: &mut Engine, stream: &mut Stream, span: Span, kind: IdType) -> Result<()> {
    let task: Queue<_> = [stream].into_iter().collect();
    engine.run(1, 0, |step| {
        let Some(stream) = task.pop() else { return Ok(()) };
        let (mut reader, mut even, mut odd) = (Reader::default(), [[0; 8]; STEP], [[0; 8]; STEP]);
        let mut rest = span;
        while rest.size() > 0 {
            let ids = reader.read(rest.take(READ * kind.width as u64))?;
            // A stream waits on the latency of its rounds. With two small buffers in turn, the CPU
            // widens the next ids during that wait.
            let mut ready: &[u8] = &[];
            for pair in ids.chunks(2 * SERIAL_STEP * kind.width) {
                let (first, second) = pair.split_at(pair.len().min(SERIAL_STEP * kind.width));
                let first = kind.widened(first, &mut even)?;
                stream.update(ready);
                ready = kind.widened(second, &mut odd)?;
                stream.update(first);
            }
            stream.update(ready);
            step(ids.len() as u64)?;
        }
        Ok(())
    })
}

/// The digest of each window of `length` ids. Every window must lie inside `corpus`.
pub fn window_digests(
    engine: &mut Engine,
    corpus: Span,
    kind: IdType,
    starts: &[u64],
    length: u64,
) -> Result<Vec<Digest>> {
    let (kernel, width) = (engine.kernel, kind.width as u64);
    let total = corpus.size() / width;
    assert!(length <= total && starts.iter().all(|start| *start <= total - length));
    let mut digests = vec![[0; 32]; starts.len()];
    let groups: Queue<_> = starts.chunks(kernel.group()).zip(digests.chunks_mut(kernel.group())).collect();
    engine.run(groups.count(), (starts.len() as u64).saturating_mul(8 * length + 64), |step| {
        let mut readers: [Reader; MAX_LANES] = Default::default();
        let mut scratch = vec![[[0; 8]; STEP]; MAX_LANES];
        while let Some((starts, digests)) = groups.pop() {
            let mut streams: ArrayVec<_, MAX_LANES> = starts.iter().map(|_| Stream::default()).collect();
            for done in (0..length).step_by(READ as usize) {
                let count = (length - done).min(READ) * width;
                let mut lanes = ArrayVec::<_, MAX_LANES>::new();
                for (start, reader) in starts.iter().zip(&mut readers) {
                    let mut rest = corpus;
                    let _ = rest.take((start + done) * width);
                    lanes.push(reader.read(rest.take(count))?.chunks(STEP * kind.width));
                }
                for _ in 0..lanes[0].len() {
                    let mut wide = ArrayVec::<_, MAX_LANES>::new();
                    for (lane, scratch) in lanes.iter_mut().zip(&mut scratch) {
                        wide.push(kind.widened(lane.next().unwrap_or_default(), scratch)?);
                    }
                    sha256::absorb(kernel, streams.iter_mut().zip(wide));
                }
                step(count * starts.len() as u64)?;
            }
            sha256::finish(kernel, &streams, digests);
        }
        Ok(())
    })?;
    drop(groups);
    Ok(digests)
}
