//! The digests of a set of tensors. Python gets an object for a tensor only if it asks for that one.

use std::collections::HashSet;
use std::collections::hash_map::{Entry, HashMap};

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString, PyTuple};

use crate::dtype;
use crate::scheme::{self, Clues, Scheme, Tensor, hex};

/// Reads a tensor from a tuple that starts with name, dtype, shape and length.
pub(super) fn tensor(row: &Bound<PyTuple>) -> PyResult<Tensor> {
    let shape = row.get_borrowed_item(2)?;
    Ok(Tensor {
        name: row.get_borrowed_item(0)?.extract()?,
        dtype: dtype::intern(row.get_borrowed_item(1)?.extract()?),
        shape: shape.cast::<PyTuple>()?.iter_borrowed().map(Borrowed::extract).collect::<PyResult<_>>()?,
        nbytes: row.get_borrowed_item(3)?.extract()?,
    })
}

#[pyclass(frozen)]
pub(super) struct Table(pub scheme::Table);

impl Table {
    fn row_at<'py>(&self, py: Python<'py>, at: usize) -> PyResult<Bound<'py, PyTuple>> {
        let Tensor { name, dtype, shape, nbytes } = &self.0.tensors[at];
        (name, &**dtype, PyTuple::new(py, shape)?, nbytes, hex(&self.0.digests[at])).into_pyobject(py)
    }

    fn name_at(&self, at: usize) -> &str {
        &self.0.tensors[at].name
    }
}

#[pymethods]
#[allow(clippy::needless_pass_by_value)] // PyO3 builds the arguments and hands them over.
impl Table {
    /// Each row is name, dtype, shape, length and digest in hex.
    #[new]
    fn new(scheme: &str, rows: Vec<Bound<PyTuple>>) -> PyResult<Self> {
        let mut table = scheme::Table::new(Scheme::named(scheme)?);
        for row in rows {
            let digest = scheme::from_hex(row.get_borrowed_item(4)?.extract()?);
            table.push(tensor(&row)?, digest.ok_or_else(|| PyValueError::new_err("not a digest"))?, None);
        }
        Ok(Self(table))
    }

    #[staticmethod]
    fn join(scheme: &str, tables: Vec<PyRef<Self>>) -> PyResult<Self> {
        let mut whole = scheme::Table::new(Scheme::named(scheme)?);
        for Self(table) in tables.iter().map(|table| &**table) {
            whole.tensors.extend_from_slice(&table.tensors);
            whole.digests.extend_from_slice(&table.digests);
            whole.clues.extend_from_slice(&table.clues);
        }
        Ok(Self(whole))
    }

    /// The same tensors with other digests. If `suspects` are given, all others have been proved finite.
    fn with_digests(&self, digests: &[u8], suspects: Option<Vec<usize>>) -> Self {
        let mut table = self.0.clone();
        table.digests.copy_from_slice(digests.as_chunks().0);
        table.clues.fill(suspects.as_ref().map(|_| Clues { is_finite: true, sum: None }));
        for at in suspects.unwrap_or_default() {
            table.clues[at] = None;
        }
        Self(table)
    }

    /// A table for each tensor.
    fn each_row(&self) -> Vec<Self> {
        let alone = |at: usize| {
            let mut table = scheme::Table::new(self.0.scheme);
            table.push(self.0.tensors[at].clone(), self.0.digests[at], self.0.clues[at]);
            Self(table)
        };
        (0..self.0.tensors.len()).map(alone).collect()
    }

