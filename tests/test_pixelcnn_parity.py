"""Likelihoods and gradients against the plain-PyTorch models."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from random_pixelcnn import (
    ARCHS,
    CONDITIONS,
    HEADS,
    altered,
    arrays_of,
    assert_same_gradients,
    random_conditions,
    random_images,
    random_pixelcnn,
    reference_for,
    trainer_from,
)
from reference.pixelcnn import under


def assert_same_log_prob(model):
    images, conditions = random_images(model, 4), random_conditions(model, 4)
    twin, given = reference_for(model, conditions)
    expected = twin.log_prob(images, given).detach().numpy()
    np.testing.assert_allclose(model.log_prob(images, conditions, per_pixel=True), expected, rtol=2e-5, atol=2e-5)
    np.testing.assert_allclose(model.log_prob(images, conditions), expected.sum((1, 2, 3)), rtol=1e-5)


def assert_same_training_step(model):
    images, conditions = random_images(model, 4), random_conditions(model, 4)
    twin, given = reference_for(model, conditions, training=True)
    loss = -twin.log_prob(images, given).mean()
    loss.backward()
    trainer = trainer_from(model, images, conditions)
    (gradients,) = trainer.gradients()
    assert trainer.take_metrics()["bits_per_dim"] == pytest.approx(loss.item() / math.log(2), rel=1e-5)
    assert_same_gradients(gradients, twin.weights)


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_every_variant_matches_pytorch(arch, head, colours, condition):
    model = random_pixelcnn(arch, head, condition, (5, 7, colours))
    assert_same_log_prob(model)
    assert_same_training_step(model)


OPTIONS = {
    "tokens": {"levels": 512, "embedding": 5, "shape": (4, 5, 1)},
    "colour tokens": {"levels": 300, "embedding": 3, "shape": (3, 4, 2)},
    "8-bit softmax": {"levels": 256},
    "8-bit logistic": {"levels": 256, "head": "logistic", "mixtures": 10},
    "10-bit logistic": {"levels": 1024, "head": "logistic", "shape": (4, 5, 1)},
    "binary": {"levels": 2, "shape": (6, 6, 1)},
    "four-colour logistic": {"head": "logistic", "shape": (4, 4, 4)},
    "8-bit residual": {"levels": 256, "head": "residual", "mixtures": 8},
    "residual beyond 8 bits": {"levels": 400, "head": "residual", "shape": (4, 5, 1)},
    "bare": {"embedding": 0, "head_channels": 0, "kernel": 7, "dilations": [1], "condition": "classes"},
    "wide": {"channels": 48, "head_channels": 70, "layers": 3, "kernel": 5},
    "map learned from a vector": {"condition": "vector", "spatial": True, "shape": (5, 19, 1)},
    "map learned from a caption": {"condition": "caption", "spatial": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("arch", ARCHS)
def test_other_options_match_pytorch(arch, options):
    model = random_pixelcnn(arch, **options)
    assert_same_log_prob(model)
    assert_same_training_step(model)


def test_log_scales_stop_at_minus_seven():
    model = random_pixelcnn(head="logistic", shape=(5, 7, 1), levels=2048, mixtures=2)
    # Logits, means, log-scales: a needle at the middle value, and a broad component.
    head = {"head.bias": np.float32([0, 0, 0, 0, -9, 0]), "head.conv.weight": np.zeros((1, 10, 6), np.float32)}
    model, images = altered(model, head), np.arange(1006, 1041).reshape(1, 5, 7, 1)
    expected = reference_for(model, None)[0].log_prob(images).detach()
    np.testing.assert_allclose(model.log_prob(images, per_pixel=True), expected, atol=1e-3)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    arch=st.sampled_from(ARCHS),
    head=st.sampled_from(HEADS),
    condition=st.sampled_from(CONDITIONS),
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4)),
    levels=st.integers(2, 40),
    channels=st.integers(4, 35),
    layers=st.integers(1, 3),
    kernel=st.sampled_from([3, 5]),
    dilations=st.lists(st.integers(1, 5), min_size=1, max_size=2),
)
def test_any_size_scores_as_pytorch_does(**options):
    assert_same_log_prob(random_pixelcnn(**options))


@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_no_hidden_tap_is_stored(arch, head, colours):
    model = random_pixelcnn(arch, head, shape=(5, 7, colours))
    twin, arrays = reference_for(model, None)[0], arrays_of(model._checkpoint)
    twin.log_prob(random_images(model, 1))
    convolutions = {name.rpartition(".")[0] for name in arrays if ".conv." in name or ".link." in name}
    stored = {name: sum(array.size for array in under(arrays, f"{name}.").values()) for name in convolutions}
    assert stored == twin.live_weights
