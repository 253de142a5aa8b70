"""What small PixelCNNs learn, and what the training options do."""

import math

import numpy as np
import pytest
import torch

import pixelrs
from random_pixelcnn import (
    ARCHS,
    HEADS,
    QUIET,
    altered,
    arrays_of,
    random_conditions,
    random_images,
    random_pixelcnn,
    trainer_from,
)

SMALL = {"channels": 12, "layers": 2, "kernel": 3, "steps": 200, "batch_size": 16, "lr": 0.01, **QUIET}
SHADES = {"night": 0, "dusk": 3, "día": 6}


def shaded(count, seed):
    """Images of 8 levels, whose values are their class's shade or one more."""
    rng = np.random.default_rng(seed)
    names = rng.choice(list(SHADES), count).tolist()
    return np.array([SHADES[name] + rng.integers(2, size=(4, 5)) for name in names]), names


def share_in_shade(images, name):
    return np.isin(images, [SHADES[name], SHADES[name] + 1]).mean()


@pytest.fixture(scope="module")
def named():
    return pixelrs.train_pixelcnn(*shaded(256, 0), levels=8, **SMALL)


@pytest.mark.parametrize(("arch", "head"), [*((arch, "softmax") for arch in ARCHS), ("gated", "logistic")])
def test_equal_channels_cost_a_third_of_independent_ones(arch, head):
    grey = np.random.default_rng(0).integers(4, size=(2048, 2, 2, 1)).repeat(3, axis=3)
    model = pixelrs.train_pixelcnn(grey[256:], arch=arch, head=head, levels=4, **SMALL | {"channels": 18})
    assert 0.32 < model.bits_per_dim(grey[:256]) / 2 < 0.4
    assert (np.ptp(model.sample(64, seed=0), axis=3) == 0).mean() > 0.85


@pytest.mark.parametrize("value", [0, 255])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_flat_images_give_a_finite_loss_and_gradients(arch, head, value):
    model, images = random_pixelcnn(arch, head, levels=256), np.full((4, 5, 7, 3), value, np.uint8)
    trainer = trainer_from(model, images, None)
    assert all(gradient.isfinite().all() for gradient in trainer.gradients()[0].values())
    assert 0 < trainer.take_metrics()["bits_per_dim"] < math.inf


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("arch", "head", "value"), [("gated", "logistic", 255), ("masked", "softmax", 0), ("single-stack", "logistic", 0)]
)
def test_training_on_flat_images_stays_finite(arch, head, value, precision):
    images = np.full((8, 3, 3), value, np.uint8)
    model = pixelrs.train_pixelcnn(images, arch=arch, head=head, precision=precision, **SMALL | {"steps": 40})
    assert model.bits_per_dim(images) < model.history[0]["bits_per_dim"]


@pytest.mark.parametrize("size", [(7, 7), (5, 9), (9, 5), (1, 8), (8, 1)])
def test_odd_sizes_train_score_and_sample(size):
    images = np.random.default_rng(0).integers(256, size=(5, *size))
    model = pixelrs.train_pixelcnn(images, [0, 1, 0, 1, 0], spatial=True, **SMALL | {"steps": 2, "batch_size": 4})
    assert model.sample(2, seed=0).shape == (2, *size, 1)
    assert model.log_prob(images, 0, per_pixel=True).shape == images.shape
    assert 6 < model.bits_per_dim(images, 1) < 10


def test_class_names_survive_saving_and_samples_obey_them(named, tmp_path):
    named.save(tmp_path / "named.safetensors")
    model = pixelrs.load(tmp_path / "named.safetensors", device="cpu")
    assert model.classes == sorted(SHADES)
    for place, name in enumerate(model.classes):
        images = model.sample(32, name, seed=0)
        assert share_in_shade(images, name) > 0.85
        np.testing.assert_array_equal(model.sample(32, place, seed=0), images)


def test_classify_returns_the_likeliest_name(named):
    images, names = shaded(40, 1)
    assert named.classify(images).tolist() == names
    noise = random_images(named, 40)
    likeliest = np.argmax([named.log_prob(noise, name) for name in named.classes], axis=0)
    assert named.classify(noise).tolist() == [named.classes[place] for place in likeliest]


def test_bits_per_dim_nears_the_entropy_and_uses_the_labels_that_come_with_data(named):
    images, names = shaded(64, 1)
    bits = named.bits_per_dim(images, names)
    assert 0.97 < bits < 1.15
    assert bits == pytest.approx(-named.log_prob(images, names).mean() / 20 / math.log(2))
    assert named.bits_per_dim(pixelrs.Data(images, np.array(names))) == bits


def test_numbered_classes_keep_their_numbers():
    images, names = shaded(256, 0)
    numbers = {"night": 70, "dusk": -1, "día": 2}
    model = pixelrs.train_pixelcnn(images, [numbers[name] for name in names], arch="single-stack", levels=8, **SMALL)
    assert model.classes == [-1, 2, 70]
    assert share_in_shade(model.sample(32, 2, seed=0), "día") > 0.7
    assert model.classify(images[:20]).tolist() == [numbers[name] for name in names[:20]]


