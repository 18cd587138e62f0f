//! The private module `rxhash._native._core`. It converts arguments and releases the interpreter.

mod buffer;
mod columns;
mod files;
mod hashing;
mod modules;
mod reader;
mod table;
mod values;

use pyo3::exceptions::{PyKeyboardInterrupt, PyOSError};
use pyo3::prelude::*;

use crate::engine::{self, Engine};
use crate::{Cause, Error, dtype, sha256};

pyo3::import_exception!(rxhash._errors, FormatError);
pyo3::import_exception!(rxhash._errors, IdTooLargeError);
pyo3::import_exception!(rxhash._errors, NeedsOptionError);
pyo3::import_exception!(rxhash._errors, PlaceholderError);
pyo3::import_exception!(rxhash._errors, UnreadFormatError);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Io { path, source } => {
                let text = source.to_string();
                let cause = text.split(" (os error").next().unwrap_or_default().to_owned();
                let (code, path) = (source.raw_os_error(), path.into_os_string());
                if cfg!(windows) {
                    PyOSError::new_err((code, cause, path, code))
                } else {
                    PyOSError::new_err((code, cause, path))
                }
            }
            Error::Format(text) | Error::Setting(text) => FormatError::new_err(text),
            Error::Refused(Cause::NeedsLenient, text) => NeedsOptionError::new_err(text),
            Error::Refused(Cause::UnreadFormat, text) => UnreadFormatError::new_err(text),
            Error::Refused(Cause::Placeholder, text) => PlaceholderError::new_err(text),
            Error::Refused(Cause::IdTooLarge, text) => IdTooLargeError::new_err(text),
            Error::Cancelled => PyKeyboardInterrupt::new_err(()),
        }
    }
}

/// How to run a job: a thread count, and a function that takes the bytes done so far.
#[derive(FromPyObject)]
struct Run(usize, Option<Py<PyAny>>);

impl Run {
    /// Runs `job` without the interpreter. A signal handler or progress function that raises
    /// cancels it, and the exception is passed on.
    fn job<T: Send>(
        &self,
        py: Python,
        job: impl FnOnce(&mut Engine) -> crate::Result<T> + Send,
    ) -> PyResult<T> {
        // Chosen while attached, so that Python can't fork in the middle of the first-use check.
        let kernel = sha256::chosen()?;
        let mut raised = None;
        let outcome = py.detach(|| {
            let mut watcher = |done: u64| {
                let poll = |py: Python| {
                    py.check_signals()?;
                    self.1.as_ref().map_or(Ok(()), |progress| progress.call1(py, (done,)).map(drop))
                };
                raised = Python::try_attach(poll).and_then(Result::err);
                raised.is_none()
            };
            job(&mut Engine::new(kernel, self.0, Some(&mut watcher)))
        });
        raised.map_or_else(|| Ok(outcome?), Err)
    }
}

/// The name and the lane count of the kernel in use.
#[pyfunction]
fn kernel() -> PyResult<(&'static str, usize)> {
    let kernel = sha256::chosen()?;
    Ok((kernel.name(), kernel.lanes()))
}

#[pyfunction]
fn kernels() -> Vec<&'static str> {
    sha256::available().map(sha256::Kernel::name).collect()
}

#[pyfunction]
fn default_threads() -> PyResult<usize> {
    Ok(engine::default_threads()?)
}

#[pyfunction]
fn is_json(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

#[pymodule(gil_used = true)]
fn _core(module: &Bound<PyModule>) -> PyResult<()> {
    let dtypes: Vec<_> = dtype::DTYPES.iter().map(|dtype| (dtype.name, dtype.bits, dtype.torch)).collect();
    module.add("DTYPES", dtypes)?;
    module.add("LEAF", engine::LEAF)?;
    module.add("PROBE", crate::safetensors::PROBE)?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(kernel, module)?)?;
    module.add_function(wrap_pyfunction!(kernels, module)?)?;
    module.add_function(wrap_pyfunction!(default_threads, module)?)?;
    module.add_function(wrap_pyfunction!(is_json, module)?)?;
    columns::register(module)?;
    modules::register(module)?;
    files::register(module)?;
    values::register(module)?;
    hashing::register(module)
}
