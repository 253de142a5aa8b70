"""Sources in memory, the `captions=` and labels arguments, and the built-in sets."""

import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from pixelrs.data import Data, as_captions, as_images, as_labels, downloads, read_data

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), dtype=np.uint8)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    arrays.arrays(
        st.sampled_from(["<i2", ">i4", "<u2", "<i8"]),
        arrays.array_shapes(min_dims=3, max_dims=4, max_side=4),
        elements=st.integers(0, 300),
    )
)
def test_any_integer_array_keeps_its_values(array):
    images = as_images(array.T)
    assert images.dtype == (np.uint8 if array.max() <= 255 else np.int32)
    assert images.ndim == 4 and images.flags.c_contiguous
    assert np.array_equal(images.reshape(array.T.shape), array.T)


def test_every_container_gives_the_same_images():
    for source in (RGB, torch.from_numpy(RGB), list(RGB), RGB.tolist(), [Image.fromarray(image) for image in RGB]):
        assert np.array_equal(as_images(source), RGB)
        assert np.array_equal(read_data(source).images, RGB)
    assert as_images(RGB) is RGB
    assert np.array_equal(as_images(RGB > 9), (RGB > 9).astype(int))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (RGB / 255, {}, "not floats"),
        (RGB.astype(int) - 300, {}, "negative"),
        (RGB.astype(np.int64) << 32, {}, "int32"),
        (RGB[:0], {}, "no images"),
        ([], {}, "no images"),
        (RGB[0, :, :, 0], {}, r"\[N,H,W\]"),
        (RGB.transpose(0, 3, 1, 2), {}, r"transpose\(0, 2, 3, 1\)"),
        (np.zeros((8, 4, 32, 32), np.uint8), {}, "channel-first"),
        (Data(np.zeros((8, 2, 9, 28), np.uint8)), {}, "channel-first"),
        (np.zeros((8, 13, 16, 16), np.uint8), {}, r"channel-first.*Data\(images\)"),
        (torch.zeros(3, 9, 12, dtype=torch.uint8), {}, r"one channel-first.*images\[\.\.\., None\]"),
        (np.zeros((12, 9, 3), np.uint8), {}, r"one RGB image.*image\[None\]"),
        (Data(RGB, names=["a"]), {}, "1 names for 4 images"),
        ([RGB[0], RGB[1, :5]], {}, "image 1 is 5x8.*size="),
        (RGB.astype(int) + 256, {"size": 4}, "above 255"),
        (RGB[..., :2], {"channels": 3}, "2 channels"),
        (np.zeros((1, 1, 2049), np.uint8), {}, "limit is 2048"),
        (RGB, {"size": 10**6}, "size must be"),
        (RGB, {"channels": 2}, "channels must be"),
        (RGB, {"split": "tset"}, "split must be"),
        (Data(RGB, labels=np.arange(3)), {}, "3 labels for 4 images"),
        ([(torch.full((3, 4, 4), -1.0), 0)], {}, "item 0.*Normalize"),
    ],
)
def test_bad_input_names_its_cause(source, options, message):
    with pytest.raises(ValueError, match=message):
        read_data(source, **options)


def test_unusual_shapes_that_are_no_mistake():
    assert read_data(np.zeros((2, 4, 4, 8), np.uint8)).images.shape == (2, 4, 4, 8)
    assert read_data(Data(np.zeros((2, 8, 16, 16), np.uint8))).images.shape == (2, 8, 16, 16)
    assert read_data(np.zeros((3, 9, 9, 1), np.uint8)).images.shape == (3, 9, 9, 1)
    digits = np.arange(2 * 784).reshape(2, 28, 28, 1)
    assert np.array_equal(read_data(digits.reshape(2, 784)).images, digits)