def test_vectors_in_any_units_steer_the_samples():
    images, names = shaded(256, 0)
    vectors = {"night": [9000.0, 0.001], "dusk": [9100.0, 0.002], "día": [9200.0, 0.001]}
    model = pixelrs.train_pixelcnn(images, [vectors[name] for name in names], levels=8, **SMALL)
    assert all(share_in_shade(model.sample(32, vector, seed=0), name) > 0.85 for name, vector in vectors.items())


def test_a_supplied_map_steers_each_pixel():
    maps = np.random.default_rng(0).random((288, 4, 5)) < 0.5
    model = pixelrs.train_pixelcnn(3 * maps[32:], maps[32:], levels=4, flip=True, **SMALL)
    assert (np.asarray(model.sample(condition=maps[:32], seed=0))[..., 0] == 3 * maps[:32]).mean() > 0.95


def test_captions_steer_the_samples():
    images, names = shaded(256, 0)
    data = pixelrs.Data(images, captions=[[f"the sky at {name}"] for name in names])
    pictures = pixelrs.Data((images * 36).astype(np.uint8), captions=data.captions)
    encoder = pixelrs.train_text_encoder(pictures, arch="word-cnn", steps=8, batch_size=8, **QUIET)
    model = pixelrs.train_pixelcnn(data, encoder, levels=8, **SMALL)
    assert all(share_in_shade(model.sample(32, f"The sky at {name}.", seed=0), name) > 0.85 for name in SHADES)


@pytest.mark.parametrize("levels", [512, 8192])
def test_a_prior_over_tokens_learns_which_follows_which(levels):
    tokens = np.array([levels - 1, 0, 300, 257])
    grids = tokens[(np.arange(64)[:, None, None] + np.arange(6).reshape(2, 3)) % 4]
    model = pixelrs.train_pixelcnn(grids, levels=levels, embedding=8, **SMALL | {"steps": 120, "batch_size": 8})
    # Only the first token of a grid is uncertain.
    assert model.bits_per_dim(grids) < 2 / 6 + 0.3
    drawn = np.asarray(model.sample(8, temperature=0.5, seed=0))
    assert drawn.dtype == np.int32
    assert (drawn[:, None, ..., 0] == grids[:4]).all((2, 3)).any(1).all()


def first_loss(model, images, conditions, seed, **options):
    trainer = trainer_from(model, images, conditions, seed, **options)
    trainer.gradients()
    return trainer.take_metrics()["bits_per_dim"]


@pytest.mark.parametrize("arch", ARCHS)
def test_dropout_follows_the_seed_and_acts_only_in_training(arch):
    plain = random_pixelcnn(arch)
    dropping, images = altered(plain, dropout=0.5), random_images(plain, 1)
    assert first_loss(plain, images, None, 0) == first_loss(plain, images, None, 1)
    losses = [first_loss(dropping, images, None, seed) for seed in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2]
    np.testing.assert_array_equal(dropping.log_prob(images), plain.log_prob(images))
    np.testing.assert_array_equal(dropping.sample(2, seed=0), plain.sample(2, seed=0))


@pytest.mark.parametrize("condition", ["vector", "map"])
def test_flip_mirrors_some_images_and_their_maps(condition):
    model = random_pixelcnn(condition=condition)
    images, given = random_images(model, 1), random_conditions(model, 1)
    mirrored = images[:, :, ::-1], given[:, :, ::-1] if condition == "map" else given
    both = np.array([model.bits_per_dim(images, given), model.bits_per_dim(*mirrored)])
    losses = np.array([first_loss(model, images, given, seed, flip=True) for seed in range(16)])
    matches = np.abs(losses[:, None] - both) < 1e-5
    assert (matches.sum(1) == 1).all()
    assert matches.any(0).all()


def test_options_reach_the_model():
    options = {"arch": "masked", "head": "logistic", "levels": 8, "channels": 5, "layers": 3, "kernel": 5}
    options |= {"dilations": [2, 1], "head_channels": 9, "embedding": 2, "mixtures": 4, "dropout": 0.25}
    model = pixelrs.train_pixelcnn(shaded(4, 0)[0], steps=1, **options, **QUIET)
    assert {name: model.config[name] for name in options} == options


def test_condition_false_ignores_the_labels_of_the_data():
    images, names = shaded(8, 0)
    data, options = pixelrs.Data(images, np.array(names)), SMALL | {"steps": 1}
    assert pixelrs.train_pixelcnn(data, **options).classes == sorted(set(names))
    assert pixelrs.train_pixelcnn(data, False, **options).classes == []


def train_and_use():
    images, names = shaded(8, 0)
    model = pixelrs.train_pixelcnn(torch.tensor(images), names, levels=8, spatial=True, **SMALL | {"steps": 3})
    return arrays_of(model._checkpoint), model.log_prob(images, names), np.asarray(model.sample(seed=0))


@pytest.fixture(scope="module")
def outside_any_context():
    return train_and_use()


@pytest.mark.parametrize(
    "context",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")],
    ids=["no_grad", "inference_mode", "autocast"],
)
def test_the_callers_torch_modes_change_nothing_and_are_left_alone(context, outside_any_context):
    def modes():
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")

    with context():
        before = modes()
        np.testing.assert_equal(train_and_use(), outside_any_context)
        assert modes() == before
