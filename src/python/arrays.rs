//! NumPy arrays as tensors and back, without copies.

use pyo3::exceptions::{PyAttributeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tch::{Device, Kind, Tensor};

use super::boundary::Guarded;

const TYPES: [(&str, Kind); 6] = [
    ("|b1", Kind::Bool),
    ("|u1", Kind::Uint8),
    ("<i4", Kind::Int),
    ("<i8", Kind::Int64),
    ("<f4", Kind::Float),
    ("<f8", Kind::Double),
];

/// A C-contiguous array, which is only ever read. Tensors made from it must not outlive it.
pub struct Array {
    address: usize,
    shape: Vec<i64>,
    kind: Kind,
    _owner: Py<PyAny>,
}

impl<'py> FromPyObject<'_, 'py> for Array {
    type Error = PyErr;

    fn extract(array: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let interface = array.getattr("__array_interface__")?;
        let name: String = interface.get_item("typestr")?.extract()?;
        let is_contiguous = interface.get_item("strides")?.is_none();
        let kind = TYPES.iter().find(|(known, _)| *known == name && is_contiguous).map(|&(_, kind)| kind);
        Ok(Self {
            kind: kind.ok_or_else(|| {
                PyTypeError::new_err(format!("an array of {name} is strided or of an unsupported type"))
            })?,
            address: interface.get_item("data")?.get_item(0)?.extract()?,
            shape: interface.get_item("shape")?.extract()?,
            _owner: array.to_owned().unbind(),
        })
    }
}

impl Array {
    pub fn tensor(&self) -> Tensor {
        let strides: Vec<i64> = (1..=self.shape.len()).map(|axis| self.shape[axis..].iter().product()).collect();
        // SAFETY: NumPy vouches for the address and layout while `_owner` lives.
        unsafe { Tensor::from_blob(self.address as *const u8, &self.shape, &strides, self.kind, Device::Cpu) }
    }
}

/// A tensor's memory, for `numpy.asarray` or, on a GPU, `torch.as_tensor` to adopt.
#[pyclass(frozen)]
pub struct Exported(Guarded<Tensor>);

impl From<Tensor> for Exported {
    fn from(tensor: Tensor) -> Self {
        Self(Guarded::new(tensor.detach().to_device(Device::Cpu).contiguous()))
    }
}

#[pymethods]
impl Exported {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.interface(py, false)
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.interface(py, true)
    }
}

impl Exported {
    /// A contiguous tensor, left on its device.
    pub fn in_place(tensor: &Tensor) -> Self {
        assert!(tensor.is_contiguous());
        Self(Guarded::new(tensor.detach()))
    }

    fn interface<'py>(&self, py: Python<'py>, for_cuda: bool) -> PyResult<Bound<'py, PyDict>> {
        let (address, shape, kind, device) = {
            let tensor = self.0.lock();
            (tensor.data_ptr() as usize, tensor.size(), tensor.kind(), tensor.device())
        };
        if device.is_cuda() != for_cuda {
            return Err(PyAttributeError::new_err("the tensor is on another kind of device"));
        }
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", PyTuple::new(py, shape)?)?;
        interface.set_item("typestr", TYPES.iter().find(|&&(_, known)| known == kind).map(|&(name, _)| name))?;
        interface.set_item("data", (address, false))?;
        Ok(interface)
    }
}
