"""What `torch.save` wrote before PyTorch 1.6, as the official generators are. torch 2.16 opens it only by running it.

A file is five pickles: a magic number, a version, facts of the machine, the object, and the keys of its storages. Each
storage follows, as a count and its values.
"""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import torch

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_legacy(file: IO[bytes]) -> object:
    """The stored object. If it is a dictionary, its values are made tensors."""
    dtypes: dict[str, torch.dtype] = {}
    if _Unpickler(file, dtypes).load() != _MAGIC:
        raise pickle.UnpicklingError("it is no file of torch's")
    _version, _machine, stored, keys = (_Unpickler(file, dtypes).load() for _ in range(4))
    rest = bytearray(file.read())
    storages = {}
    start = 0
    for key in keys:
        count = int.from_bytes(rest[start : start + 8], "little")
        storages[key] = torch.frombuffer(rest, dtype=dtypes[key], count=count, offset=start + 8).clone()
        start += 8 + storages[key].nbytes
    if not isinstance(stored, dict):
        return stored
    return {name: value.within(storages) if isinstance(value, _Tensor) else value for name, value in stored.items()}


@dataclass(frozen=True)
class _Tensor:
    key: str
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]

    def within(self, storages: dict[str, torch.Tensor]) -> torch.Tensor:
        storage = storages[self.key]
        if math.prod(self.size) > len(storage):
            raise pickle.UnpicklingError("a tensor is larger than its storage")
        return storage.as_strided(self.size, self.stride, self.offset)


class _Dictionary(dict[str, object]):
    """Unlike a plain one, it takes the attributes that a state dictionary has."""


def _tensor(storage: tuple[str, int], offset: int, size: Any, stride: Any, *_: object) -> _Tensor:
    key, start = storage
    return _Tensor(key, start + offset, tuple(size), tuple(stride))


_STAND_INS: dict[tuple[str, str], Callable[..., object]] = {
    ("collections", "OrderedDict"): _Dictionary,
    ("torch", "Size"): tuple,
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
}


class _Unpickler(pickle.Unpickler):
    """Notes each storage's type in `dtypes`."""

    def __init__(self, file: IO[bytes], dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2's byte strings
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> object:
        if module in ("torch", "torch.cuda") and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) not in _STAND_INS:
            raise pickle.UnpicklingError(f"refused, as it would run {module}.{name}")
        return _STAND_INS[module, name]

    def persistent_load(self, saved: Any) -> tuple[str, int]:
        """A storage's key, and where a view of it starts."""
        _, dtype, key, _device, _count, view = saved
        self._dtypes[key] = dtype
        return key, view[1] if view else 0