def test_size_keeps_the_centre_and_adds_no_levels():
    assert np.array_equal(read_data(RGB, size=6).images, RGB[:, :, 1:7])
    assert np.array_equal(read_data(RGB, size=(3, 8)).images, RGB[:, 1:4])
    assert read_data(RGB // 128 * 100, size=20).images.max() == 100
    assert read_data([RGB[0], RGB[1, :5]], size=4).images.shape == (2, 4, 4, 3)


def test_channels_convert_both_ways():
    grey = RGB[..., :1]
    assert np.array_equal(read_data(grey, channels=3).images, grey.repeat(3, 3))
    assert np.abs(read_data(RGB, channels=1).images[..., 0] - RGB @ [0.299, 0.587, 0.114]).max() < 0.6


def test_datasets_in_torchvision_form():
    planes = torch.from_numpy(RGB).permute(0, 3, 1, 2)
    for tensor in (planes / 255, planes, torch.from_numpy(RGB)):
        data = read_data(torch.utils.data.TensorDataset(tensor, torch.arange(4)))
        assert np.array_equal(data.images, RGB)
        assert data.labels.tolist() == [0, 1, 2, 3] and data.captions is None


def test_dataset_targets():
    assert read_data([(RGB[0], "cat")]).labels.tolist() == ["cat"]
    sentence = read_data([(RGB[0], "a grey cat")])
    assert sentence.labels is None and sentence.captions == [["a grey cat"]]
    record = read_data(iter([{"image": Image.fromarray(RGB[0]), "text": ["a", "b"], "label": 3}]))
    assert record.labels.tolist() == [3] and record.captions == [["a", "b"]]


def test_captions_and_labels_arguments():
    assert as_captions(["a", ("b", "c")], 2) == [["a"], ["b", "c"]]
    for labels in ([1, 0], torch.tensor([1, 0]), np.array([[1], [0]], np.uint8), [torch.tensor(1), np.int8(0)]):
        assert as_labels(labels, 2).dtype == np.int64 and as_labels(labels, 2).tolist() == [1, 0]
    assert as_labels(np.array(["b", "a"], object), 2).dtype.kind == "U"


@pytest.mark.parametrize(
    ("check", "value", "message"),
    [
        (as_captions, "ab", "must be a list"),
        (as_captions, ["a"], "1 captions for 2 images"),
        (as_captions, ["a", " "], r"captions\[1\].*empty"),
        (as_captions, ["a", None], r"captions\[1\] must be a string"),
        (as_labels, [1, "a"], r"labels\[1\]"),
        (as_labels, np.eye(2, dtype=int), "one-hot"),
        (as_labels, [0.5, 1.0], "floats"),
    ],
)
def test_bad_captions_and_labels(check, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(value, 2)


def test_shapes_match_their_captions():
    data = read_data("shapes", split="test")
    assert data.images.shape == (400, 32, 32, 3)
    assert np.array_equal(data.images, read_data("shapes", split="test").images)
    assert not np.array_equal(data.images, read_data("shapes").images[:400])
    areas = {"small": [], "large": []}
    for image, label, captions in zip(data.images, data.labels, data.captions, strict=True):
        _, size, colour, shape = captions[0].split()
        assert shape == label and all(colour in caption for caption in captions)
        if colour in ("red", "green", "blue"):
            assert image.max((0, 1)).argmax() == ("red", "green", "blue").index(colour)
        if shape == "circle":
            areas[size].append((image.max(2) > 110).sum())
    assert max(areas["small"]) < min(areas["large"])
    halved = read_data(read_data("shapes", split="test", size=64), size=32).images
    assert np.abs(halved.astype(int) - data.images).mean() < 1


def test_download_checks_sums_and_then_works_offline(tmp_path, monkeypatch):
    name, content = "train-images-idx3-ubyte.gz", gzip.compress(struct.pack(">4I", 0x803, 1, 1, 2) + b"\7\11")
    (tmp_path / name).write_bytes(content)
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    md5 = {name: "0" * 32}
    monkeypatch.setitem(downloads.DOWNLOADS, "mnist", (f"http://127.0.0.1:{server.server_port}/", md5))
    monkeypatch.setenv("PIXELRS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    try:
        with pytest.raises(OSError, match=rf"(?s)checksum is wrong.*Put these files in .*cache.mnist.*{name}"):
            read_data("mnist", progress=False)
        md5[name] = hashlib.md5(content).hexdigest()
        (tmp_path / name).unlink()
        with pytest.raises(OSError, match=r"HTTPError.*Put these files"):
            read_data("mnist", progress=False)
        (tmp_path / name).write_bytes(content)
        assert read_data("mnist").images.ravel().tolist() == [7, 9]
    finally:
        server.shutdown()
        server.server_close()
    assert read_data("MNIST").images.ravel().tolist() == [7, 9]
