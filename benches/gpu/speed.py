"""The speed comparisons on a GPU. With `cuda=None` they run on the CPU, without what needs CUDA."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import pixelrs
from pixelrs import _graphs, _native

from ..baselines import stackgan_step
from ..baselines.pixelcnn import SIDE, training_step
from ..baselines.stackgan import Generator
from ..baselines.step import autocast, channels_last
from ..harness.contestants import (
    BATCHES,
    SINGLE_STACK,
    Network,
    fastest_precision,
    gan_trainer,
    labelled_trainer,
    pixelcnn_trainer,
    run_options,
)
from ..harness.inputs import labels_for, random_embeddings, random_images
from ..harness.tables import Table, comparison, figure, images
from ..harness.timing import Settings, Work

_REPEATS = 20  # between two waits for the device
_PAPER_BATCH = 24
_PAPER_EMBEDDING = 1024


def _device(cuda: int | None) -> torch.device:
    return torch.device("cpu" if cuda is None else f"cuda:{cuda}")


def _fastest_backend(cuda: int | None) -> str:
    return "native" if cuda is None else "kernel"


def _race(settings: Settings, cuda: int | None, contestants: dict[str, Work], repeats: int) -> dict[str, float]:
    """Seconds for one call, until the device has finished it. The warm-up is long enough to record any graph."""

    def repeated(work: Work) -> None:
        for _ in range(repeats):
            work()
        if cuda is not None:
            torch.cuda.synchronize(cuda)

    repeats = 1 if settings.quick else repeats
    took = settings.race({name: partial(repeated, work) for name, work in contestants.items()})
    return {name: seconds / repeats for name, seconds in took.items()}


def _with_graphs(trainer: _native.Trainer, cuda: int | None) -> _native.Trainer:
    trainer.record_with(None if cuda is None else _graphs.Recorder(cuda))
    return trainer


def _captured(work: Work, cuda: int | None) -> Work:
    if cuda is None:
        return work
    recorder = _graphs.Recorder(cuda)
    with recorder.warming_up():
        for _ in range(3):
            work()
    with recorder.recording() as replay:
        work()
    return partial(lambda *_: replay(), work, recorder)  # which own the memory that the graph reads


def steps(settings: Settings, cuda: int | None) -> Table:
    precision = fastest_precision(cuda)
    rows = []
    for network, full_batch in BATCHES.items():
        batch = settings.scaled(full_batch)
        plain = network.trainer(batch, precision, cuda=cuda)
        graphed = _with_graphs(network.trainer(batch, precision, cuda=cuda), cuda)
        with _device(cuda):
            usual = training_step(network.baseline(tuned=False), batch, "fp32")
            tuned = training_step(network.baseline(tuned=True), batch, precision, compiled=settings.compiled)
        contestants: dict[str, Work] = {
            "pixelrs": partial(graphed.step, 0.0),
            "Without graphs": partial(plain.step, 0.0),
            "Usual": usual,
            "Compiled, as a graph": _captured(tuned, cuda),
        }
        rows.append(comparison(f"{network}, step of {batch}", _race(settings, cuda, contestants, _REPEATS)))
    return Table("PixelCNN steps", f"In {precision}, but for usual PyTorch. A graph holds the optimiser too.", rows)


def recipes(settings: Settings, cuda: int | None) -> Table:
    batch = settings.scaled(32)
    crops = random_images(batch, (32, 32, 3))
    network = {"channels": 48, "layers": 16, "residual": True}
    trainers = {
        "Residual `gated` 48x16": partial(pixelcnn_trainer, network, crops, fastest_precision(cuda), cuda),
        "Fast StackGAN++, 256 px": partial(gan_trainer, "v2", "fast", size=256, batch=batch, embedding=64, cuda=cuda),
    }
    rows = []
    for name, trainer in trainers.items():
        contestants: dict[str, Work] = {
            "pixelrs": partial(_with_graphs(trainer(), cuda).step, 0.0),
            "Without graphs": partial(trainer().step, 0.0),
        }
        rows.append(comparison(f"{name}, step of {batch}", _race(settings, cuda, contestants, _REPEATS)))
    return Table("The default recipes' steps", f"In {fastest_precision(cuda)}.", rows)


def profiles(settings: Settings, cuda: int | None) -> str:
    """Where the device spends a plain step: the places for fused kernels."""
    precision = fastest_precision(cuda)
    trainers = {str(net): net.trainer(settings.scaled(batch), precision, cuda=cuda) for net, batch in BATCHES.items()}
    recipe = "fast" if settings.quick else "paper"
    trainers["StackGAN++"] = gan_trainer(
        "v2", recipe, size=256, batch=settings.scaled(_PAPER_BATCH), embedding=_PAPER_EMBEDDING, cuda=cuda
    )
    order = "self_cpu_time_total" if cuda is None else "self_device_time_total"
    reports = []
    for name, trainer in trainers.items():
        _race(settings, cuda, {name: partial(trainer.step, 0.0)}, repeats=1)
        with torch.profiler.profile() as profile:
            trainer.step(0.0)
            trainer.take_metrics()
        table = profile.key_averages().table(sort_by=order, row_limit=20)
        reports.append(f"## {name}\n\n```text\n{table}```")
    return "\n\n".join(reports)


def _sampling(settings: Settings, cuda: int | None, network: Network, count: int) -> dict[str, float]:
    model = pixelrs.PixelCNN(network.model()._checkpoint, cuda)
    labels = labels_for(count)
    ours: Callable[..., object] = partial(model.sample, count, labels, seed=0, progress=False)
    with _device(cuda):
        on_device = torch.tensor(labels)
        cached = _captured(partial(network.baseline(tuned=True).eval().cached_sample, on_device), cuda)
        naive = partial(network.baseline(tuned=False).eval(), torch.rand(count, 1, SIDE, SIDE), on_device)
    contestants: dict[str, Work] = {
        "pixelrs": partial(ours, backend=_fastest_backend(cuda)),
        "Tensor back end": partial(ours, backend="tensor"),
        "On the CPU": ours,
        "Cached, as a graph": cached,
    }
    one_pass = _race(settings, cuda, {"naive": torch.inference_mode()(naive)}, _REPEATS)["naive"]
    return _race(settings, cuda, contestants, repeats=1) | {"Usual (naive)": one_pass * SIDE * SIDE}


def sampling(settings: Settings, cuda: int | None) -> Table:
    rows = [
        comparison(f"{network}, {images(count)}", _sampling(settings, cuda, network, count))
        for network in BATCHES
        for count in (1, settings.scaled(120))
    ]
    return Table("Sampling", "pixelrs is the persistent kernel. The naive loop is a forward pass, times 784.", rows)


def gan(settings: Settings, cuda: int | None) -> Table:
    batch = settings.scaled(_PAPER_BATCH)
    size = 64 if settings.quick else 256
    precision = fastest_precision(cuda)
    trainer = gan_trainer("v2", "paper", size=size, batch=batch, embedding=_PAPER_EMBEDDING, cuda=cuda)
    model = pixelrs.StackGAN(trainer.snapshot(), cuda)
    given = random_embeddings(batch, _PAPER_EMBEDDING)
    generator = partial(Generator, model.config, _PAPER_EMBEDDING)
    with _device(cuda):
        embeddings = torch.tensor(given)
        condition = model.config["condition"]
        usual_step = stackgan_step.training_step(generator(), embeddings, condition)
        tuned_step = stackgan_step.training_step(
            generator(), embeddings, condition, tuned_in=precision, compiled=settings.compiled
        )
        usual = generator().eval()
        tuned = generator().eval()
    if settings.compiled:
        channels_last(tuned).compile(mode="reduce-overhead")

    contestants: dict[str, Work] = {
        "pixelrs": partial(_with_graphs(trainer, cuda).step, 0.0),
        "Usual": usual_step,
        "Compiled, as a graph": _captured(tuned_step, cuda),
    }
    rows = [comparison(f"step of {batch}", _race(settings, cuda, contestants, repeats=5))]
    for count in (1, min(16, batch)):
        contestants = {
            "pixelrs": partial(model.sample, given[:count], seed=0, progress=False),
            "Usual": partial(_sample_to_cpu, usual, embeddings[:count], "fp32"),
            "Compiled, as a graph": partial(_sample_to_cpu, tuned, embeddings[:count], precision),
        }
        rows.append(comparison(images(count), _race(settings, cuda, contestants, repeats=5)))
    method = "Usual is fp32; the others are bf16 and channels-last. All bring their images back to the CPU."
    return Table("Paper-size StackGAN++", method, rows)


def _sample_to_cpu(generator: Generator, embeddings: torch.Tensor, precision: str) -> torch.Tensor:
    with autocast(precision, embeddings.device.type):
        return generator.sample(embeddings).cpu()


def tutorial(settings: Settings, cuda: int | None, mnist: str) -> Table:
    """The single-stack tutorial's whole run, with 120 samples after each epoch."""
    data = pixelrs.read_data(mnist)
    batch = BATCHES[SINGLE_STACK]
    epochs = settings.scaled(25)
    count = 2 * batch if settings.quick else len(data.images)
    pixels = np.ascontiguousarray(data.images[:count])
    labels = np.asarray(data.labels)[:count]
    start = time.perf_counter()
    run = run_options(batch, fastest_precision(cuda), cuda)
    trainer = _with_graphs(labelled_trainer({"arch": "single-stack"}, pixels, labels, run), cuda)
    for _ in range(epochs):
        for _ in range(0, count, batch):
            trainer.step(0.0)
        loss = trainer.take_metrics()["bits_per_dim"]
        pixelrs.PixelCNN(trainer.snapshot(), cuda).sample(120, backend=_fastest_backend(cuda))
    row = {"Epochs": str(epochs), "Seconds": figure(time.perf_counter() - start), "Training bits/dim": figure(loss)}
    return Table("The single-stack tutorial", "From the arrays in memory, with start-up and recording.", [row])
