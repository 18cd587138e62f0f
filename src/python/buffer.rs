//! The boundary at which Python's memory becomes a Rust slice.
#![allow(unsafe_code)]

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyTuple};

use super::files::File;
use super::values::Recipe;
use crate::engine::{HasSpan, Span};

/// Contiguous memory that Python owns.
pub(super) struct Memory {
    address: usize,
    len: usize,
    /// While this is held, the exporter can't free or resize the memory.
    _export: Option<PyUntypedBuffer>,
}

impl Memory {
    /// The caller holds whatever keeps it alive.
    pub fn at(address: usize, len: usize) -> PyResult<Self> {
        if address == 0 && len > 0 {
            return Err(PyValueError::new_err("the address is null"));
        }
        Ok(Self { address, len, _export: None })
    }

    pub fn exported(object: &Bound<PyAny>) -> PyResult<Self> {
        let export = PyUntypedBuffer::get(object)?;
        if !export.is_c_contiguous() {
            return Err(PyValueError::new_err("the buffer is not contiguous"));
        }
        let (address, len) = (export.buf_ptr().expose_provenance(), export.len_bytes());
        Ok(Self { address, len, _export: Some(export) })
    }

    pub fn bytes(&self) -> &[u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the memory is `len` readable bytes, and lives as long as `self`. An export
        // guarantees that. A bare address comes from a strided NumPy array that is held, or from
        // the torch source, which checks it against the storage's size and holds the tensor.
        // torch has no export that pins a storage
        // for a while only, so the docs forbid freeing a storage during a digest.
        //
        // The interpreter is released while we read, so another thread can write to the memory.
        // That is a data race which no extension can prevent, and `hashlib` has it too. The bytes
        // only feed arithmetic, never an address or a length, so it yields a digest of mixed
        // contents and nothing worse.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), self.len) }
    }
}

/// A byte range as Python gives it: a buffer, `(address, length)`, or a `File` or a `Recipe` with an
/// offset and a length.
pub(super) enum HeldSpan {
    Memory(Memory),
    /// Exporting a buffer costs more than hashing a few blocks, and `bytes` needs no export.
    Bytes(PyBackedBytes),
    File(Py<File>, u64, u64),
    Computed(Py<Recipe>, u64, u64),
}

impl HasSpan for HeldSpan {
    fn span(&self) -> Span<'_> {
        match self {
            Self::Memory(memory) => Span::Memory(memory.bytes()),
            Self::Bytes(bytes) => Span::Memory(bytes),
            Self::Computed(recipe, offset, len) => {
                Span::Computed { recipe: &*recipe.get().computed, offset: *offset, len: *len }
            }
            Self::File(file, offset, len) => Span::File { file: &file.get().0, offset: *offset, len: *len },
        }
    }
}

impl<'py> FromPyObject<'_, 'py> for HeldSpan {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match object.cast::<PyTuple>().map(|tuple| tuple.len()) {
            Ok(2) => {
                let (address, len) = object.extract()?;
                Memory::at(address, len).map(Self::Memory)
            }
            Ok(_) => {
                let (source, offset, len): (Bound<PyAny>, u64, u64) = object.extract()?;
                if let Ok(file) = source.cast::<File>() {
                    return Ok(Self::File(file.clone().unbind(), offset, len));
                }
                let recipe = source.cast_into::<Recipe>()?;
                recipe.get().check_range(offset, len)?;
                Ok(Self::Computed(recipe.unbind(), offset, len))
            }
            Err(_) if object.is_exact_instance_of::<PyBytes>() => {
                object.extract().map(Self::Bytes).map_err(Into::into)
            }
            Err(_) => Memory::exported(&object).map(Self::Memory),
        }
    }
}
