"""Times pixelrs against PyTorch on the CPU, and prints Markdown tables."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

import gan
import memory
import pixelrs
import sampling
import scaling
import scoring
import training
import wide_files
import wide_models
from contestants import GATED, SINGLE_STACK
from tables import Table
from timing import PRECISIONS, Settings, peak_rate

BENCHMARKS: dict[str, Callable[[Settings], Table]] = {
    "sampling.single-stack": partial(sampling.grey, SINGLE_STACK, 120),
    "sampling.gated": partial(sampling.grey, GATED, 64),
    "sampling.colour": sampling.colour,
    "sampling.growth": sampling.growth,
    "training.single-stack": partial(training.speed, SINGLE_STACK),
    "training.gated": partial(training.speed, GATED),
    "training.memory": training.peak_memory,
    "scoring.speed": scoring.speed,
    "scoring.memory": scoring.peak_memory,
    "gan.sampling": gan.sampling,
    "gan.step": gan.step,
    "gan.caption": gan.caption,
    "wide.pixelcnn": wide_models.pixelcnn,
    "wide.autoencoder": wide_models.autoencoder,
    "wide.text": wide_models.text,
    "wide.gan": wide_models.gan,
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
    return (
        f"# pixelrs {pixelrs.__version__} against torch {torch.__version__}\n\n"
        f"Processor: {processor}. Threads: {torch.get_num_threads()}.\n\n"
        "Times are median seconds after a warm-up, and in brackets is how many times faster pixelrs is. The floor is "
        f"the time that the arithmetic of pixelrs's network would take at the best rate of this run: {rates}."
        + ("\n\nThis is a quick run on small inputs, so its figures say little." if settings.quick else "")
    )


def main() -> None:
    names = [*dict.fromkeys(map(group_of, BENCHMARKS)), *BENCHMARKS]
    parser = argparse.ArgumentParser(description=__doc__)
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
        if name in arguments.only or group_of(name) in arguments.only:
            can_run = memory.IS_MEASURABLE or not name.endswith(".memory")
            print("", benchmark(settings) if can_run else f"{name} is left out: it needs Linux.", sep="\n", flush=True)


if __name__ == "__main__":
    main()
