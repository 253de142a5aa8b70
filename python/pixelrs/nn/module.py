"""What every native module does: it holds a checkpoint's tensors under their names, and lends them to Rust."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from .._devices import cuda_index
from .._extension import native
from .._model import Model, in_order


class Layer(nn.Module):
    """Only a place for tensors, as their dotted names say. It cannot be called."""

    def extra_repr(self) -> str:
        own = chain(self.named_parameters(recurse=False), self.named_buffers(recurse=False))
        return ", ".join(f"{name}={list(tensor.shape)}" for name, tensor in own)


class NativeModule(Layer):
    """The keys of `state_dict()` are those of the model's file.

    Attributes:
        config: What the network is, as a model's file stores it.
    """

    KIND: ClassVar[str]
    config: dict[str, Any]

    @classmethod
    def from_model(cls, model: Model) -> Self:
        module = cls.__new__(cls)
        nn.Module.__init__(module)
        module._adopt(model._checkpoint)
        return module.to(model.device).eval()

    def _adopt(self, checkpoint: native.Checkpoint) -> None:
        self.config = checkpoint.config()
        buffers = native.Functional.buffer_names(checkpoint)
        for name, tensor in sorted(checkpoint.tensors().items(), key=lambda named: in_order(named[0])):
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for part in path:
                if part not in owner._modules:
                    owner.add_module(part, Layer())
                owner = owner.get_submodule(part)
            if name in buffers:
                owner.register_buffer(leaf, tensor)
            else:
                owner.register_parameter(leaf, nn.Parameter(tensor))

    def _tensors(self, owner: nn.Module | None = None, prefix: str = "") -> dict[str, Tensor]:
        owner = owner or self
        own = {prefix + name: tensor for name, tensor in chain(owner._parameters.items(), owner._buffers.items())}
        for name, child in owner._modules.items():
            own |= self._tensors(child, f"{prefix}{name}.")
        return {name: tensor for name, tensor in own.items() if tensor is not None}

    @property
    def _example(self) -> Tensor:
        """A parameter, for its device and type."""
        return next(self.parameters())

    @contextmanager
    def _state(self, config: dict[str, Any] | None = None, prefix: str = "") -> Iterator[dict[str, Any]]:
        """For one call into Rust, of the network whose tensors lie under `prefix`. Rust keeps weights in fp32."""
        own = {name.removeprefix(prefix): each for name, each in self._tensors().items() if name.startswith(prefix)}
        lent = {name: tensor.float().contiguous() for name, tensor in own.items()}
        example = self._example
        is_autocast = torch.is_autocast_enabled(example.device.type)
        dtype = torch.get_autocast_dtype(example.device.type) if is_autocast else example.dtype
        precision = "bf16" if dtype == torch.bfloat16 else "fp32"
        yield {"config": config or self.config, "tensors": lent, "training": self.training, "precision": precision}
        for name, tensor in own.items():
            if self.training and lent[name] is not tensor and not isinstance(tensor, nn.Parameter):
                tensor.detach().copy_(lent[name].detach())  # batch norm's statistics moved in the copy

    def _checkpoint(self, config: dict[str, Any] | None = None) -> native.Checkpoint:
        tensors = {name: tensor.contiguous() for name, tensor in self._tensors().items()}
        return native.Checkpoint(self.KIND, config or self.config, tensors)

    def _to_model(self, config: dict[str, Any] | None = None) -> Any:
        return Model.KINDS[self.KIND](self._checkpoint(copy.deepcopy(config)), cuda_index(self._example.device))


def torch_seed() -> int:
    """From torch's generator, so that `torch.manual_seed` fixes a module's weights, dropout and samples."""
    return int(torch.randint(2**62, (), device="cpu"))
