//! Tensors in bulk, with no Python object for each: of a module, a mapping, a stream or a file, on any device.

use std::collections::HashSet;
use std::sync::mpsc::Receiver;
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyInt, PyIterator, PyList, PyString, PyTuple};

use super::Run;
use super::buffer::{HeldSpan, Memory};
use super::files::{File, Header};
use super::reader::{Found, Live, Place, Reader};
use super::table::{Table, tensor};
use crate::dtype::{self, Dtype};
use crate::engine::{self, Cast, Copies, Engine, HasSpan, LEAF, Span};
use crate::scheme::{self, Hasher, Scheme, Tensor};
use crate::values::{Float, Glance, Vectors};
use crate::{Result, sha256};

struct Row {
    tensor: Tensor,
    /// The dtype of its bytes, if they are to be cast.
    stored: Option<&'static Dtype>,
    place: Place,
    is_array: bool,
    live: Option<Live>,
    /// For a shard, Python's word on where it lies in its tensor.
    tag: Option<Py<PyAny>>,
    /// How many of the source's other tensors come before it.
    position: usize,
}

impl Row {
    fn new(tensor: Tensor, place: Place) -> Self {
        Self { tensor, stored: None, place, is_array: false, live: None, tag: None, position: 0 }
    }

    fn stored_dtype(&self) -> &str {
        self.stored.map_or(&self.tensor.dtype, |dtype| dtype.name)
    }

    fn stored_len(&self) -> u64 {
        let count = || self.tensor.shape.iter().product::<u64>();
        self.stored.map_or(self.tensor.nbytes, |dtype| count() * dtype.bits / 8)
    }

    /// Tied tensors have one storage and one address.
    fn tie(&self) -> Option<(usize, u64)> {
        let live = self.live.as_ref()?;
        Some((live.storage.as_ref()?.as_ptr().addr(), live.address))
    }
}

#[derive(Default)]
struct Rows {
    rows: Vec<Row>,
    copies: Copies,
}

impl Rows {
    /// Calls `work` with each row's bytes, after its cast. Those of a device are empty.
    fn with_spans<T>(&self, work: impl FnOnce(&[Span]) -> Result<T>) -> Result<T> {
        let stored = |row| -> Span {
            let row: &Row = row;
            match &row.place {
                Place::Host(held) => held.span(),
                Place::Copied(at) => Span::Memory(self.copies.bytes(*at, row.stored_len() as usize)),
                Place::Device(..) => Span::Memory(&[]),
            }
        };
        let mut spans: Vec<_> = self.rows.iter().map(stored).collect();
        let mut casts = Vec::new();
        for (at, row) in self.rows.iter().enumerate() {
            if let (Some(old), 1..) = (row.stored, spans[at].size()) {
                let (from, to) = (Float::named(old.name)?, Float::named(&row.tensor.dtype)?);
                casts.push((at, Cast { source: spans[at], from, to }));
            }
        }
        for (at, recipe) in &casts {
            spans[*at] = Span::Computed { recipe, offset: 0, len: self.rows[*at].tensor.nbytes };
        }
        work(&spans)
    }

    fn hasher(&self, scheme: Scheme) -> Result<Hasher> {
        let spelling =
            |at: usize| dtype::find(&self.rows[at].tensor.dtype).filter(|_| self.rows[at].is_array)?.torch;
        Hasher::new(scheme, self.rows.iter().map(|row| row.tensor.clone()).collect(), spelling)
    }

    fn digest(&self, scheme: Scheme, engine: &mut Engine, takes_clues: bool) -> Result<scheme::Table> {
        let mut hasher = self.hasher(scheme)?.taking_clues(takes_clues);
        self.with_spans(|spans| {
            hasher.update(engine, &spans.iter().copied().enumerate().collect::<Vec<_>>())
        })?;
        hasher.finish(engine)
    }
}

#[pyclass]
#[derive(Default)]
pub(super) struct Columns {
    held: Rows,
    nbytes: u64,
}

/// Rows of 64-bit numbers, as NumPy holds them.
fn numbers<const N: usize>(array: &Bound<PyAny>) -> PyResult<Vec<[u64; N]>> {
    let memory = Memory::exported(array)?;
    let rows = memory.bytes().as_chunks().0.as_chunks::<N>().0;
    Ok(rows.iter().map(|row| row.map(u64::from_ne_bytes)).collect())
}

