"""Runs the GPU checks, benchmarks and training runs in order of value, and goes on where it last stopped.

Each job runs in a process of its own, since a CUDA fault ends its process. Its output goes to OUT/NAME.md once it
has finished. A training run that is cut off saves, and resumes from its folder in OUT.

jobs:
  checks, graph-checks, kernel-checks, fused-checks
              tests/test_cuda.py, in four parts. Later jobs use only what has passed.
  steps       single-stack and gated steps, against usual PyTorch and bf16 torch.compile in a CUDA graph
  recipes     the default steps for photographs and for StackGAN, with and without graphs
  profiles    the operations that take most of each plain step
  sampling    every back end for 1 and 120 images, against the naive loop and cached PyTorch in a CUDA graph
  tutorial    the time for single-stack's 25 MNIST epochs, with samples after each
  mnist, binarised
              test likelihood after 3 minutes
  gan         the paper-size StackGAN++ step and sampling, against usual and compiled PyTorch
  cifar10     test bits/dim and the training curve after 15 minutes
  flowers     a 256-pixel model after 20 minutes, if --flowers names captioned images
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from .jobs import JOBS, NEEDS

_SECONDS_TO_SAVE = 15
_SWITCHES = {"PIXELRS_CUDA_GRAPHS": "graph-checks", "PIXELRS_CUDA_KERNELS": "fused-checks"}


def _is_finished(name: str, out: Path) -> bool:
    return (out / f"{name}.md").exists()


def _switches(name: str, out: Path) -> dict[str, str]:
    """The checks choose for themselves. Later jobs use what has passed them."""
    if "checks" in name:
        return dict.fromkeys(_SWITCHES, "0")
    return {switch: "1" if _is_finished(checks, out) else "0" for switch, checks in _SWITCHES.items()}


def _run(name: str, out: Path, seconds: float) -> str:
    for checks in NEEDS.get(name, []):
        if not _is_finished(checks, out):
            return f"waits for {checks}"
    log = out / f"{name}.log"
    with (
        log.open("w") as file,
        subprocess.Popen([*sys.orig_argv, "--job", name], stdout=file, env=os.environ | _switches(name, out)) as job,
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
    if job.returncode != 0:
        return f"failed\n\n{report}"
    log.rename(log.with_suffix(".md"))
    return f"done\n\n{report}"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benches.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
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
        torch.backends.cudnn.benchmark = True  # for both sides
        print(JOBS[options.job](options) or "")
        return
    options.out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * options.minutes - _SECONDS_TO_SAVE
    for name in options.only:
        if name == "flowers" and not options.flowers:
            continue
        if not _is_finished(name, options.out) and time.monotonic() < deadline:
            print(f"# {name}: {_run(name, options.out, deadline - time.monotonic())}", flush=True)


if __name__ == "__main__":
    main()
