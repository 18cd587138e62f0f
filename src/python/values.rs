//! Work on the values of tensors, where the rest of the core sees only bytes.

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::Run;
use super::buffer::{HeldSpan, Memory};
use crate::cast::Float;
use crate::scheme::hex;
use crate::tokens::{self, IdType};

#[pyfunction]
fn cast<'py>(py: Python<'py>, values: &Bound<PyAny>, dtype: &str, to: &str) -> PyResult<Bound<'py, PyBytes>> {
    let (values, dtype, to) = (Memory::exported(values)?, Float::named(dtype)?, Float::named(to)?);
    let input = values.bytes();
    PyBytes::new_with(py, input.len() / dtype.width() * to.width(), |output| {
        py.detach(|| dtype.cast(input, to, output));
        Ok(())
    })
}

#[pyfunction]
#[allow(clippy::needless_pass_by_value)] // PyO3 builds the arguments and hands them over.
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
    module.add_function(wrap_pyfunction!(cast, module)?)
}