fn part<'a>(spans: &[Span<'a>], [row, start, stop]: [u64; 3]) -> Span<'a> {
    let mut span = spans[row as usize];
    assert!(start <= stop && stop <= span.size(), "the range lies in its tensor");
    let _ = span.take(start);
    span.take(stop - start)
}

impl Columns {
    fn of(rows: Vec<Row>) -> Self {
        let nbytes = rows.iter().map(|row| row.tensor.nbytes).sum();
        Self { held: Rows { rows, copies: Copies::default() }, nbytes }
    }

    fn push(&mut self, row: Row) {
        self.nbytes += row.tensor.nbytes;
        self.held.rows.push(row);
    }

    fn split_off(&mut self, mut is_taken: impl FnMut(usize, &Row) -> bool) -> Self {
        let mut numbers = 0..;
        let rows = self.held.rows.extract_if(.., |row| is_taken(numbers.next().unwrap_or(0), row));
        let taken = Self::of(rows.collect());
        self.nbytes -= taken.nbytes;
        taken
    }
}

/// Which values become rows.
#[pyclass(frozen)]
struct Intake {
    reader: Py<Reader>,
    /// The `id` of each storage that holds shards of a live model.
    shunned: HashSet<usize>,
    /// For a type of shard, a function that gives its local tensor and a tag, or else None.
    unwrappers: Py<PyDict>,
}

#[pymethods]
impl Intake {
    #[new]
    fn new(reader: Py<Reader>, shunned: HashSet<usize>, unwrappers: Py<PyDict>) -> Self {
        Self { reader, shunned, unwrappers }
    }
}

impl Intake {
    fn row(&self, prefix: &str, key: &Bound<PyAny>, value: &Bound<PyAny>) -> PyResult<Option<Row>> {
        let (mut found, mut tag) = (self.reader.get().read(value)?, None);
        if found.is_none()
            && let Some(unwrap) = self.unwrappers.bind(value.py()).get_item(value.get_type())?
            && let Some((local, place)) = unwrap.call1((value,))?.extract::<Option<(Bound<PyAny>, _)>>()?
        {
            (found, tag) = (self.reader.get().read(&local)?, Some(place));
        }
        let Some(Found { dtype, shape, nbytes, place, live }) = found else { return Ok(None) };
        if !(key.is_exact_instance_of::<PyString>() || key.is_exact_instance_of::<PyInt>()) {
            return Ok(None);
        }
        let text = key.str()?;
        let Ok(key) = text.to_str() else { return Ok(None) };
        let tensor = Tensor { name: [prefix, key].concat(), dtype: dtype.name.into(), shape, nbytes };
        let is_array = live.storage.is_none();
        let live = Live { value: value.clone().unbind(), ..live };
        let row = Row { is_array, live: Some(live), tag, ..Row::new(tensor, place) };
        // An empty tensor may be a stack's placeholder, and a URL may hold a credential.
        let is_shunned = nbytes == 0 || row.tie().is_some_and(|(storage, _)| self.shunned.contains(&storage));
        Ok((!(row.tensor.name.contains("://") || is_shunned && row.tag.is_none())).then_some(row))
    }
}

/// Digests that another thread may still be taking.
#[pyclass(frozen)]
struct Pending(Mutex<Receiver<Result<scheme::Table>>>);

#[pymethods]
impl Pending {
    fn __call__(&self, py: Python) -> PyResult<Table> {
        let result = py.detach(|| self.0.lock().unwrap_or_else(PoisonError::into_inner).recv());
        Ok(Table(result.map_err(|_| PyValueError::new_err("the digests were taken already"))??))
    }
}

#[pymethods]
#[allow(clippy::needless_pass_by_value)] // PyO3 builds the arguments and hands them over.
impl Columns {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[staticmethod]
    fn of_file(file: &Bound<File>, header: &Header) -> Self {
        let rows = header.0.entries.iter().map(|entry| {
            let offset = header.0.data_start + entry.offset;
            let span = HeldSpan::File(file.clone().unbind(), offset, entry.tensor.nbytes);
            Row::new(entry.tensor.clone(), Place::Host(span))
        });
        Self::of(rows.collect())
    }

