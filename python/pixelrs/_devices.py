"""Which device a call runs on, and in what precision."""

import re
import warnings

import torch

from ._arguments import choice
from ._extension import native

Device = str | torch.device


def cuda_index(device: Device) -> int | None:
    """The CUDA device that `device` names, or None for the CPU."""
    if device == "auto":
        return _best_gpu()
    kind, _, index = str(device).partition(":")
    if kind == "cpu":
        return None
    if kind != "cuda" or not (index.isdecimal() or not index):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={str(device)!r}, but torch sees {torch.cuda.device_count()} GPUs: use device='auto'")
    cuda = int(index) if index else torch.cuda.current_device()
    if not _has_kernels(cuda):
        raise ValueError(f"{_no_kernels(cuda)}: install a build of torch that has, or use device='cpu'")
    return cuda


def own_gpu(local_rank: int) -> int:
    """For one of several processes on a machine."""
    count = torch.cuda.device_count()
    if local_rank >= count:
        raise ValueError(
            f"each process takes a GPU, but there are more processes on this machine than its {count}: "
            f"start at most {count} with --nproc-per-node, or use device='cpu'"
        )
    cuda_index(f"cuda:{local_rank}")
    return local_rank


def _best_gpu() -> int | None:
    """The current GPU, or else the first that torch can run on."""
    if not torch.cuda.is_available():
        return None
    current = torch.cuda.current_device()
    usable = next(filter(_has_kernels, [current, *range(torch.cuda.device_count())]), None)
    if usable is None:
        warnings.warn(f"{_no_kernels(current)}, so pixelrs uses the CPU", stacklevel=1)
    return usable


def _has_kernels(cuda: int) -> bool:
    """Machine code serves later cards of its major version, and PTX all later cards. With a letter, only its own."""
    if torch.version.cuda is None:  # ROCm
        return True
    card = torch.cuda.get_device_capability(cuda)
    for kind, major, minor, letter in re.findall(r"(sm|compute)_(\d+)(\d)(a?)", " ".join(torch.cuda.get_arch_list())):
        built = (int(major), int(minor))
        is_of_family = kind == "compute" or built[0] == card[0]
        if built == card or (built < card and is_of_family and not letter):
            return True
    return False


def _no_kernels(cuda: int) -> str:
    major, minor = torch.cuda.get_device_capability(cuda)
    return f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(cuda)} (sm_{major}{minor})"


def device_name(cuda: int | None) -> str:
    return "cpu" if cuda is None else f"cuda:{cuda}"


def precision_on(cuda: int | None, precision: str) -> str:
    """Turns "auto" into bf16 where that is the faster."""
    if choice("precision", precision, ("auto", "fp32", "bf16")) != "auto":
        return precision
    is_faster = native.CPU_PREFERS_BF16 if cuda is None else torch.cuda.get_device_capability(cuda) >= (8, 0)
    return "bf16" if is_faster else "fp32"
