"""Each mistake raises an ordinary exception that names its cause."""

import functools

import numpy as np
import pytest

import pixelrs
from random_pixelcnn import QUIET, random_pixelcnn

IMAGES = np.zeros((4, 5, 7, 3), np.uint8)
KNOWN = np.ones((5, 7), bool)
model_with = functools.cache(lambda condition: random_pixelcnn(condition=condition))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": IMAGES + 0.5}, (TypeError, ValueError), "float"),
        ({"data": IMAGES[:0]}, ValueError, "no images|empty"),
        ({"data": IMAGES[0, 0, 0]}, ValueError, "shape"),
        ({"data": IMAGES.astype(int) - 1}, ValueError, "-1|negative"),
        ({"data": IMAGES + 16, "levels": 16}, ValueError, "16.*levels=16"),
        ({"data": IMAGES.astype(int) + 300}, ValueError, "300.*levels=256"),
        ({"data": None}, TypeError, "NoneType"),
        ({"data": "mnsit"}, FileNotFoundError, "mnsit.*mnist"),
        ({"condition": [0, 1, 2]}, ValueError, "3.*4|4.*3"),
        ({"condition": [0.5, 1, 2, 3]}, (TypeError, ValueError), "label"),
        ({"condition": np.zeros((3, 2))}, ValueError, r"4 images.*\(3, 2\)"),
        ({"condition": np.full((4, 2), np.nan)}, ValueError, "NaN"),
        ({"condition": np.zeros((4, 7, 5, 2))}, ValueError, r"\[5, 7, 2\].*\[7, 5, 2\]"),
        ({"condition": [[1.0], [1.0, 2.0], [1.0], [1.0]]}, ValueError, "one shape"),
        ({"arch": "gatd"}, ValueError, "arch.*'gated'.*'gatd'"),
        ({"head": "mixture"}, ValueError, "head.*'logistic'"),
        ({"levels": 1}, ValueError, "levels"),
        ({"levels": 2**20}, ValueError, "levels"),
        ({"levels": 512, "embedding": 0}, ValueError, "embedding"),
        ({"channels": 2}, ValueError, "channels.*3"),
        ({"channels": 8.0}, TypeError, "channels.*integer"),
        ({"channels": 2**62, "head_channels": None}, ValueError, "channels"),
        ({"layers": 0}, ValueError, "layers"),
        ({"kernel": 4}, ValueError, "kernel.*odd"),
        ({"dilations": []}, ValueError, "dilations"),
        ({"dilations": [0]}, ValueError, "dilation"),
        ({"head": "logistic", "mixtures": 0}, ValueError, "mixtures"),
        ({"dropout": 1}, ValueError, "dropout"),
        ({"spatial": True}, ValueError, "spatial"),
        ({"minutes": 1}, ValueError, "one budget"),
        ({"start": 3}, TypeError, "start"),
        ({"validation": IMAGES[..., :2]}, ValueError, "validation.*shape"),
        ({"condition": [0, 1, 0, 1], "validation": IMAGES}, ValueError, r"validation=\(images, condition\)"),
    ],
)
def test_bad_training_arguments_fail_before_anything_is_written(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        pixelrs.train_pixelcnn(**{"data": IMAGES, "steps": 1, "out": tmp_path / "run", **QUIET, **options})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n": 0}, ValueError, "n must be at least 1"),
        ({"n": 2.0}, TypeError, "n must be an integer"),
        ({"n": 2**32}, ValueError, "n must be at most"),
        ({"temperature": -1}, ValueError, "temperature"),
        ({"temperature": np.nan}, ValueError, "temperature"),
        ({"temperature": "hot"}, TypeError, "temperature"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"top_k": 0.9}, TypeError, "top_k"),
        ({"seed": -1}, ValueError, "seed"),
        ({"seed": 2**64}, ValueError, "seed"),
    ],
)
def test_bad_sampling_options(options, error, message):
    with pytest.raises(error, match=message):
        model_with("none").sample(**options)


USES = {
    "sample": lambda model, condition: model.sample(4, condition),
    "log_prob": lambda model, condition: model.log_prob(IMAGES, condition),
    "complete": lambda model, condition: model.complete(IMAGES, KNOWN, condition),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize(
    ("kind", "condition", "error", "message"),
    [
        ("none", 1, ValueError, "without a condition"),
        ("classes", 3, ValueError, "unknown label 3.*0, 1, 2"),
        ("classes", -1, ValueError, "unknown label -1"),
        ("classes", "cat", ValueError, "unknown label 'cat'"),
        ("classes", 0.5, (TypeError, ValueError), "label"),
        ("classes", [], ValueError, "empty"),
        ("classes", [0, 1], ValueError, "2 conditions for 4 images"),
        ("classes", np.eye(4, 3), ValueError, "label"),
        ("vector", None, ValueError, "pass a vector"),
        ("vector", np.zeros(5), ValueError, r"\[4\], not \[5\]"),
        ("vector", np.zeros((3, 4)), ValueError, "3 conditions for 4 images"),
        ("vector", [0, 0, np.inf, 0], ValueError, "infinity"),
        ("vector", "cat", TypeError, "numbers"),
        ("vector", 1, ValueError, "vector.*shape"),
        ("map", np.zeros((7, 5, 2)), ValueError, r"\[5, 7, 2\], not \[7, 5, 2\]"),
        ("caption", None, ValueError, "pass a caption"),
        ("caption", 3, TypeError, "string"),
        ("caption", " ", ValueError, "empty"),
        ("caption", "보라색 꽃", ValueError, "보라색"),
    ],
)
def test_bad_conditions(kind, condition, error, message, use):
    with pytest.raises(error, match=message):
        use(model_with(kind), condition)


@pytest.mark.parametrize("method", ["log_prob", "bits_per_dim", "classify", "complete"])
@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        (IMAGES[..., :2], ValueError, r"\[4, 5, 7, 2\].*\[N, H, W, 3\]"),
        (IMAGES[..., 0], ValueError, r"\[N, H, W, 3\]"),
        (IMAGES + 4, ValueError, "levels=4"),
        (IMAGES + 0.5, (TypeError, ValueError), "float"),
        (IMAGES[:0], ValueError, "no images|empty"),
    ],
)
def test_bad_images(images, error, message, method):
    arguments = {"classify": (), "complete": (KNOWN, 0)}.get(method, (0,))
    with pytest.raises(error, match=message):
        getattr(model_with("classes"), method)(images, *arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model.complete(IMAGES, KNOWN.astype(float)), TypeError, "boolean"),
        (lambda model: model.complete(IMAGES, KNOWN.T), ValueError, r"\(5, 7\).*not \(7, 5\)"),
        (lambda model: model.complete(IMAGES, np.ones((3, 5, 7), bool)), ValueError, r"\(4, 5, 7\), not \(3, 5, 7\)"),
        (lambda model: model.classify(IMAGES), ValueError, "class labels"),
        (lambda model: model.receptive_field(5, 0), ValueError, "y must be at most 4"),
        (lambda _: model_with("classes").log_prob(IMAGES), ValueError, "pass a class label"),
    ],
)
def test_other_mistakes_leave_the_model_usable(call, error, message):
    model = model_with("none")
    before = model.sample(2, seed=0)
    with pytest.raises(error, match=message):
        call(model)
    np.testing.assert_array_equal(model.sample(2, seed=0), before)