    /// Takes pairs of key and value, up to the first that it can't, which it returns.
    fn extend<'py>(
        &mut self,
        intake: &Intake,
        prefix: &Bound<PyString>,
        pairs: Bound<'py, PyIterator>,
        position: usize,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let prefix = prefix.to_str().ok();
        for pair in pairs {
            let pair = pair?;
            let (key, value) = pair.extract()?;
            match prefix.map(|prefix| intake.row(prefix, &key, &value)).transpose()?.flatten() {
                Some(row) => self.push(Row { position, ..row }),
                None => return Ok(Some(pair)),
            }
        }
        Ok(None)
    }

    /// Takes one value, as a copy if it is on the host and no longer than `most`. None if it can't, and
    /// otherwise whether it made a copy.
    fn add(
        &mut self,
        intake: &Intake,
        name: &Bound<PyAny>,
        value: &Bound<PyAny>,
        most: u64,
    ) -> PyResult<Option<bool>> {
        let Some(mut row) = intake.row("", name, value)? else { return Ok(None) };
        if let Place::Host(held) = &row.place
            && row.tensor.nbytes <= most
        {
            (row.place, row.live) = (Place::Copied(self.held.copies.add(held.span())?), None);
        }
        let is_copied = row.live.is_none();
        self.push(row);
        Ok(Some(is_copied))
    }

    /// Takes a tensor that Python has described, by its name, dtype, shape and length.
    fn add_span(&mut self, row: &Bound<PyTuple>, span: HeldSpan) -> PyResult<()> {
        self.push(Row::new(tensor(row)?, Place::Host(span)));
        Ok(())
    }

    /// Takes over the other's rows, which must not be copies.
    fn absorb(&mut self, other: &mut Self) {
        for row in std::mem::take(other).held.rows {
            assert!(!matches!(row.place, Place::Copied(_)), "copies stay with their columns");
            self.push(row);
        }
    }

    fn __len__(&self) -> usize {
        self.held.rows.len()
    }

    #[getter]
    fn nbytes(&self) -> u64 {
        self.nbytes
    }

    fn names(&self) -> Vec<&str> {
        self.held.rows.iter().map(|row| row.tensor.name.as_str()).collect()
    }

    fn tags(&self) -> Vec<Option<&Py<PyAny>>> {
        self.held.rows.iter().map(|row| row.tag.as_ref()).collect()
    }

    /// Bytes that two columns share if they have the same names, dtypes and shapes in the same order.
    fn outline<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        let mut out = Vec::new();
        for row in &self.held.rows {
            row.tensor.describe(&mut out);
            out.push(row.is_array.into());
        }
        PyBytes::new(py, &out)
    }

    /// Whether two rows have one name, or one has a name from among these.
    fn repeats_a_name(&self, others: Vec<Bound<PyString>>) -> bool {
        let mut names: HashSet<_> = others.iter().filter_map(|name| name.to_str().ok()).collect();
        names.reserve(self.held.rows.len());
        !self.held.rows.iter().all(|row| names.insert(&row.tensor.name))
    }

    /// Splits off the rows that may be tied to each other, or to tensors that lie in these storages.
    fn split_off_tied(&mut self, storages: HashSet<usize>) -> Self {
        let mut ties: Vec<_> = self.held.rows.iter().filter_map(Row::tie).collect();
        ties.sort_unstable();
        let shared: HashSet<_> =
            ties.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect();
        self.split_off(|_, row| {
            row.tie().is_some_and(|tie| shared.contains(&tie) || storages.contains(&tie.0))
        })
    }

    /// Splits off the rows of at least this length, but for copies.
    fn split_off_large(&mut self, least: u64) -> Self {
        self.split_off(|_, row| row.tensor.nbytes >= least && !matches!(row.place, Place::Copied(_)))
    }

    /// Splits off the rows whose entry is true.
    fn split_off_each(&mut self, are_taken: Vec<bool>) -> Self {
        self.split_off(|number, _| are_taken[number])
    }

    fn rename(&mut self, names: Vec<String>) {
        for (row, name) in self.held.rows.iter_mut().zip(names) {
            row.tensor.name = name;
        }
    }

    /// Casts each floating row to its entry, if that is a dtype.
    fn cast(&mut self, dtypes: Vec<Option<Bound<PyString>>>) -> PyResult<()> {
        for (row, new) in self.held.rows.iter_mut().zip(dtypes) {
            let new = new.as_ref().map(PyStringMethods::to_str).transpose()?.and_then(dtype::find);
            if let (Some(new), Some(old)) = (new, dtype::find(&row.tensor.dtype))
                && Float::NAMES.contains(&old.name)
                && new.name != old.name
            {
                assert!(row.stored.replace(old).is_none(), "a row is cast once");
                row.tensor.dtype = new.name.into();
                row.tensor.nbytes = row.tensor.nbytes / (old.bits / 8) * (new.bits / 8);
            }
        }
        self.nbytes = self.held.rows.iter().map(|row| row.tensor.nbytes).sum();
        Ok(())
    }

    /// For each row: its name, stored dtype, shape and length, its dtype after any cast, whether NumPy holds it,
    /// its position, and its live object or else its file and offset.
    fn unpacked<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        let unpack = |row: &Row| {
            let origin = match (&row.live, &row.place) {
                (Some(live), _) => live.value.bind(py).clone(),
                (_, Place::Host(HeldSpan::File(file, offset, _))) => {
                    (file, offset).into_pyobject(py)?.into_any()
                }
                _ => return Err(PyValueError::new_err("the row has no origin")),
            };
            let (name, shape) = (&row.tensor.name, PyTuple::new(py, &row.tensor.shape)?);
            let dtype = &*row.tensor.dtype;
            (name, row.stored_dtype(), shape, row.stored_len(), dtype, row.is_array, row.position, origin)
                .into_pyobject(py)
        };
        self.held.rows.iter().map(unpack).collect()
    }

    fn values(&self) -> Vec<Option<&Py<PyAny>>> {
        self.held.rows.iter().map(|row| row.live.as_ref().map(|live| &live.value)).collect()
    }

    /// The devices, if any row is on one. With them, five 64-bit numbers for each row: its device's position or
    /// else -1, its address there, its stored length, its length, and 1 for float32 as bf16 or 2 for another cast.
    fn on_devices<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Option<(Bound<'py, PyList>, Bound<'py, PyBytes>)>> {
        if !self.held.rows.iter().any(|row| matches!(row.place, Place::Device(..))) {
            return Ok(None);
        }
        let (devices, mut out) = (PyDict::new(py), Vec::new());
        for row in &self.held.rows {
            let (mut number, mut address) = (u64::MAX, 0);
            if let Place::Device(device, at) = &row.place {
                number =
                    devices.call_method1(intern!(py, "setdefault"), (device, devices.len()))?.extract()?;
                address = *at;
            }
            let cast =
                row.stored.map_or(0, |old| 2 - u64::from(old.name == "F32" && row.tensor.dtype == "BF16"));
            out.extend([number, address, row.stored_len(), row.tensor.nbytes, cast].map(u64::to_ne_bytes));
        }
        Ok(Some((devices.keys(), PyBytes::new(py, out.as_flattened()))))
    }

    /// Only the names, dtypes and shapes, which keep no memory alive.
    fn listing(&self) -> Table {
        let mut table = scheme::Table::new(Scheme::Tree);
        for row in &self.held.rows {
            table.push(row.tensor.clone(), [0; 32], None);
        }
        Table(table)
    }

    fn digest(&self, py: Python, scheme: &str, run: Run, takes_clues: bool) -> PyResult<Table> {
        let scheme = Scheme::named(scheme)?;
        run.job(py, |engine| self.held.digest(scheme, engine, takes_clues)).map(Table)
    }

    /// If all rows are copies, it empties itself, and they are hashed while the caller goes on.
    fn digest_later(&mut self, py: Python, scheme: &str, threads: usize) -> PyResult<Option<Pending>> {
        if threads < 2 || !self.held.rows.iter().all(|row| matches!(row.place, Place::Copied(_))) {
            return Ok(None);
        }
        let (scheme, kernel, held) = (Scheme::named(scheme)?, sha256::chosen()?, std::mem::take(self).held);
        let job = move || held.digest(scheme, &mut Engine::new(kernel, 1, None), false);
        Ok(Some(Pending(Mutex::new(py.detach(|| engine::behind(threads, job))))))
    }

    /// The digests of the leaves of some ranges, each of which is a row, a start and a stop. With `takes_clues`,
    /// also the rows that those don't prove to be finite.
    fn leaves<'py>(
        &self,
        ranges: &Bound<'py, PyAny>,
        run: Run,
        takes_clues: bool,
    ) -> PyResult<(Bound<'py, PyBytes>, HashSet<u64>)> {
        let (py, ranges) = (ranges.py(), numbers::<3>(ranges)?);
        let (digests, glances) = run.job(py, |engine| {
            self.held.with_spans(|spans| {
                engine.glance_at_leaves(
                    &ranges.iter().map(|range| part(spans, *range)).collect::<Vec<_>>(),
                    takes_clues,
                )
            })
        })?;
        let rows = ranges
            .iter()
            .flat_map(|[row, start, stop]| (*start..*stop).step_by(LEAF as usize).map(move |_| *row));
        let suspects = rows.zip(glances).filter(|(row, glance)| !self.proves_finite(*row, glance));
        Ok((PyBytes::new(py, digests.as_flattened()), suspects.map(|(row, _)| row).collect()))
    }

    /// The same for the bytes of the ranges, each of which also has the place where it goes among `size` bytes.
    fn pack<'py>(
        &self,
        ranges: &Bound<'py, PyAny>,
        size: usize,
        takes_clues: bool,
    ) -> PyResult<(Bound<'py, PyByteArray>, HashSet<u64>)> {
        let (py, ranges, mut suspects) = (ranges.py(), numbers::<4>(ranges)?, HashSet::new());
        let fill = |spans: &[Span], out: &mut [u8]| {
            let mut reader = engine::Reader::default();
            for [row, start, stop, at] in ranges {
                let out = &mut out[at as usize..][..(stop - start) as usize];
                reader.read_into(part(spans, [row, start, stop]), out)?;
                if takes_clues && !self.proves_finite(row, &Glance::at(Vectors::best(), out)) {
                    suspects.insert(row);
                }
            }
            Ok(())
        };
        let packed = PyByteArray::new_with(py, size, |out| {
            Ok(py.detach(|| self.held.with_spans(|spans| fill(spans, out)))?)
        })?;
        Ok((packed, suspects))
    }
}

