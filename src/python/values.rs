//! Work on the values of tensors, where the rest of the core sees only bytes.

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::buffer::Memory;
use crate::cast::Float;

#[pyfunction]
fn cast<'py>(py: Python<'py>, values: &Bound<PyAny>, dtype: &str, to: &str) -> PyResult<Bound<'py, PyBytes>> {
    let (values, dtype, to) = (Memory::exported(values)?, Float::named(dtype)?, Float::named(to)?);
    let input = values.bytes();
    PyBytes::new_with(py, input.len() / dtype.width() * to.width(), |output| {
        py.detach(|| dtype.cast(input, to, output));
        Ok(())
    })
}

pub(super) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("FLOATS", Float::NAMES)?;
    module.add_function(wrap_pyfunction!(cast, module)?)
}
