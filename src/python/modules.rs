//! The loop of the walk over a torch module's tree. It fills Python's `Survey`, which looks at each odd module.

use pyo3::exceptions::PyRecursionError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyFrozenSet, PyFunction, PyInt, PyList, PyString, PyTuple};

const MAX_DEPTH: usize = 500;

type Object<'py> = Bound<'py, PyAny>;

/// These are the survey's own attributes.
#[derive(FromPyObject)]
struct Findings<'py> {
    entries: Bound<'py, PyDict>,
    unsaved: Bound<'py, PyDict>,
    buffers: Bound<'py, PyDict>,
    attributes: Bound<'py, PyDict>,
    prefixes: Bound<'py, PyDict>,
    modules: Bound<'py, PyList>,
    hooked: Bound<'py, PyList>,
    /// The classes whose modules need no look, unless they have hooks or a telling attribute.
    usual: Bound<'py, PyDict>,
    look_at: Object<'py>,
}

struct Walk<'py> {
    found: Findings<'py>,
    /// The attributes that every module has, in their order.
    standard: Vec<Object<'py>>,
    is_standard: Bound<'py, PyFrozenSet>,
    telling: Bound<'py, PyFrozenSet>,
    count: usize,
}

fn is_scalar(value: &Object) -> bool {
    value.is_none()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyString>()
}

/// Whether it plainly holds no tensor, which spares Python a look at it.
fn is_inert(value: &Object) -> bool {
    let holds_nothing = |each: Object| is_scalar(&each) || each.is_instance_of::<PyFunction>();
    if let Ok(dict) = value.cast_exact::<PyDict>() {
        return dict.iter().all(|(_, each)| holds_nothing(each));
    }
    value.cast_exact::<PyTuple>().map_or_else(|_| is_scalar(value), |tuple| tuple.iter().all(holds_nothing))
}

fn has_any(own: &Bound<PyDict>, hooks: &Bound<PyString>) -> PyResult<bool> {
    own.get_item(hooks)?.map_or(Ok(false), |hooks| hooks.is_truthy())
}

/// Visits the items that are not None. A scripted module has wrappers in the place of dicts.
fn each_item<'py>(
    own: &Bound<'py, PyDict>,
    key: &Bound<'py, PyString>,
    mut visit: impl FnMut(Object<'py>, Object<'py>) -> PyResult<()>,
) -> PyResult<()> {
    let holder = own.as_any().get_item(key)?;
    // They are copied, since the visit runs Python, which could change a dict under an iterator of ours.
    let items: Vec<(Object, Object)> = if let Ok(dict) = holder.cast_exact::<PyDict>() {
        dict.iter().collect()
    } else {
        let items = holder.call_method0(intern!(own.py(), "items"))?;
        items.try_iter()?.map(|item| item?.extract()).collect::<PyResult<_>>()?
    };
    items.into_iter().filter(|(_, value)| !value.is_none()).try_for_each(|(name, value)| visit(name, value))
}

impl<'py> Walk<'py> {
    /// Its attributes that not every module has.
    fn own_attributes(&self, own: &Bound<'py, PyDict>) -> PyResult<Vec<(Object<'py>, Object<'py>)>> {
        let (mut others, names) = (Vec::new(), own.keys());
        let starts_as_usual = names.len() >= self.standard.len()
            && self.standard.iter().zip(&names).all(|(usual, name)| usual.is(name));
        for name in names.iter().skip(if starts_as_usual { self.standard.len() } else { 0 }) {
            if (starts_as_usual || !self.is_standard.contains(&name)?)
                && let Some(value) = own.get_item(&name)?
            {
                others.push((name, value));
            }
        }
        Ok(others)
    }

    fn is_usual(&self, module: &Object, own: &Bound<PyDict>, others: &[(Object, Object)]) -> PyResult<bool> {
        let py = module.py();
        if has_any(own, intern!(py, "_state_dict_hooks"))? {
            return Ok(false);
        }
        for (name, _) in others {
            if self.telling.contains(name)? {
                return Ok(false);
            }
        }
        self.found.usual.contains(module.get_type())
    }

    /// `stored` is its prefix in a state dict, and `plain` that without the names that wrappers add.
    fn visit(
        &mut self,
        mut module: Object<'py>,
        stored: &Object<'py>,
        plain: &Object<'py>,
        depth: usize,
    ) -> PyResult<()> {
        if depth > MAX_DEPTH {
            return Err(PyRecursionError::new_err(()));
        }
        let py = module.py();
        let dict_of = |module: &Object<'py>| {
            PyResult::Ok(module.getattr(intern!(py, "__dict__"))?.cast_into::<PyDict>()?)
        };
        let mut own = dict_of(&module)?;
        let mut others = self.own_attributes(&own)?;
        let mut wrapper: Option<(Object, bool)> = None;
        if !self.is_usual(&module, &own, &others)? {
            (module, wrapper) = self.found.look_at.call1((module, plain))?.extract()?;
            own = dict_of(&module)?;
            others = self.own_attributes(&own)?;
        }
        self.found.modules.append(&module)?;
        if has_any(&own, intern!(py, "_state_dict_pre_hooks"))? {
            self.found.hooked.append((&module, stored))?;
        }
        for (name, value) in others.iter().filter(|(_, value)| !is_inert(value)) {
            self.found.attributes.set_item(plain.add(name)?, value)?;
        }
        each_item(&own, intern!(py, "_parameters"), |name, value| {
            self.count += 1;
            self.found.entries.set_item(plain.add(name)?, value)
        })?;
        each_item(&own, intern!(py, "_buffers"), |name, value| {
            self.count += 1;
            let is_unsaved = module.getattr(intern!(py, "_non_persistent_buffers_set"))?.contains(&name)?;
            let name = plain.add(name)?;
            if is_unsaved { &self.found.unsaved } else { &self.found.entries }.set_item(&name, &value)?;
            self.found.buffers.set_item(name, value)
        })?;
        each_item(&own, intern!(py, "_modules"), |name, child| {
            let step = name.str()?.add(intern!(py, "."))?;
            if let Some((wrapped, is_shown)) = &wrapper
                && wrapped.eq(&name)?
            {
                let inner = if *is_shown { stored.add(step)? } else { stored.clone() };
                self.found.prefixes.set_item(&inner, plain)?;
                return self.visit(child, &inner, plain, depth + 1);
            }
            let inner = plain.add(&step)?;
            self.visit(
                child,
                &if stored.is(plain) { inner.clone() } else { stored.add(step)? },
                &inner,
                depth + 1,
            )
        })
    }
}

/// Returns the number of parameters and buffers.
#[pyfunction]
fn walk_modules<'py>(
    root: Object<'py>,
    survey: Findings<'py>,
    standard: &Bound<'py, PyTuple>,
    telling: Bound<'py, PyFrozenSet>,
) -> PyResult<usize> {
    let (top, is_standard) =
        (PyString::new(root.py(), "").into_any(), PyFrozenSet::new(root.py(), standard)?);
    let mut walk =
        Walk { found: survey, standard: standard.iter().collect(), is_standard, telling, count: 0 };
    walk.visit(root, &top, &top, 0)?;
    Ok(walk.count)
}

pub(super) fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(walk_modules, module)?)
}
