"""The calls around the models, each on a small and a large input: pictures of any size, streams, walks and modules."""

from functools import partial

import numpy as np
import torch

import pixelrs

from ..harness.contestants import multiply_adds, pixelcnn_trainer
from ..harness.inputs import CAPTION, labels_for, random_captions, random_images
from ..harness.tables import Row, Table
from ..harness.timing import Settings, Work
from .wide_files import scratch
from .wide_models import fp32_row

_NETWORK = {"channels": 28, "layers": 5, "residual": True}
_SIDE = 20


def _on_pictures(settings: Settings, model: pixelrs.PixelCNN, count: int, size: tuple[int, int]) -> list[Row]:
    labels = labels_for(count)
    sample = partial(model.sample, count, labels, size=size, seed=0, progress=False)
    pictures = np.asarray(sample())
    streams = model.compress(pictures, labels, progress=False)
    nats = model.log_prob(pictures, labels, per_pixel=True, progress=False)
    known = np.indices(size)[1] < size[1] // 2
    net = model.to_torch()
    tensors = [torch.from_numpy(array.astype(np.int64)) for array in (pictures, labels)]
    one_pass = multiply_adds(model) // _SIDE**2 * count * size[0] * size[1]
    # Each call, and its multiply-adds.
    calls: dict[str, tuple[Work, int]] = {
        "`sample`": (sample, one_pass),
        "`complete`": (partial(model.complete, pictures, known, labels, seed=0, progress=False), one_pass),
        "`log_prob`": (partial(model.log_prob, pictures, labels, per_pixel=True, progress=False), one_pass),
        "`logits`": (partial(model.logits, pictures[:20, :64], labels[:20], progress=False), 0),
        "`compress`": (partial(model.compress, pictures, labels, progress=False), one_pass),
        "`decompress`": (partial(model.decompress, streams, progress=False), one_pass),
        "`heat_map`": (partial(pixelrs.heat_map, nats, pictures), 0),
        "`net.log_prob` and `backward`": (lambda: torch.autograd.backward(net.log_prob(*tensors).sum()), 3 * one_pass),
        "`net.sample`": (partial(net.sample, count, tensors[1], size=size), one_pass),
    }
    inputs = f"{count:,} of {size[0]}x{size[1]}"
    return [
        fp32_row(settings, f"{call}, {inputs}", work, arithmetic=arithmetic)
        for call, (work, arithmetic) in calls.items()
    ]


def pictures(settings: Settings) -> Table:
    model = pixelrs.PixelCNN(pixelcnn_trainer(_NETWORK, random_images(2, (_SIDE, _SIDE, 3)), "fp32").snapshot(), None)
    inputs = [(1, (11, 17)), (settings.scaled(700), (13, 19)), (1, (settings.scaled(333), 517))]
    rows = [row for count, size in inputs for row in _on_pictures(settings, model, count, size)]
    mixed = [random_images(1, (20 + index, 90 - index, 3))[0] for index in range(settings.scaled(60))]
    labels = labels_for(len(mixed))
    one_pass = multiply_adds(model) // _SIDE**2 * sum(picture.size // 3 for picture in mixed)
    for call in (model.log_prob, model.compress):
        work = partial(call, mixed, labels, progress=False)
        rows.append(fp32_row(settings, f"`{call.__name__}`, {len(mixed)} of as many sizes", work, arithmetic=one_pass))
    rows.append(fp32_row(settings, "`to_torch`", model.to_torch))
    rows.append(fp32_row(settings, "`to_model`", model.to_torch().to_model))
    method = "A residual `gated` 28x5 in colour, in fp32. `logits` takes at most 20 pictures, and 64 of their rows."
    return Table("Pictures of any size", method, rows)


def _on_flowers(settings: Settings, model: pixelrs.StackGAN, count: int) -> list[Row]:
    captions = random_captions(count)
    noise = np.zeros((count, model.noise_size), np.float32)
    drawn = model.sample(captions, seed=0, progress=False)
    generator = model.to_torch()
    calls: dict[str, Work] = {
        "`sample` from noise": partial(model.sample, captions, noise=noise, truncation=0.7, progress=False),
        "`stages`": partial(model.stages, captions, seed=0),
        "`condition`": partial(model.condition, captions),
        "`interpolate`": partial(model.interpolate, CAPTION, steps=max(count, 2), seeds=(0, 1)),
        "`save_each`": partial(drawn.save_each, "flowers"),
        "`save_animation` as GIF": partial(drawn.save_animation, "walk.gif"),
        "`save_animation` as WebP": partial(drawn.save_animation, "walk.webp"),
        "`generator` and `backward`, fp32": lambda: generator(captions).sum().backward(),
    }
    return [fp32_row(settings, f"{call}, {count}", work) for call, work in calls.items()]


def flowers(settings: Settings) -> Table:
    model = pixelrs.load("flowers", device="cpu")
    with scratch():
        rows = [row for count in (1, settings.scaled(37)) for row in _on_flowers(settings, model, count)]
    return Table("The bundled model", "Each call on that many images of 256 px.", rows)
