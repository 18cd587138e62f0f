//! Hashers for bytes that arrive in pieces, and for single spans.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyBytes, PyTuple};

use super::Run;
use super::buffer::{HeldSpan, Memory};
use super::table::{Table, tensor};
use crate::engine::{HasSpan, LEAF, Span};
use crate::scheme::{self, Scheme, hex};
use crate::sha256::{self, Stream};
use crate::tokens::{self, IdType};

/// Empty once it has finished or failed, so that it can't give a digest of part of its input.
#[pyclass]
struct Hasher(Option<scheme::Hasher>);

impl Hasher {
    fn take(&mut self) -> PyResult<scheme::Hasher> {
        self.0.take().ok_or_else(|| PyValueError::new_err("the hasher has finished"))
    }
}

#[pymethods]
#[allow(clippy::needless_pass_by_value)] // PyO3 builds the arguments and hands them over.
impl Hasher {
    /// Each row is name, dtype, shape, length, and the dtype's text if that is not torch's.
    #[new]
    fn new(scheme: &str, rows: &Bound<PyAny>, takes_clues: bool) -> PyResult<Self> {
        let (mut tensors, mut texts) = (Vec::new(), Vec::<Option<PyBackedStr>>::new());
        for row in rows.try_iter()? {
            let row = row?.cast_into::<PyTuple>()?;
            tensors.push(tensor(&row)?);
            texts.push(row.get_borrowed_item(4)?.extract()?);
        }
        let hasher = scheme::Hasher::new(Scheme::named(scheme)?, tensors, |slot| texts[slot].as_deref())?;
        Ok(Self(Some(hasher.taking_clues(takes_clues))))
    }

    /// Takes an iterable of a tensor's position and its next span. Returns their total length.
    fn update(&mut self, py: Python, pieces: &Bound<PyAny>, run: Run) -> PyResult<u64> {
        let mut hasher = self.take()?;
        let pieces: Vec<(usize, HeldSpan)> =
            pieces.try_iter()?.map(|piece| piece?.extract()).collect::<PyResult<_>>()?;
        let mut spans: Vec<_> = pieces.iter().map(|(slot, held)| (*slot, held.span())).collect();
        spans.sort_by_key(|(slot, _)| *slot);
        run.job(py, |engine| hasher.update(engine, &spans))?;
        self.0 = Some(hasher);
        Ok(spans.iter().map(|(_, span)| span.size()).sum())
    }

    fn add_leaves(&mut self, slot: usize, digests: &[u8], nbytes: u64) -> PyResult<()> {
        let mut hasher = self.take()?;
        hasher.add_leaves(slot, digests, nbytes);
        self.0 = Some(hasher);
        Ok(())
    }

    fn finish(&mut self, py: Python, run: Run) -> PyResult<Table> {
        let hasher = self.take()?;
        run.job(py, |engine| hasher.finish(engine)).map(Table)
    }
}

/// The plain SHA-256 of each span, side by side.
#[pyfunction]
#[allow(clippy::needless_pass_by_value)]
fn sha256_each(py: Python, spans: Vec<HeldSpan>, run: Run) -> PyResult<Vec<String>> {
    run.job(py, |engine| {
        let mut streams = vec![Stream::default(); spans.len()];
        engine.absorb(streams.iter_mut().zip(spans.iter().map(HeldSpan::span)))?;
        Ok(engine.finish(&streams)?.iter().map(hex).collect())
    })
}

/// The digest of one span under `tree`, or else its plain SHA-256.
#[pyfunction]
#[allow(clippy::needless_pass_by_value)]
fn digest_one(py: Python, span: HeldSpan, is_tree: bool) -> PyResult<String> {
    let (span, mut stream) = (span.span(), Stream::default());
    match span {
        // Releasing the interpreter and planning for threads would take longer than hashing this.
        Span::Memory(bytes) if span.size() <= LEAF => {
            stream.update(bytes);
            if is_tree && !bytes.is_empty() {
                let leaf = std::mem::take(&mut stream).digest();
                stream.update(&leaf);
            }
        }
        _ => Run(crate::engine::default_threads()?, None).job(py, |engine| {
            if is_tree {
                stream.update(engine.leaves(&[span])?.as_flattened());
                return Ok(());
            }
            engine.absorb([(&mut stream, span)])
        })?,
    }
    if is_tree {
        stream.update(&span.size().to_le_bytes());
    }
    Ok(hex(&stream.digest()))
}

/// The digests of the spans' leaves, end to end.
#[pyfunction]
#[allow(clippy::needless_pass_by_value)]
fn leaves(py: Python<'_>, spans: Vec<HeldSpan>, run: Run) -> PyResult<Bound<'_, PyBytes>> {
    let spans: Vec<_> = spans.iter().map(HeldSpan::span).collect();
    let digests = run.job(py, |engine| engine.leaves(&spans))?;
    Ok(PyBytes::new(py, digests.as_flattened()))
}

/// One plain SHA-256 stream.
#[pyclass]
#[derive(Default)]
struct Sha256(Stream);

#[pymethods]
impl Sha256 {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn update(&mut self, py: Python, data: &Bound<PyAny>) -> PyResult<()> {
        let data = Memory::exported(data)?;
        py.detach(|| self.0.update(data.bytes()));
        Ok(())
    }

    /// Takes `pieces` on one lane while `other` takes `data` on a second, in little more time than either.
    fn update_beside(
        &mut self,
        pieces: Vec<Bound<PyAny>>,
        other: &mut Self,
        data: &Bound<PyAny>,
    ) -> PyResult<()> {
        let pieces =
            pieces.into_iter().map(|piece| Memory::exported(&piece)).collect::<PyResult<Vec<_>>>()?;
        let (py, data, kernel) = (data.py(), Memory::exported(data)?, sha256::chosen()?);
        py.detach(|| {
            let mut rest = data.bytes();
            for piece in pieces.iter().map(Memory::bytes) {
                let (share, later) = rest.split_at(piece.len().min(rest.len()));
                sha256::absorb(kernel, [(&mut self.0, piece), (&mut other.0, share)]);
                rest = later;
            }
            other.0.update(rest);
        });
        Ok(())
    }

    /// Takes the ids in a span as int64, and returns the span's length.
    #[allow(clippy::needless_pass_by_value)]
    fn update_ids(&mut self, py: Python, ids: HeldSpan, dtype: &str, run: Run) -> PyResult<u64> {
        run.job(py, |engine| tokens::absorb_ids(engine, &mut self.0, ids.span(), IdType::named(dtype)?))?;
        Ok(ids.span().size())
    }

    fn copy(&self) -> Self {
        Self(self.0.clone())
    }

    fn hexdigest(&self) -> String {
        hex(&self.0.digest())
    }
}

pub(super) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Sha256>()?;
    module.add_class::<Table>()?;
    module.add_class::<Hasher>()?;
    module.add_function(wrap_pyfunction!(digest_one, module)?)?;
    module.add_function(wrap_pyfunction!(sha256_each, module)?)?;
    module.add_function(wrap_pyfunction!(leaves, module)?)
}
