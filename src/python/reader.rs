//! Finds the bytes of torch's tensors and NumPy's arrays. Whatever needs any care is left to Python.

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyTuple};

use super::buffer::{HeldSpan, Memory};
use crate::dtype::{self, Dtype};
use crate::scheme::Shape;

/// Where a tensor's bytes lie, as one range.
pub(super) enum Place {
    Host(HeldSpan),
    /// A torch device, and an address there.
    Device(Py<PyAny>, u64),
    /// An offset among the copies that its columns own.
    Copied(usize),
}

/// The live object behind a tensor.
pub(super) struct Live {
    pub value: Py<PyAny>,
    /// A torch tensor's, which keeps the memory alive even if someone assigns to `.data`.
    pub storage: Option<Py<PyAny>>,
    pub address: u64,
}

pub(super) struct Found {
    pub dtype: &'static Dtype,
    pub shape: Shape,
    pub nbytes: u64,
    pub place: Place,
    pub live: Live,
}

#[pyclass(frozen)]
pub(super) struct Reader {
    /// For each type that it reads, whether that is torch's.
    types: Py<PyDict>,
    /// The position in `DTYPES` of each dtype object.
    dtypes: Py<PyDict>,
    /// A torch tensor may have attributes of these types, unless their names mark it as a shard.
    inert: Py<PyFrozenSet>,
    marks: Py<PyFrozenSet>,
}

impl Reader {
    /// An error only means that the value is odd, as a sparse tensor is.
    pub fn read(&self, value: &Bound<PyAny>) -> PyResult<Option<Found>> {
        let py = value.py();
        let Some(is_torch) = self.types.bind(py).get_item(value.get_type())? else { return Ok(None) };
        let found = || {
            let Some(number) = self.dtypes.bind(py).get_item(value.getattr(intern!(py, "dtype"))?)? else {
                return Ok(None);
            };
            let dtype = &dtype::DTYPES[number.extract::<usize>()?];
            let sizes = value.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>()?;
            let shape: Shape = sizes.iter_borrowed().map(Borrowed::extract).collect::<PyResult<_>>()?;
            let Some(nbytes) = shape.iter().try_fold(dtype.bits / 8, |bytes, &size| bytes.checked_mul(size))
            else {
                return Ok(None);
            };
            let placed =
                if is_torch.is_truthy()? { self.tensor(value, nbytes)? } else { Some(array(value)?) };
            Ok(placed.map(|(place, live)| Found { dtype, shape, nbytes, place, live }))
        };
        found().or_else(
            |error: PyErr| if error.is_instance_of::<PyException>(py) { Ok(None) } else { Err(error) },
        )
    }

    fn tensor(&self, value: &Bound<PyAny>, nbytes: u64) -> PyResult<Option<(Place, Live)>> {
        let py = value.py();
        for (name, attribute) in value.getattr(intern!(py, "__dict__"))?.cast_into::<PyDict>()? {
            if self.marks.bind(py).contains(name)? || !self.inert.bind(py).contains(attribute.get_type())? {
                return Ok(None);
            }
        }
        let holds = |method| value.call_method0(method)?.is_truthy();
        if !holds(intern!(py, "is_contiguous"))? || holds(intern!(py, "is_neg"))? {
            return Ok(None);
        }
        let storage = value.call_method0(intern!(py, "untyped_storage"))?;
        let address: u64 = value.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let start: u64 = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let size: u64 = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
        // A storage that was freed is shorter than its tensor, and one on the meta device has no address.
        let end = address.checked_sub(start).and_then(|offset| offset.checked_add(nbytes));
        if nbytes > 0 && (start == 0 || end.is_none_or(|end| end > size)) {
            return Ok(None);
        }
        let place = if value.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            Place::Host(HeldSpan::Memory(Memory::at(address as usize, nbytes as usize)?))
        } else {
            Place::Device(value.getattr(intern!(py, "device"))?.unbind(), address)
        };
        Ok(Some((place, Live { value: value.clone().unbind(), storage: Some(storage.unbind()), address })))
    }
}

fn array(value: &Bound<PyAny>) -> PyResult<(Place, Live)> {
    let live = Live { value: value.clone().unbind(), storage: None, address: 0 };
    Ok((Place::Host(HeldSpan::Memory(Memory::exported(value)?)), live))
}

#[pymethods]
impl Reader {
    #[new]
    fn new(types: Py<PyDict>, dtypes: Py<PyDict>, inert: Py<PyFrozenSet>, marks: Py<PyFrozenSet>) -> Self {
        Self { types, dtypes, inert, marks }
    }

    /// The bytes of a value that lies in the host's memory. The caller must hold it.
    fn span<'py>(&self, value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(match self.read(value)? {
            Some(Found { place: Place::Host(_), live: Live { storage: None, .. }, .. }) => {
                Some(value.clone())
            }
            Some(Found { place: Place::Host(_), live, nbytes: nbytes @ 1.., .. }) => {
                Some((live.address, nbytes).into_pyobject(value.py())?.into_any())
            }
            _ => None,
        })
    }
}
