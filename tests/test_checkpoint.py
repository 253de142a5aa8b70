"""A model's file holds all of the model, and anything else is refused by name."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import pixelrs
from random_pixelcnn import CAPTIONS, arrays_of, random_images, random_pixelcnn


@pytest.fixture(scope="module")
def model():
    model = random_pixelcnn(condition="classes")
    model.history = [{"step": 1, "bits_per_dim": 2.5}]
    return model


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    model.save(path)
    return path


def rewritten(saved, folder, tensors=None, config=None, **metadata):
    """A copy made by the safetensors library. A tensor or a field that is None is left out."""

    def present(items):
        return {key: value for key, value in items.items() if value is not None}

    with safetensors.safe_open(saved, "numpy") as file:
        metadata = file.metadata() | metadata
    metadata["config"] = json.dumps(present(json.loads(metadata["config"]) | (config or {})))
    save_file(present(load_file(saved) | (tensors or {})), folder / "edited.safetensors", present(metadata))
    return folder / "edited.safetensors"


def test_the_file_is_plain_safetensors_and_round_trips(model, saved, tmp_path):
    np.testing.assert_equal(load_file(saved), arrays_of(model._checkpoint))
    loaded = pixelrs.load(rewritten(saved, tmp_path), device="cpu")
    assert type(loaded) is pixelrs.PixelCNN
    assert (loaded.config, loaded.history) == (model.config, model.history)
    assert loaded.parameter_count == sum(array.size for array in load_file(saved).values())
    np.testing.assert_equal(arrays_of(loaded._checkpoint), load_file(saved))


FRESH = """
import sys, numpy, pixelrs
model = pixelrs.load("model.safetensors", device="cpu")
numpy.savez("results.npz", model.log_prob(numpy.load("images.npy"), sys.argv[1]), model.sample(2, sys.argv[1], seed=0))
"""


def test_a_fresh_process_gives_the_same_results_from_the_file_alone(tmp_path):
    model = random_pixelcnn("single-stack", condition="caption")
    images = random_images(model, 3)
    model.save(tmp_path / "model.safetensors")
    np.save(tmp_path / "images.npy", images)
    subprocess.run([sys.executable, "-c", FRESH, CAPTIONS[0]], cwd=tmp_path, check=True)
    with np.load(tmp_path / "results.npz") as results:
        scores, drawn = results.values()
    np.testing.assert_allclose(scores, model.log_prob(images, CAPTIONS[0]), rtol=1e-6)
    np.testing.assert_array_equal(drawn, model.sample(2, CAPTIONS[0], seed=0))


def test_every_tensor_is_required(saved, tmp_path):
    for name in load_file(saved):
        with pytest.raises(ValueError, match=f"'{name}' is missing"):
            pixelrs.load(rewritten(saved, tmp_path, {name: None}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {"stray": np.zeros(2, "f4")}}, "'stray' is not part of this model"),
        ({"tensors": {"head.bias": np.zeros(11, "f4")}}, r"'head.bias' has shape \[11\].*\[12\]"),
        ({"tensors": {"head.bias": np.zeros((1, 12), "f4")}}, r"'head.bias' has shape \[1, 12\]"),
        ({"tensors": {"head.bias": np.zeros(0, "f4")}}, r"'head.bias' has shape \[0\]"),
        ({"tensors": {"head.bias": np.zeros(12, "f2")}}, "'head.bias' has type F16"),
        ({"tensors": {"head.bias": np.full(12, np.nan, "f4")}}, "'head.bias' holds NaN"),
        ({"pixelrs_format": "999"}, "version 999.*upgrade"),
        ({"pixelrs_format": None}, "not a pixelrs checkpoint"),
        ({"kind": "diffusion"}, "diffusion"),
        ({"config": {"arch": "transformer"}}, "transformer"),
        ({"config": {"levels": None}}, "levels"),
        ({"config": {"attention": True}}, "attention"),
        ({"config": {"layers": 1}}, "tensor"),
        ({"config": {"condition": {"kind": "classes", "labels": []}}}, "condition"),
        ({"config": {"height": 10**12}}, "height"),
        ({"config": {"width": -1}}, "width"),
        ({"config": {"channels": 2**62}}, "channels"),
        ({"config": {"dilations": [10**9]}}, "dilation"),
        # Within each limit, but terabytes in all.
        ({"config": {"channels": 4096, "layers": 256, "kernel": 15}}, "has shape"),
    ],
)
def test_a_file_that_does_not_match_its_model_is_refused(saved, tmp_path, changes, message):
    with pytest.raises(ValueError, match=f"edited.safetensors.*{message}"):
        pixelrs.load(rewritten(saved, tmp_path, **changes))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_file_cut_anywhere_is_called_truncated(saved, data):
    content, path = saved.read_bytes(), saved.with_name("cut.safetensors")
    path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1) | st.just(-1))])
    with pytest.raises(ValueError, match=r"cut\.safetensors.*truncated"):
        pixelrs.load(path)


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    "content",
    [
        b"PK\x03\x04 as torch.save writes",
        (2**60).to_bytes(8, "little") + b"{}",
        with_header({"huge": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}),
        with_header({"huge": {"dtype": "F32", "shape": [2**40, 2**40], "data_offsets": [0, 0]}}),
    ],
    ids=["zip", "huge header", "huge tensor", "overflowing shape"],
)
def test_other_formats_and_absurd_sizes_are_refused(content, tmp_path):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(ValueError, match="not in safetensors format"):
        pixelrs.load(tmp_path / "model.pt")


def test_a_missing_file_or_an_empty_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        pixelrs.load(tmp_path / "absent.safetensors")
    with pytest.raises(FileNotFoundError, match=r"holds no model\.safetensors"):
        pixelrs.load(tmp_path)


def test_save_makes_folders_replaces_the_file_and_leaves_nothing_else(model, tmp_path):
    path = tmp_path / "new" / "모델.safetensors"
    random_pixelcnn("masked").save(str(path))
    model.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert pixelrs.load(str(path)).config == model.config


def test_a_failed_save_names_the_path_and_leaves_nothing(model, tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError, match="folder"):
        model.save(tmp_path / "folder")
    assert list(tmp_path.rglob("*")) == [tmp_path / "folder"]
