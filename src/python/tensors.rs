//! Tensors between Python and Rust. Each owns its memory and keeps its autograd history, and nothing is copied.

use std::ffi::c_void;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tch::{Device, Kind, Tensor};

use crate::backend::shim;

/// NumPy's name for each type that crosses.
const TYPES: [(&str, Kind); 6] = [
    ("|b1", Kind::Bool),
    ("|u1", Kind::Uint8),
    ("<i4", Kind::Int),
    ("<i8", Kind::Int64),
    ("<f4", Kind::Float),
    ("<f8", Kind::Double),
];

/// From a torch tensor on any device, or from a C-contiguous NumPy array, which must then only be read.
/// In Python it is a torch tensor.
pub struct PyTensor(pub Tensor);

impl PyTensor {
    /// For a result that NumPy will read.
    pub fn on_cpu(tensor: Tensor) -> Self {
        Self(tensor.detach().to_device(Device::Cpu).contiguous())
    }
}

/// torch's functions for passing an `at::Tensor*` in a capsule. They spare the extension a link to libtorch_python,
/// which is not built for Python's stable ABI.
fn capsules(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static MODULE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    MODULE.import(py, "torch._C", "_aoti")
}

impl<'py> FromPyObject<'_, 'py> for PyTensor {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        static TENSOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if !object.is_instance(TENSOR.import(object.py(), "torch", "Tensor")?)? {
            return from_array(&object).map(Self);
        }
        let capsule = capsules(object.py())?.call_method1("unsafe_alloc_void_ptr_from_tensor", (object,))?;
        // SAFETY: the capsule has no name and no destructor, and holds a new `at::Tensor` for the caller to delete.
        Ok(Self(unsafe { Tensor::from_ptr(ffi::PyCapsule_GetPointer(capsule.as_ptr(), std::ptr::null()).cast()) }))
    }
}

fn from_array(array: &Bound<PyAny>) -> PyResult<Tensor> {
    let interface = array.getattr("__array_interface__")?;
    let name: String = interface.get_item("typestr")?.extract()?;
    let is_contiguous = interface.get_item("strides")?.is_none();
    let Some(&(_, kind)) = TYPES.iter().find(|(known, _)| *known == name && is_contiguous) else {
        return Err(PyTypeError::new_err(format!("an array of {name} is strided or of an unsupported type")));
    };
    let address: usize = interface.get_item("data")?.get_item(0)?.extract()?;
    let shape: Vec<i64> = interface.get_item("shape")?.extract()?;
    // SAFETY: NumPy vouches for the address and the layout while the array lives, and the tensor owns the array.
    Ok(unsafe { shim::adopt(address as *mut c_void, &shape, kind, array.clone().unbind()) })
}

impl<'py> IntoPyObject<'py> for PyTensor {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(mut self, py: Python<'py>) -> PyResult<Self::Output> {
        // SAFETY: the capsule does not outlive `self`. Despite its name, the function below only borrows the tensor.
        let capsule = unsafe {
            Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(self.0.as_mut_ptr().cast(), std::ptr::null(), None))?
        };
        capsules(py)?.call_method1("alloc_tensor_by_stealing_from_void_ptr", (capsule,))
    }
}
