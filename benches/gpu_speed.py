"""The speed comparisons on a GPU. With `cuda=None` they rehearse on the CPU, without what needs CUDA."""

import json
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import pixelrs
from baselines import stackgan_step
from baselines.pixelcnn import CLASSES, SIDE, training_step
from baselines.stackgan import Generator
from baselines.step import autocast, channels_last
from contestants import SINGLE_STACK, Network, gan_trainer, labels_for, random_embeddings, run_options
from pixelrs import _graphs, _native
from tables import Table, comparison, figure, images
from timing import PRECISIONS, Settings, Work
from training import BATCHES

_REPEATS = 20  # between two waits for the device


def _device(cuda: int | None) -> torch.device:
    return torch.device("cpu" if cuda is None else f"cuda:{cuda}")


def _precision(cuda: int | None) -> str:
    return PRECISIONS[0] if cuda is None else "bf16"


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
    torch.backends.cudnn.benchmark = True  # from here on; pixelrs chooses for itself
    recorder = _graphs.Recorder(cuda)
    with recorder.warming_up():
        for _ in range(3):
            work()
    with recorder.recording() as replay:
        work()
    return partial(lambda *_: replay(), work, recorder)  # which own the memory that the graph reads


def steps(settings: Settings, cuda: int | None) -> Table:
    rows, precision = [], _precision(cuda)
    for network, full_batch in BATCHES.items():
        batch = settings.scaled(full_batch)
        plain, graphed = (network.trainer(batch, precision, cuda=cuda) for _ in range(2))
        with _device(cuda):
            usual = training_step(network.baseline(False), batch, "fp32")
            tuned = training_step(network.baseline(True), batch, precision, settings.compiled)
        contestants: dict[str, Work] = {
            "pixelrs": partial(_with_graphs(graphed, cuda).step, 0.0),
            "Without graphs": partial(plain.step, 0.0),
            "Usual": usual,
            "Compiled, as a graph": _captured(tuned, cuda),
        }
        rows.append(comparison(f"{network}, step of {batch}", _race(settings, cuda, contestants, _REPEATS)))
    return Table("PixelCNN steps", f"In {precision}, but for usual PyTorch. A graph holds the optimiser too.", rows)


def profiles(settings: Settings, cuda: int | None) -> str:
    """Where the device spends a plain step: the places for fused kernels."""
    trainers = {str(net): net.trainer(settings.scaled(n), _precision(cuda), cuda=cuda) for net, n in BATCHES.items()}
    trainers["StackGAN++"] = gan_trainer(
        "v2", "fast" if settings.quick else "paper", 256, settings.scaled(24), 1024, cuda
    )
    reports = []
    for name, trainer in trainers.items():
        _race(settings, cuda, {name: partial(trainer.step, 0.0)}, 1)
        with torch.profiler.profile() as profile:
            trainer.step(0.0)
            trainer.take_metrics()
        table = profile.key_averages().table(f"self_{'cpu' if cuda is None else 'device'}_time_total", 20)
        reports.append(f"## {name}\n\n```text\n{table}```")
    return "\n\n".join(reports)


def _sampling(settings: Settings, cuda: int | None, network: Network, count: int) -> dict[str, float]:
    model, labels = pixelrs.PixelCNN(network.model()._checkpoint, cuda), labels_for(count)
    ours: Callable[..., object] = partial(model.sample, count, labels, seed=0, progress=False)
    with _device(cuda):
        on_device = torch.tensor(labels)
        cached = _captured(partial(network.baseline(True).eval().cached_sample, on_device), cuda)
        naive = partial(network.baseline(False).eval(), torch.rand(count, 1, SIDE, SIDE), on_device)
    contestants: dict[str, Work] = {
        "pixelrs": partial(ours, backend="native" if cuda is None else "kernel"),
        "Tensor back end": partial(ours, backend="tensor"),
        "On the CPU": ours,
        "Cached, as a graph": cached,
    }
    one_pass = _race(settings, cuda, {"naive": torch.inference_mode()(naive)}, _REPEATS)["naive"]
    return _race(settings, cuda, contestants, 1) | {"Usual (naive)": one_pass * SIDE * SIDE}


