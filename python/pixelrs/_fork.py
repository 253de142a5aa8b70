"""What a forked child may do. It inherits the parent's locks and thread pool, but only the thread that forked."""

import ctypes
import inspect
import os
import sys
import threading
import traceback
from types import FrameType, ModuleType
from typing import NoReturn

import torch

_OMP_PAUSE_SOFT = 1


def guard(native: ModuleType) -> None:
    """From now on, a forked child either can use the extension or gets an error from it."""
    # Looked up through torch's library, which finds the OpenMP that torch links to.
    pause_openmp = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    is_busy = threading.local()

    def before() -> None:
        # GNU OpenMP would wait in the child for the parent's workers. This ends them; both start new ones on demand.
        if pause_openmp:
            pause_openmp(_OMP_PAUSE_SOFT)
        own = threading.get_ident()
        is_busy.elsewhere = any(_is_in_call(frame) for thread, frame in sys._current_frames().items() if thread != own)

    def after_in_child() -> None:
        if not pause_openmp:
            torch.set_num_threads(1)
        if is_busy.elsewhere:
            _disable(native)

    os.register_at_fork(before=before, after_in_child=after_in_child)


def _is_in_call(innermost: FrameType) -> bool:
    """Whether a thread is running this package, and so may hold a model's lock or the memory pool's."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(innermost))
    return any(module.startswith(f"{__package__}.") and module != __name__ for module in modules)


def _disable(native: ModuleType) -> None:
    """Replaces every constructor and method, so that calls in other processes need no check."""
    for name, native_class in inspect.getmembers(native, inspect.isclass):
        methods = [method for method in vars(native_class) if not method.startswith("_")]
        refusals = dict.fromkeys(methods, staticmethod(_refuse))
        for method, refusal in refusals.items():
            setattr(native_class, method, refusal)
        setattr(native, name, type(name, (), refusals | {"__new__": _refuse}))


def _refuse(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "this process was forked while another thread was using pixelrs, whose locks it can never take: "
        'start it with multiprocessing.get_context("spawn")'
    )
