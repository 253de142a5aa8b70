"""Lossless compression. `streams/` holds models and streams of format 1, which every later release must decode.

Never regenerate them.
"""

import binascii
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import pixelrs
from pixelrs.cli import main
from random_pixelcnn import ARCHS, HEADS, QUIET, altered, arrays_of, random_conditions, random_images, random_pixelcnn

STREAMS = Path(__file__).parent / "streams"
RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


def assert_round_trip(model, images, condition=None):
    streams = model.compress(images, condition)
    np.testing.assert_array_equal(model.decompress(streams, condition), images)
    return np.array([len(stream) for stream in streams])


@pytest.mark.parametrize("condition", ["none", "classes", "vector", "map"])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_a_stream_has_about_the_length_of_its_likelihood(arch, head, condition):
    model = random_pixelcnn(arch, head, condition, levels=19)
    conditions = random_conditions(model, 3)
    images = np.asarray(model.sample(3, conditions, seed=0))
    excess = assert_round_trip(model, images, conditions) + model.log_prob(images, conditions) / math.log(2) / 8
    assert excess.min() > 0 and excess.max() <= 16


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    arch=st.sampled_from(ARCHS),
    head=st.sampled_from(HEADS),
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4)),
    levels=st.sampled_from([2, 3, 16, 17, 255, 257, 5000]),
)
def test_any_image_comes_back(**options):
    model = random_pixelcnn(**options)
    assert_round_trip(model, random_images(model, 2))


@pytest.mark.parametrize("head", HEADS)
def test_values_that_the_model_thinks_impossible_come_back(head):
    model = random_pixelcnn(head=head, levels=256)
    model = altered(model, {"head.bias": arrays_of(model._checkpoint)["head.bias"] * 1e4})
    assert_round_trip(model, random_images(model, 4))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_the_bytes_depend_on_neither_threads_nor_batch(arch, head):
    model = random_pixelcnn(arch, head, "vector", channels=80)  # wide enough for threads to share a wavefront
    vectors = random_conditions(model, 3)
    images = np.random.default_rng(0).integers(0, 4, (3, 20, 140, 3))
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        streams = model.compress(images, vectors)
        torch.set_num_threads(3)
        assert model.compress(images[:1], vectors[0]) == streams[:1]
        np.testing.assert_array_equal(model.decompress(streams[1], vectors[1]), images[1:2])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("path", sorted(STREAMS.glob("*.safetensors")), ids=lambda path: path.stem)
def test_stored_streams_decode_and_are_written_again(path):
    model = pixelrs.load(path, device="cpu")
    with np.load(STREAMS / "streams.npz") as stored:
        for size in ("small", "large"):
            image, stream = (stored[f"{path.stem}/{size}/{part}"] for part in ("image", "stream"))
            condition = stored.get(f"{path.stem}/{size}/condition")
            np.testing.assert_array_equal(model.decompress(stream.tobytes(), condition), image)
            assert model.compress(image, condition) == [stream.tobytes()]