impl Columns {
    fn proves_finite(&self, row: u64, glance: &Glance) -> bool {
        glance.is_finite(&self.held.rows[row as usize].tensor.dtype)
    }
}

/// Puts together `size` bytes from runs of `source`. Each copy is an offset there, from which the runs lie end to
/// end, the place of the first run, the length and the number of the runs, and the step between their places.
#[pyfunction]
fn interleave<'py>(
    source: &Bound<'py, PyAny>,
    copies: &Bound<PyAny>,
    size: usize,
) -> PyResult<Bound<'py, PyBytes>> {
    let (py, source, copies) = (source.py(), Memory::exported(source)?, numbers::<5>(copies)?);
    PyBytes::new_with(py, size, |out| {
        py.detach(|| {
            for [from, to, len, count, step] in copies.iter().map(|copy| copy.map(|each| each as usize)) {
                for (number, run) in source.bytes()[from..][..len * count].chunks_exact(len).enumerate() {
                    out[to + number * step..][..len].copy_from_slice(run);
                }
            }
        });
        Ok(())
    })
}

/// The `tree` digests of a listing's tensors, from the digests of all their leaves.
#[pyfunction]
#[allow(clippy::needless_pass_by_value)]
fn join_leaves(py: Python, listing: &Table, leaves: HeldSpan, run: Run) -> PyResult<Table> {
    run.job(py, |engine| {
        let mut hasher = Hasher::new(Scheme::Tree, listing.0.tensors.clone(), |_| None)?;
        hasher.add_all_leaves(engine, leaves.span())?;
        hasher.finish(engine).map(Table)
    })
}

pub(super) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Columns>()?;
    module.add_class::<Intake>()?;
    module.add_class::<Reader>()?;
    module.add_function(wrap_pyfunction!(interleave, module)?)?;
    module.add_function(wrap_pyfunction!(join_leaves, module)?)
}