def sampling(settings: Settings, cuda: int | None) -> Table:
    cases = [(network, count) for network in BATCHES for count in (1, settings.scaled(120))]
    rows = [comparison(f"{case[0]}, {images(case[1])}", _sampling(settings, cuda, *case)) for case in cases]
    return Table("Sampling", "pixelrs is the persistent kernel. The naive loop is a forward pass, times 784.", rows)


def gan(settings: Settings, cuda: int | None) -> Table:
    batch, width = settings.scaled(24), 1024
    trainer = gan_trainer("v2", "paper", 64 if settings.quick else 256, batch, width, cuda)
    model, given = pixelrs.StackGAN(trainer.snapshot(), cuda), random_embeddings(batch, width)
    training: dict[str, Work] = {"pixelrs": partial(_with_graphs(trainer, cuda).step, 0.0)}
    drawing: dict[int, dict[str, Work]] = {
        count: {"pixelrs": partial(model.sample, given[:count], seed=0, progress=False)}
        for count in (1, min(16, batch))
    }
    for name, is_tuned in {"Usual": False, "Compiled, as a graph": True}.items():
        with _device(cuda):
            learner, drawer = (Generator(model.config, width) for _ in range(2))
            embeddings, precision = torch.tensor(given), _precision(cuda) if is_tuned else None
            step = stackgan_step.training_step(
                learner, embeddings, model.config["condition"], precision, settings.compiled
            )
        training[name] = _captured(step, cuda) if is_tuned else step
        if is_tuned and settings.compiled:
            channels_last(drawer).compile(mode="reduce-overhead")
        for count, contestants in drawing.items():
            contestants[name] = partial(_drawn, drawer.eval(), embeddings[:count], precision or "fp32")
    rows = [comparison(f"step of {batch}", _race(settings, cuda, training, 5))]
    rows += [comparison(images(count), _race(settings, cuda, each, 5)) for count, each in drawing.items()]
    return Table(
        "Paper-size StackGAN++",
        "Usual is fp32; the others are bf16 and channels-last. All bring their images back to the CPU.",
        rows,
    )


def _drawn(generator: Generator, embeddings: torch.Tensor, precision: str) -> torch.Tensor:
    with autocast(precision, embeddings.device.type):
        return generator.sample(embeddings).cpu()


def tutorial(settings: Settings, cuda: int | None, mnist: str) -> Table:
    """The single-stack tutorial's whole run, with 120 samples after each epoch."""
    data, batch, epochs = pixelrs.read_data(mnist), BATCHES[SINGLE_STACK], settings.scaled(25)
    count = 2 * batch if settings.quick else len(data.images)
    condition = json.dumps({"kind": "classes", "labels": list(range(CLASSES))})
    pixels, labels = np.ascontiguousarray(data.images[:count]), np.asarray(data.labels)[:count]
    start, options = time.perf_counter(), json.dumps({"arch": "single-stack"})
    run = run_options(batch, _precision(cuda), cuda)
    trainer = _with_graphs(_native.Trainer.pixelcnn(run, options, pixels, condition, labels, [], None, None), cuda)
    for _ in range(epochs):
        for _ in range(-(-count // batch)):
            trainer.step(0.0)
        loss = trainer.take_metrics()["bits_per_dim"]
        pixelrs.PixelCNN(trainer.snapshot(), cuda).sample(120, backend="native" if cuda is None else "kernel")
    row = {"Epochs": str(epochs), "Seconds": figure(time.perf_counter() - start), "Training bits/dim": figure(loss)}
    return Table("The single-stack tutorial", "From the arrays in memory, with start-up and recording.", [row])
