"""Datasets with random transforms are read afresh for every step."""

import itertools
import random

import numpy as np
import pytest
import torch

import pixelrs
from tiny_runs import weights

QUIET = {"device": "cpu", "progress": False}
TINY = {"channels": 8, "layers": 1, "levels": 4, **QUIET}


class Changing(torch.utils.data.Dataset):
    """Flat images. Each reading draws a value, which is also the label or the caption."""

    def __init__(self, draw=lambda: int(torch.randint(4, ())), side=4, count=3, target=int, scale=1):
        self.draw, self.side, self.count, self.target, self.scale = draw, side, count, target, scale
        self.readings = 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.readings += 1
        value = self.draw()
        return np.full((self.side, self.side, 3), value * self.scale, np.uint8), self.target(value)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (self.items[index] for index in torch.randperm(len(self.items)).tolist())


def captioned():
    return Changing(side=64, count=12, target=lambda value: f"a square of value v{value}", scale=60)


def test_images_and_labels_that_the_first_reading_lacked_are_learned():
    class Crops(Changing):
        def __getitem__(self, index):
            label = int(torch.randint(2, ()))
            return np.full((4, 4), 2 * label + int(torch.randint(2, ())), np.uint8), label

    model = pixelrs.train_pixelcnn(Crops(count=6), steps=300, validation=False, **TINY)
    images = np.arange(4)[:, None, None].repeat(4, 1).repeat(4, 2)
    assert np.exp(model.log_prob(images, [0, 0, 1, 1])).min() > 0.35
    assert np.exp(model.log_prob(images, [1, 1, 0, 0])).max() < 0.02


CALLS = {
    "torch": lambda **run: pixelrs.train_pixelcnn(Changing(count=30), **TINY | run),
    "numpy": lambda **run: pixelrs.train_pixelcnn(Changing(lambda: np.random.randint(4)), False, **TINY | run),
    "python": lambda **run: pixelrs.train_autoencoder(Changing(lambda: random.randrange(4)), **TINY | run),
    "stream": lambda **run: pixelrs.train_pixelcnn(
        Stream(Changing(lambda: int(torch.randint(99, ())))), False, **QUIET | run
    ),
    "captions": lambda **run: pixelrs.train_pixelcnn(captioned(), **TINY | {"levels": 256, "size": 4} | run),
    "text": lambda **run: pixelrs.train_text_encoder(captioned(), arch="word-cnn", **QUIET | run),
    "gan": lambda **run: pixelrs.train_stackgan(captioned(), size=64, batch_size=2, **QUIET | run),
    "stages": lambda **run: pixelrs.train_stackgan(captioned(), arch="v1", size=96, batch_size=2, **QUIET | run),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_run_resumes_exactly_and_leaves_the_programs_generators_alone(tmp_path, name):
    def stop(row, model):
        if row["step"] == 4:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        CALLS[name](steps=8, out=tmp_path, callback=stop)
    torch.manual_seed(1)
    state = torch.get_rng_state()
    assert weights(CALLS[name](steps=8, out=tmp_path)) == weights(CALLS[name](steps=8))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("train", [pixelrs.train_stackgan, pixelrs.train_text_encoder, pixelrs.train_autoencoder])
def test_every_trainer_reads_each_batch(train):
    short, long = captioned(), captioned()
    size = {} if train is pixelrs.train_text_encoder else {"size": 64}
    for dataset, steps in ((short, 2), (long, 5)):
        train(dataset, steps=steps, batch_size=2, **size, **QUIET)
    assert long.readings - short.readings == 6


def test_items_that_stay_the_same_are_not_read_again():
    short, long = Changing(lambda: 1), Changing(lambda: 1)
    pixelrs.train_pixelcnn(short, steps=1, **TINY)
    pixelrs.train_pixelcnn(Stream(long), steps=9, **TINY)
    assert short.readings == 3 + 64 and long.readings == 6


def test_a_dataset_with_a_generator_of_its_own_still_resumes(tmp_path):
    def call():
        dataset = Changing(lambda: int(np.random.default_rng().integers(4)), count=80)
        return pixelrs.train_pixelcnn(dataset, steps=2, out=tmp_path, **TINY)

    assert weights(call()) == weights(call())


def test_what_cannot_follow_the_changes_is_refused():
    with pytest.raises(ValueError, match="cannot follow"):
        pixelrs.train_pixelcnn(Changing(), np.zeros((3, 4, 4, 1)), steps=1, **TINY)
    with pytest.raises(ValueError, match="no share can be held out"):
        pixelrs.train_pixelcnn(
            Stream(Changing(itertools.count().__next__, count=9, scale=0)), validation=0.3, steps=1, **TINY
        )
    with pytest.raises(ValueError, match="may come in any order"):
        pixelrs.train_pixelcnn(Stream(Changing(itertools.count().__next__, scale=0)), [0, 1, 0], steps=1, **TINY)


def test_one_reading_does_not_narrow_the_levels():
    assert pixelrs.train_pixelcnn(Changing(count=9), False, steps=1, **TINY | {"levels": None}).config["levels"] == 256
