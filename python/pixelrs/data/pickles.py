"""Pickles of lists, numbers, strings and numeric arrays, read without running anything that they name."""

import pickle
from typing import Any

import numpy as np

from .problems import naming
from .record import Array
from .tree import Tree


def read_pickle(tree: Tree, name: str) -> Any:
    with naming(tree.location / name), tree.files[name].open() as file:
        return _Unpickler(file, encoding="latin1").load()  # Python 2's byte strings


# NumPy's own constructors would let a file forge object pointers, so these stand in for them.
class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufSU":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}, and only numbers and text are read")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        shape, kind, fortran, content = state[-4:]
        super().__setstate__((1, shape, _dtype(kind), fortran, _bytes(content)))


def _dtype(kind: object) -> np.dtype[Any]:
    if not isinstance(kind, _Dtype):
        raise pickle.UnpicklingError("it holds an array with no valid type")
    return kind.dtype


def _bytes(content: str | bytes = b"", *_: object) -> bytes:
    return content.encode("latin1") if isinstance(content, str) else memoryview(content).tobytes()


def _from_buffer(content: bytes, kind: object, shape: tuple[int, ...], order: Any = "C", axes: Any = None) -> Array:
    """A transposed array is stored as it lies in memory, with the order of its `axes`."""
    flat = np.frombuffer(_bytes(content), _dtype(kind))
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


_STAND_INS = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(0),
    ("numpy.core.multiarray", "scalar"): lambda kind, content: _from_buffer(content, kind, ()).item(),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): _bytes,  # how Python 3 writes bytes in protocols 0 to 2
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy._core", "numpy.core"), name
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(
                f"refused, as it would run {module}.{name}: only lists, numbers, strings and arrays are read"
            )
        return _STAND_INS[key]
