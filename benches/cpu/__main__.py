"""Times pixelrs against PyTorch on the CPU, and prints Markdown tables."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

import pixelrs
from pixelrs import _native

from ..harness import memory
from ..harness.contestants import GATED, SINGLE_STACK
from ..harness.tables import Table
from ..harness.timing import PRECISIONS, Settings, peak_rate
from . import gan, module, pictures, sampling, scaling, scoring, training, wide_calls, wide_files, wide_models

BENCHMARKS: dict[str, Callable[[Settings], Table]] = {
    "sampling.single-stack": partial(sampling.grey, SINGLE_STACK, 120),
    "sampling.gated": partial(sampling.grey, GATED, 64),
    "sampling.colour": sampling.colour,
    "sampling.growth": sampling.growth,
    "training.single-stack": partial(training.speed, SINGLE_STACK),
    "training.gated": partial(training.speed, GATED),
    "training.memory": training.peak_memory,
    "module.step": module.step,
    "module.loop": module.loop,
    "scoring.speed": scoring.speed,
    "scoring.memory": scoring.peak_memory,
    "pictures.threads": pictures.threads,
    "gan.sampling": gan.sampling,
    "gan.step": gan.step,
    "gan.caption": gan.caption,
    "wide.pixelcnn": wide_models.pixelcnn,
    "wide.autoencoder": wide_models.autoencoder,
    "wide.text": wide_models.text,
    "wide.gan": wide_models.gan,
    "wide.pictures": wide_calls.pictures,
    "wide.flowers": wide_calls.flowers,
    "wide.reading": wide_files.reading,
    "wide.storing": wide_files.storing,
    "wide.commands": wide_files.commands,
    "scaling.size": scaling.size,
    "scaling.threads": scaling.threads,
}


def group_of(name: str) -> str:
    return name.partition(".")[0]


def heading(settings: Settings) -> str:
    rates = " and ".join(f"{2 * peak_rate(precision) / 1e9:.0f} GFLOP/s in {precision}" for precision in PRECISIONS)
    processor = f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"
    text = (
        f"# pixelrs {pixelrs.__version__} against torch {torch.__version__}\n\n"
        f"Processor: {processor}. pixelrs uses {_native.INSTRUCTION_SET}. Threads: {torch.get_num_threads()}.\n\n"
        "Times are median seconds after a warm-up, and in brackets is how many times faster pixelrs is. The floor is "
        f"the time that the arithmetic of pixelrs's network would take at the best rate of this run: {rates}."
    )
    if settings.quick:
        text += "\n\nThis is a quick run on small inputs, so its figures say little."
    return text


def main() -> None:
    names = [*dict.fromkeys(map(group_of, BENCHMARKS)), *BENCHMARKS]
    parser = argparse.ArgumentParser(prog="python -m benches.cpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--compile", action="store_true", help="add torch.compile to PixelCNN training and scoring")
    parser.add_argument("--quick", action="store_true", help="small inputs and one round, to see that it all runs")
    arguments = parser.parse_args()
    settings = Settings(compiled=arguments.compile, quick=arguments.quick)

    torch.manual_seed(0)
    # Every compiled variant shares one function, and past this limit PyTorch would time it uncompiled.
    torch.compiler.config.recompile_limit = 64
    print(heading(settings), flush=True)
    for name, benchmark in BENCHMARKS.items():
        if name not in arguments.only and group_of(name) not in arguments.only:
            continue
        if name.endswith(".memory") and not memory.IS_MEASURABLE:
            print(f"\n{name} is left out: it needs Linux.", flush=True)
        else:
            print(f"\n{benchmark(settings)}", flush=True)


if __name__ == "__main__":
    main()
