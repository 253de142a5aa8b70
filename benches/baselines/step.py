"""What every tuned baseline does around its network."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def channels_last(module: Module) -> Module:
    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return module


def autocast(precision: str, device: str = "cpu") -> torch.autocast:
    return torch.autocast(device, torch.bfloat16, enabled=precision == "bf16")


def descent(
    network: nn.Module, loss: Callable[[], Tensor], precision: str, *, fused: bool = True
) -> Callable[[], None]:
    """One Adam step on `loss`. No other network's weights get a gradient."""
    weights = list(network.parameters())
    optimiser = torch.optim.Adam(weights, fused=fused, capturable=weights[0].is_cuda and fused)

    def step() -> None:
        optimiser.zero_grad()
        with autocast(precision, weights[0].device.type):
            value = loss()
        torch.autograd.backward(value, inputs=weights)
        optimiser.step()

    return step