    fn digests<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.0.digests.as_flattened())
    }

    #[staticmethod]
    fn from_json(py: Python, text: &[u8]) -> Option<(Self, String)> {
        py.detach(|| scheme::Table::from_json(text)).map(|(table, rest)| (Self(table), rest))
    }

    fn to_json(&self, py: Python) -> String {
        py.detach(|| self.0.to_json())
    }

    fn __len__(&self) -> usize {
        self.0.tensors.len()
    }

    fn __contains__(&self, name: &Bound<PyAny>) -> bool {
        name.extract().is_ok_and(|name| self.0.position(name).is_some())
    }

    /// The name and shape of each tensor that has no bytes.
    fn empty_tensors(&self) -> Vec<(&str, Vec<u64>)> {
        let empty = self.0.tensors.iter().filter(|tensor| tensor.nbytes == 0);
        empty.map(|tensor| (tensor.name.as_str(), tensor.shape.to_vec())).collect()
    }

    fn aggregate(&self, py: Python) -> PyResult<String> {
        Ok(hex(&py.detach(|| self.0.aggregate())?))
    }

    fn rows<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        (0..self.0.tensors.len()).map(|at| self.row_at(py, at)).collect()
    }

    fn row<'py>(&self, name: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let at = name.extract().ok().and_then(|name| self.0.position(name));
        at.map(|at| self.row_at(name.py(), at)).transpose()
    }

    /// In their order.
    fn names(&self) -> Vec<&str> {
        self.0.name_order().iter().map(|&at| self.name_at(at)).collect()
    }

    /// Its tensors that the other lacks or has otherwise.
    fn unlike(&self, other: &Self) -> Vec<&str> {
        self.0.unlike(&other.0).map(|at| self.name_at(at)).collect()
    }

    /// Its tensors that have one of these digests.
    fn holding(&self, digests: Vec<String>) -> Vec<&str> {
        let wanted: HashSet<_> = digests.iter().filter_map(|digest| scheme::from_hex(digest)).collect();
        let found = self.0.name_order().iter().filter(|&&at| wanted.contains(&self.0.digests[at]));
        found.map(|&at| self.name_at(at)).collect()
    }

    /// The digests of the same.
    fn digests_unlike(&self, other: &Self) -> Vec<String> {
        self.0.unlike(&other.0).map(|at| hex(&self.0.digests[at])).collect()
    }

    /// Whether both have the same names, dtypes and shapes.
    fn has_layout_of(&self, other: &Self) -> bool {
        let ours = self.0.name_order().iter().map(|&at| &self.0.tensors[at]);
        ours.eq(other.0.name_order().iter().map(|&at| &other.0.tensors[at]))
    }

    /// The tensors that the digest's pass has not proved to be finite.
    fn suspects(&self) -> Vec<&str> {
        let is_suspect = |at: &usize| !self.0.clues[*at].is_some_and(|clues| clues.is_finite);
        (0..self.0.tensors.len()).filter(is_suspect).map(|at| self.name_at(at)).collect()
    }

    /// Whether the tensor is proved to be finite, and the sum of its nibbles if that was taken.
    fn clues(&self, name: &str) -> (bool, Option<u64>) {
        let clues = self.0.position(name).and_then(|at| self.0.clues[at]);
        clues.map_or((false, None), |clues| (clues.is_finite, clues.sum))
    }

    /// The weight checker's two dicts: each name's digest, and its metadata. `spell` names a dtype.
    fn checker_reply<'py>(
        &self,
        spell: &Bound<'py, PyAny>,
    ) -> PyResult<(Bound<'py, PyDict>, Bound<'py, PyDict>)> {
        let py = spell.py();
        let (checksums, metadata, mut spelled) = (PyDict::new(py), PyDict::new(py), HashMap::new());
        for (tensor, digest) in self.0.tensors.iter().zip(&self.0.digests) {
            let (name, digest) = (PyString::new(py, &tensor.name), PyString::new(py, &hex(digest)));
            let dtype = match spelled.entry(&tensor.dtype) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(spell.call1((&*tensor.dtype,))?),
            };
            let entry = PyDict::new(py);
            entry.set_item(intern!(py, "name"), &name)?;
            entry
                .set_item(intern!(py, "shape"), PyList::new(py, tensor.torch_shape().unwrap_or_default())?)?;
            entry.set_item(intern!(py, "dtype"), &*dtype)?;
            entry.set_item(intern!(py, "sha256"), &digest)?;
            checksums.set_item(&name, digest)?;
            metadata.set_item(name, entry)?;
        }
        Ok((checksums, metadata))
    }
}
