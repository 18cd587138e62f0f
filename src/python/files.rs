//! Files, and the headers of safetensors and GGUF files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyTuple};

use crate::engine::{Reader, SourceFile, Span};
use crate::{gguf, safetensors};

#[pyclass(frozen)]
pub(super) struct File(pub SourceFile);

#[pymethods]
impl File {
    #[new]
    fn new(py: Python, path: PathBuf) -> PyResult<Self> {
        Ok(Self(py.detach(|| SourceFile::new(path))?))
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read<'py>(&self, py: Python<'py>, offset: u64, len: usize) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(py, len, |out| {
            Ok(py.detach(|| {
                Reader::default().read_into(Span::File { file: &self.0, offset, len: len as u64 }, out)?;
                self.0.check_unchanged()
            })?)
        })
    }

    fn check_unchanged(&self) -> PyResult<()> {
        Ok(self.0.check_unchanged()?)
    }
}

#[pyclass]
pub(super) struct Header(pub safetensors::Header);

#[pymethods]
impl Header {
    #[staticmethod]
    fn read(py: Python, file: &File, lenient: bool) -> PyResult<Self> {
        Ok(Self(py.detach(|| safetensors::Header::read(&file.0, lenient))?))
    }

    #[staticmethod]
    fn json_length(start: &[u8], label: &str) -> PyResult<u64> {
        Ok(safetensors::json_length(start).map_err(|error| error.about(label))?)
    }

    #[staticmethod]
    fn parse(py: Python, text: &[u8], len: u64, lenient: bool, label: &str) -> PyResult<Self> {
        let header = py.detach(|| safetensors::Header::parse(text, len, lenient));
        Ok(Self(header.map_err(|error| error.about(label))?))
    }

    fn check_size(&mut self, size: u64, label: &str) -> PyResult<()> {
        Ok(self.0.check_size(size).map_err(|error| error.about(label))?)
    }

    #[getter]
    fn data_start(&self) -> u64 {
        self.0.data_start
    }

    #[getter]
    fn data_len(&self) -> u64 {
        self.0.data_len
    }

    fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.0.warnings)
    }

    fn metadata(&self) -> std::collections::HashMap<String, String> {
        self.0.metadata.clone()
    }

    fn names(&self) -> Vec<&str> {
        self.0.entries.iter().map(|entry| entry.tensor.name.as_str()).collect()
    }

    fn entries<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        entry_list(py, &self.0.entries, self.0.data_start)
    }
}

/// `(name, dtype, shape, nbytes, offset in the file)` for each tensor, in the order of the data.
fn entry_list<'py>(
    py: Python<'py>,
    entries: &[safetensors::Entry],
    data_start: u64,
) -> PyResult<Bound<'py, PyList>> {
    let list = PyList::empty(py);
    for safetensors::Entry { tensor, offset } in entries {
        let (shape, offset) = (PyTuple::new(py, &tensor.shape)?, offset.saturating_add(data_start));
        list.append((&tensor.name, &*tensor.dtype, shape, tensor.nbytes, offset))?;
    }
    Ok(list)
}

#[pyclass(frozen)]
struct GgufHeader(gguf::Header);

#[pymethods]
impl GgufHeader {
    #[staticmethod]
    fn parse(py: Python, start: &[u8], is_whole_file: bool, label: &str) -> PyResult<Option<Self>> {
        let header = py.detach(|| gguf::Header::parse(start, is_whole_file));
        Ok(header.map_err(|error| error.about(label))?.map(Self))
    }

    fn trailing_bytes(&self, size: u64, label: &str) -> PyResult<u64> {
        Ok(self.0.trailing_bytes(size).map_err(|error| error.about(label))?)
    }

    #[getter]
    fn data_start(&self) -> u64 {
        self.0.data_start
    }

    #[getter]
    fn padded_end(&self) -> u64 {
        self.0.padded_end
    }

    fn metadata(&self) -> BTreeMap<String, gguf::Value> {
        self.0.metadata.clone()
    }

    fn in_full(&self, start: &[u8], key: &str) -> Option<gguf::Value> {
        self.0.in_full(start, key)
    }

    fn entries<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        entry_list(py, &self.0.entries, self.0.data_start)
    }
}

pub(super) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<File>()?;
    module.add_class::<GgufHeader>()?;
    module.add_class::<Header>()
}