def test_mixed_sizes_come_back_as_a_list_and_nothing_is_resized(tmp_path):
    model = pixelrs.train_pixelcnn([Image.fromarray(RGB)] * 2, size=4, channels=6, layers=1, steps=1, **QUIET)
    images = [RGB, RGB[:2], RGB[::-1]]
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    assert model.compress(tmp_path) == model.compress(images)
    for found, expected in zip(model.decompress(model.compress(images)), images, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_wrong_model_condition_or_byte_never_gives_a_picture():
    model = random_pixelcnn(condition="classes")
    (stream,) = model.compress(random_images(model, 1), 1)
    with pytest.raises(ValueError, match="another class"):
        model.decompress(stream, 2)
    with pytest.raises(ValueError, match="another model"):
        random_pixelcnn("masked", condition="classes").decompress(stream)
    with pytest.raises(ValueError, match="fail their checksum"):
        altered(model, dilations=[2, 1]).decompress(stream)
    with pytest.raises(ValueError, match=r"stream 1: .*cut short or damaged"):
        model.decompress([stream, stream[:-1]])
    with pytest.raises(ValueError, match="format version 2"):
        model.decompress(b"\xb2" + stream[1:])
    with pytest.raises(TypeError, match="must be bytes"):
        model.decompress("a.pxr")
    by_vector = random_pixelcnn(condition="vector")
    with pytest.raises(ValueError, match="fail their checksum"):
        by_vector.decompress(by_vector.compress(random_images(model, 1), np.zeros(4)), np.ones(4))


@pytest.mark.parametrize("head", HEADS)
def test_random_payloads_behind_a_valid_header_are_refused(head):
    model = random_pixelcnn(head=head, levels=300)
    header = model.compress(random_images(model, 1))[0][:9]
    rng = np.random.default_rng(0)
    for payload in [b"", b"\xff" * 200, *(rng.bytes(rng.integers(1, 300)) for _ in range(200))]:
        with pytest.raises(ValueError, match="fail their checksum"):
            model.decompress(header + payload + binascii.crc_hqx(header + payload, 0xFFFF).to_bytes(2, "little"))


@pytest.mark.parametrize(("condition", "name"), [("caption", "captions"), ("spatial", "spatial=True")])
def test_a_condition_that_cannot_be_exact_is_refused_by_name(condition, name):
    model = random_pixelcnn(condition=condition)
    with pytest.raises(ValueError, match=f"{name}.* cannot compress"):
        model.compress(random_images(model, 1), random_conditions(model, 1))


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def model_file(tmp_path):
    random_pixelcnn(head="residual", condition="classes", levels=256).save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_the_commands_round_trip_a_folder_and_name_each_file_that_they_refuse(tmp_path, model_file):
    source = tmp_path / "in"
    (source / "1").mkdir(parents=True)
    picture = Image.fromarray(RGB)
    kept = {
        "a.png": picture,
        "a.jpg": picture,
        "1/b.png": picture.rotate(90, expand=True),
        "p.png": picture.quantize(5),
    }
    refused = {
        "alpha.png": Image.fromarray(np.dstack([RGB, RGB[..., 0]])),
        "cmyk.tif": picture.convert("CMYK"),
        "deep.png": Image.fromarray(RGB[..., 0].astype(np.uint16) * 9),
        "grey.png": picture.convert("L"),
    }
    for name, each in (kept | refused).items():
        each.save(source / name)
    picture.save(source / "frames.gif", save_all=True, append_images=[picture.rotate(180)])
    before = {path: path.read_bytes() for path in source.rglob("*.*")}

    result = run("compress", model_file, source, "-o", tmp_path / "packed")
    assert result.exit_code == 1 and "5 of 9 files were refused" in result.stderr and "metadata" in result.stderr
    assert all(name in result.stderr for name in [*refused, "frames.gif"])
    assert pixelrs.load(model_file).decompress((tmp_path / "packed/1/b.png.pxr").read_bytes(), 1).shape == (1, 9, 6, 3)
    for _ in range(2):
        assert run("decompress", model_file, tmp_path / "packed", "-o", tmp_path / "out").exit_code == 0
    for name in kept:
        back = Image.open(tmp_path / "out" / name.replace(".jpg", ".jpg.png"))
        np.testing.assert_array_equal(back, Image.open(source / name).convert("RGB"))
    assert "is not overwritten" in run("compress", model_file, source / "a.png", "-o", source / "a.png").stderr
    assert (
        "is not overwritten"
        in run("decompress", model_file, tmp_path / "packed/p.png.pxr", "-o", source / "p.png").stderr
    )
    assert "end" in run("decompress", model_file, tmp_path / "packed/p.png.pxr", "-o", tmp_path / "p.jpg").stderr
    assert {path: path.read_bytes() for path in source.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("pixels", "levels"),
    [(RGB[..., 0].astype(np.uint16) * 16, 4096), (RGB[..., 0] // 128 * 255, 2), (RGB // 128, None)],
)
def test_the_commands_give_back_pictures_of_other_levels(tmp_path, pixels, levels):
    Image.fromarray(pixels).save(tmp_path / "a.png")
    pixelrs.train_pixelcnn(
        tmp_path / "a.png", levels=levels, channels=6, layers=1, steps=1, out=tmp_path / "run", **QUIET
    )
    assert run("compress", tmp_path / "run", tmp_path / "a.png", "-o", tmp_path / "a.pxr").exit_code == 0
    assert run("decompress", tmp_path / "run", tmp_path / "a.pxr", "-o", tmp_path / "b.png").exit_code == 0
    np.testing.assert_array_equal(Image.open(tmp_path / "b.png"), pixels)
    Image.fromarray(RGB[..., 0]).save(tmp_path / "other.png")
    assert run("compress", tmp_path / "run", tmp_path / "other.png", "-o", tmp_path / "other.pxr").exit_code == 1
