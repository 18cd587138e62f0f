//! Casts, gathers and statistics, and the widening of token ids.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::Run;
use super::buffer::HeldSpan;
use crate::engine::{Cast, Computed, Elements, Gather, HasSpan, Reader};
use crate::scheme::hex;
use crate::tokens::{self, IdType};
use crate::values::{self, Float, Layout, Number};

/// How to make bytes from others. With an offset and a length, it is a span.
#[pyclass(frozen)]
pub(super) struct Recipe {
    pub computed: Box<dyn Computed + Send>,
    size: u64,
    width: u64,
}

impl Recipe {
    pub fn check_range(&self, offset: u64, len: u64) -> PyResult<()> {
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.size);
        if is_inside && offset.is_multiple_of(self.width) && len.is_multiple_of(self.width) {
            return Ok(());
        }
        Err(PyValueError::new_err("the range is not one of whole elements of the recipe"))
    }
}

#[pymethods]
impl Recipe {
    #[staticmethod]
    fn cast(source: HeldSpan, dtype: &str, to: &str) -> PyResult<Self> {
        let (from, to) = (Float::named(dtype)?, Float::named(to)?);
        let (count, width) = (source.span().size() / from.width() as u64, to.width() as u64);
        Ok(Self { computed: Box::new(Cast { source, from, to }), size: count * width, width })
    }

    /// Each axis is a length and a step in bytes. The last one is an element's own bytes.
    #[staticmethod]
    fn gather(storage: HeldSpan, first: usize, mut axes: Vec<(usize, isize)>) -> PyResult<Self> {
        let width = axes.pop().map_or(0, |(width, _)| width);
        let layout = Layout::new(first, &axes, width, storage.span().size() as usize)?;
        Ok(Self { size: layout.size(), computed: Box::new(Gather { storage, layout }), width: width as u64 })
    }
}

/// A copy of the bytes of a span.
#[pyfunction]
#[allow(clippy::needless_pass_by_value)] // PyO3 builds the arguments and hands them over.
fn read(py: Python<'_>, span: HeldSpan) -> PyResult<Bound<'_, PyBytes>> {
    let span = span.span();
    PyBytes::new_with(py, span.size() as usize, |out| {
        Ok(py.detach(|| Reader::default().read_into(span, out))?)
    })
}

fn elements((span, dtype): &(HeldSpan, String)) -> crate::Result<Elements<'_>> {
    Ok(Elements { dtype: Number::named(dtype)?, span: span.span() })
}

/// The count of differing elements, of new NaNs and of new infinities; the largest error and its
/// index; and the norms of the errors and of the expected values.
type Comparison = (u64, u64, u64, f64, Option<u64>, f64, f64);

/// Each side is a span and its dtype.
#[pyfunction]
#[allow(clippy::needless_pass_by_value)]
fn compare(
    py: Python,
    expected: (HeldSpan, String),
    actual: (HeldSpan, String),
    run: Run,
) -> PyResult<Comparison> {
    let (expected, actual) = (elements(&expected)?, elements(&actual)?);
    let found = run.job(py, |engine| engine.compare(expected, actual))?;
    Ok((
        found.differing,
        found.new_nan,
        found.new_infinite,
        found.largest,
        found.worst,
        found.error_norm,
        found.norm,
    ))
}

#[pyfunction]
#[allow(clippy::needless_pass_by_value)]
fn are_equal(py: Python, pairs: Vec<(HeldSpan, HeldSpan)>, run: Run) -> PyResult<Vec<bool>> {
    let pairs: Vec<_> = pairs.iter().map(|(old, new)| (old.span(), new.span())).collect();
    run.job(py, |engine| engine.are_equal(&pairs))
}

#[pyfunction]
#[allow(clippy::needless_pass_by_value)]
fn find(py: Python, span: HeldSpan, wanted: &[u8], width: usize, run: Run) -> PyResult<Vec<u64>> {
    run.job(py, |engine| engine.find(span.span(), wanted, width))
}

/// The counts of NaN, infinity and zeros, and the largest magnitude and the norm of the rest; and the runs of zero bytes.
type Survey = (u64, u64, u64, f64, f64, Vec<(usize, usize)>);

/// Each tensor is a span and its dtype.
#[pyfunction]
#[allow(clippy::needless_pass_by_value)]
fn survey(py: Python, tensors: Vec<(HeldSpan, String)>, run: Run) -> PyResult<Vec<Survey>> {
    let tensors = tensors.iter().map(elements).collect::<crate::Result<Vec<_>>>()?;
    let found = run.job(py, |engine| engine.survey(&tensors))?;
    Ok(found
        .into_iter()
        .map(|(each, runs)| (each.nan, each.infinite, each.zeros, each.largest, each.norm, runs))
        .collect())
}

#[pyclass(frozen)]
struct Locator(values::Locator);

/// The fields of the core's `Location`.
type Location = (u64, (u64, u64), Vec<Vec<(u64, u64)>>, Vec<String>, bool, bool, bool);

#[pymethods]
#[allow(clippy::needless_pass_by_value)]
impl Locator {
    #[new]
    fn new(shape: Vec<u64>, width: usize, weighs: bool) -> Self {
        assert!(!shape.is_empty() && !shape.contains(&0) && width.is_power_of_two() && width <= 16);
        Self(values::Locator::new(&shape, width, weighs))
    }

    /// Each range is the number of its first element, and the expected and the actual span.
    fn add(&self, py: Python, ranges: Vec<(u64, HeldSpan, HeldSpan)>, run: Run) -> PyResult<()> {
        let ranges: Vec<_> =
            ranges.iter().map(|(first, old, new)| (*first, old.span(), new.span())).collect();
        for (first, old, new) in &ranges {
            assert!(
                old.size() == new.size() && first + old.size() / self.0.width as u64 <= self.0.elements()
            );
        }
        run.job(py, |engine| engine.locate(&self.0, &ranges))
    }

    fn is_everywhere(&self) -> bool {
        self.0.is_everywhere()
    }

    fn location(&self) -> Location {
        let found = self.0.location();
        let [elements, nibbles] = found.is_balanced;
        (found.count, found.flat, found.runs, found.map, found.is_zeros, elements, nibbles)
    }
}

#[pyfunction]
#[allow(clippy::needless_pass_by_value)]
fn window_digests(
    py: Python,
    ids: HeldSpan,
    dtype: &str,
    starts: Vec<u64>,
    length: u64,
    run: Run,
) -> PyResult<Vec<String>> {
    run.job(py, |engine| {
        let digests = tokens::window_digests(engine, ids.span(), IdType::named(dtype)?, &starts, length)?;
        Ok(digests.iter().map(hex).collect())
    })
}

pub(super) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(window_digests, module)?)?;
    module.add("FLOATS", Float::NAMES)?;
    module.add("MAP", values::MAP)?;
    module.add_class::<Locator>()?;
    module.add_class::<Recipe>()?;
    module.add_function(wrap_pyfunction!(read, module)?)?;
    module.add_function(wrap_pyfunction!(are_equal, module)?)?;
    module.add_function(wrap_pyfunction!(find, module)?)?;
    module.add_function(wrap_pyfunction!(compare, module)?)?;
    module.add_function(wrap_pyfunction!(survey, module)?)
}
