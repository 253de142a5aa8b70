"""The GPU jobs, in order of value. Each takes the command's options, and what it returns is its report."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import pixelrs

from ..harness.timing import Settings
from ..quality.binarised_mnist import binarised_nats
from . import speed

Options = argparse.Namespace
_TESTS = Path(__file__).parents[2] / "tests" / "test_cuda.py"


def _checks(selection: str, _: Options) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(_TESTS)]
    subprocess.run([*command, "-k", selection], check=True)


def _speed(table: Callable[[Settings, int | None], object], options: Options) -> object:
    if options.rehearse:
        return table(Settings(quick=True), None)
    return table(Settings(compiled=True), 0)


def _tutorial(options: Options) -> object:
    return _speed(partial(speed.tutorial, mnist=options.mnist), options)


def _minutes(options: Options, minutes: float) -> float:
    return 0.02 if options.rehearse else minutes


def _likelihood(options: Options, *, name: str, minutes: float, flip: bool) -> str:
    source = getattr(options, name)
    out = options.out / f"run-{name}"
    model = pixelrs.train_pixelcnn(source, condition=False, minutes=_minutes(options, minutes), flip=flip, out=out)
    test = np.asarray(pixelrs.read_data(source, split="test").images)
    if options.rehearse:
        test = test[:20]
    curve = [(logged["seconds"], round(logged["bits_per_dim"], 4)) for logged in model.history[::5]]
    return f"{model}: {model.bits_per_dim(test):.4f} test bits/dim\n\nTraining, by second: {curve}"


def _binarised(options: Options) -> str:
    return binarised_nats(options.mnist, _minutes(options, 3), options.out / "run-binarised")


def _flowers(options: Options) -> object:
    out = options.out / "run-flowers"
    return pixelrs.train_stackgan(options.flowers, size=256, minutes=_minutes(options, 20), out=out)


JOBS: dict[str, Callable[[Options], object]] = {
    "checks": partial(_checks, "not graph and not kernel and not fused"),
    "graph-checks": partial(_checks, "graph"),
    "kernel-checks": partial(_checks, "kernel"),
    "fused-checks": partial(_checks, "fused"),
    "steps": partial(_speed, speed.steps),
    "recipes": partial(_speed, speed.recipes),
    "profiles": partial(_speed, speed.profiles),
    "sampling": partial(_speed, speed.sampling),
    "tutorial": _tutorial,
    "mnist": partial(_likelihood, name="mnist", minutes=3, flip=False),
    "binarised": _binarised,
    "gan": partial(_speed, speed.gan),
    "cifar10": partial(_likelihood, name="cifar10", minutes=15, flip=True),
    "flowers": _flowers,
}

# The checks that a job must wait for.
NEEDS = {
    "steps": ["graph-checks"],
    "recipes": ["graph-checks"],
    "gan": ["graph-checks"],
    "sampling": ["graph-checks", "kernel-checks"],
    "tutorial": ["graph-checks", "kernel-checks"],
}
