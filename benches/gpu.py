"""Runs the GPU checks, benchmarks and training runs in order of value, and goes on where it last stopped.

Each job runs in a process of its own, since a CUDA fault ends its process. Its output goes to OUT/NAME.md once it
has finished. A training run that is cut off saves, and resumes from its folder in OUT.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch

import gpu_speed
import pixelrs
from binarised_mnist import binarised_nats
from timing import Settings

Options = argparse.Namespace
_TESTS = Path(__file__).parents[1] / "tests" / "test_cuda.py"
_SECONDS_TO_SAVE = 15


def _checks(selection: str) -> Callable[[Options], object]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", str(_TESTS)]
    return lambda _: subprocess.run([*command, "-k", selection], check=True).returncode


def _speed(table: Callable[[Settings, int | None], object]) -> Callable[[Options], object]:
    return lambda options: table(Settings(not options.rehearse, options.rehearse), None if options.rehearse else 0)


def _minutes(options: Options, minutes: float) -> float:
    return 0.02 if options.rehearse else minutes


def _likelihood(options: Options, name: str, minutes: float) -> str:
    source, out = getattr(options, name), options.out / f"run-{name}"
    model = pixelrs.train_pixelcnn(source, False, minutes=_minutes(options, minutes), flip=name == "cifar10", out=out)
    test = pixelrs.read_data(source, split="test").images[: 20 if options.rehearse else None]
    curve = [(logged["seconds"], round(logged["bits_per_dim"], 4)) for logged in model.history[::5]]
    return f"{model}: {model.bits_per_dim(np.asarray(test)):.4f} test bits/dim\n\nTraining, by second: {curve}"


def _flowers(options: Options) -> object:
    out = options.out / "run-flowers"
    return pixelrs.train_stackgan(options.flowers, size=256, minutes=_minutes(options, 20), out=out)


JOBS: dict[str, Callable[[Options], object]] = {
    "checks": _checks("not graph and not kernel and not fused"),
    "graph-checks": _checks("graph"),
    "kernel-checks": _checks("kernel"),
    "fused-checks": _checks("fused"),
    "steps": _speed(gpu_speed.steps),
    "profiles": _speed(gpu_speed.profiles),
    "sampling": _speed(gpu_speed.sampling),
    "tutorial": lambda options: _speed(partial(gpu_speed.tutorial, mnist=options.mnist))(options),
    "mnist": lambda options: _likelihood(options, "mnist", 3),
    "binarised": lambda options: binarised_nats(options.mnist, _minutes(options, 3), options.out / "run-binarised"),
    "gan": _speed(gpu_speed.gan),
    "cifar10": lambda options: _likelihood(options, "cifar10", 15),
    "flowers": _flowers,
}


# The checks that a job must wait for.
_NEEDS = {"steps": ["graph"], "gan": ["graph"], "sampling": ["graph", "kernel"], "tutorial": ["graph", "kernel"]}


def _run(name: str, out: Path, seconds: float) -> str:
    if unproven := [part for part in _NEEDS.get(name, []) if not (out / f"{part}-checks.md").exists()]:
        return f"waits for {unproven[0]}-checks"
    # The checks choose for themselves. Later jobs use what has passed them.
    proven = {
        f"PIXELRS_CUDA_{switch}": str(int("checks" not in name and (out / f"{part}-checks.md").exists()))
        for switch, part in {"GRAPHS": "graph", "KERNELS": "fused"}.items()
    }
    log = out / f"{name}.log"
    with (
        log.open("w") as file,
        subprocess.Popen([*sys.orig_argv, "--job", name], stdout=file, env=os.environ | proven) as job,
    ):
        try:
            job.wait(seconds)
        except subprocess.TimeoutExpired:
            job.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                job.wait(_SECONDS_TO_SAVE)
            job.kill()
            return "out of time"
    report = log.read_text()
    if job.returncode == 0:
        log.rename(log.with_suffix(".md"))
    return f"{'failed' if job.returncode else 'done'}\n\n{report}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=9.5, help="when to stop")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS, metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--rehearse", action="store_true", help="tiny versions, on the CPU")
    parser.add_argument("--mnist", default="mnist")
    parser.add_argument("--cifar10", default="cifar10")
    parser.add_argument("--flowers", help="captioned images; without them that job is left out")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        options.out /= "rehearsal"  # its skipped checks must not count as passed
    elif not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs on the CPU")
    if options.job:
        torch.compiler.config.recompile_limit = 64  # past it, a baseline would be timed uncompiled
        return print(JOBS[options.job](options) or "")
    options.out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * options.minutes - _SECONDS_TO_SAVE
    for name in options.only:
        is_owed = not (options.out / f"{name}.md").exists() and (name != "flowers" or options.flowers)
        if is_owed and time.monotonic() < deadline:
            print(f"# {name}: {_run(name, options.out, deadline - time.monotonic())}", flush=True)


if __name__ == "__main__":
    main()
