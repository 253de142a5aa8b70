"""A model does to later data what training did to its own, or nothing."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pixelrs
from random_pixelcnn import ARCHS, HEADS, QUIET, random_pixelcnn

TINY = {"channels": 6, "layers": 1, "steps": 2, **QUIET}
GREY = np.random.default_rng(0).integers(0, 256, (8, 8, 8), np.uint8)
LARGE = np.random.default_rng(1).integers(0, 256, (2, 20, 30), np.uint8)


def saved(folder, images):
    folder.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{index:02}.png")
    return folder


def reloaded(model, folder):
    model.save(folder / "model.safetensors")
    return pixelrs.load(folder / "model.safetensors", device="cpu")


@pytest.mark.parametrize("size", [None, 8])
def test_pictures_are_scored_whole_where_training_resized_none(tmp_path, size):
    model = reloaded(pixelrs.train_pixelcnn(saved(tmp_path / "train", GREY), size=size, **TINY), tmp_path)
    folder = saved(tmp_path / "large", LARGE)
    assert model.log_prob(folder, per_pixel=True).shape == (2, 20, 30, 1)
    for source in (folder, sorted(folder.iterdir()), [Image.fromarray(image) for image in LARGE]):
        np.testing.assert_array_equal(model.log_prob(source), model.log_prob(LARGE))


def test_pictures_are_resized_as_the_training_files_were(tmp_path):
    folder = saved(tmp_path / "large", LARGE)
    model = reloaded(pixelrs.train_pixelcnn(folder, size=6, **TINY), tmp_path)
    expected = model.log_prob(pixelrs.read_data(folder, size=6))
    for source in (folder, sorted(folder.iterdir()), [Image.fromarray(image) for image in LARGE]):
        np.testing.assert_array_equal(model.log_prob(source), expected)
    assert model.log_prob(LARGE, per_pixel=True).shape == LARGE.shape


def test_only_arrays_like_the_training_arrays_are_resized():
    model = pixelrs.train_pixelcnn(GREY, size=4, **TINY)
    np.testing.assert_array_equal(model.log_prob(GREY), model.log_prob(pixelrs.read_data(GREY, size=4)))
    assert model.log_prob(LARGE, per_pixel=True).shape == LARGE.shape


def test_fine_tuning_records_a_size_only_if_it_resizes(tmp_path):
    small, large = saved(tmp_path / "small", GREY), saved(tmp_path / "large", LARGE)
    start = pixelrs.train_pixelcnn(small, **TINY)
    assert pixelrs.train_pixelcnn(small, start=start, **TINY).log_prob(large, per_pixel=True).shape[1:3] == (20, 30)
    assert pixelrs.train_pixelcnn(large, start=start, **TINY).log_prob(large, per_pixel=True).shape[1:3] == (8, 8)


@pytest.mark.parametrize("is_cached", [False, True])
def test_pictures_of_mixed_sizes_each_get_their_own_score(tmp_path, monkeypatch, is_cached):
    monkeypatch.setattr(pixelrs.data.decode, "_CACHED_FROM_FILES", 0 if is_cached else 500)
    model = pixelrs.train_pixelcnn(GREY, np.arange(8) % 2, **TINY)
    images, labels = [GREY[0], LARGE[0], LARGE[1, :3]], [1, 0, 1]
    each = [
        model.log_prob(image[None, ..., None], k, per_pixel=True)[0] for image, k in zip(images, labels, strict=True)
    ]
    for source in (saved(tmp_path / "set", images), images):
        for found, expected in zip(model.log_prob(source, labels, per_pixel=True), each, strict=True):
            np.testing.assert_array_equal(found, expected)
        bits = -sum(one.sum() for one in each) / sum(one.size for one in each) / np.log(2)
        assert model.bits_per_dim(source, labels) == pytest.approx(bits)
        assert model.classify(source).shape == (3,)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_the_strips_of_a_large_picture_have_no_seams(arch, head):
    model = random_pixelcnn(arch, head, "map", head_channels=4096)  # so wide that a strip has few rows
    rng = np.random.default_rng(0)
    image, maps = rng.integers(0, 4, (1, 90, 50, 3)), rng.normal(size=(1, 90, 50, 2)).astype(np.float32)
    whole = model.to_torch()(*(torch.from_numpy(each) for each in (image, maps)))
    expected = np.take_along_axis(whole.log_softmax(-1).detach().numpy(), image[..., None], -1)[..., 0]
    np.testing.assert_allclose(model.log_prob(image, maps, per_pixel=True), expected, atol=2e-4)
    assert model.log_prob(image, maps)[0] == pytest.approx(expected.sum(dtype=float), rel=1e-5)


def test_a_model_that_is_tied_to_its_size_refuses_other_files(tmp_path):
    folder = saved(tmp_path / "large", LARGE)
    with pytest.raises(ValueError, match="learned a map of 8x8 pixels, so it cannot take 20x30"):
        pixelrs.train_pixelcnn(GREY, np.arange(8) % 2, spatial=True, **TINY).log_prob(folder, 0)
    with pytest.raises(ValueError, match=r"takes \[N, 8, 8, 1\]"):
        pixelrs.train_autoencoder(GREY, **TINY).encode(folder)


def test_a_model_of_format_1_still_reads_files_at_its_size(tmp_path):
    model = pixelrs.load(Path(__file__).parent / "format_1" / "run", device="cpu")
    folder = saved(tmp_path / "large", [np.full((9, 9), 200, np.uint8)])
    np.testing.assert_array_equal(model.log_prob(folder, "cat"), model.log_prob(np.full((1, 4, 4, 3), 3), "cat"))


@pytest.mark.parametrize("train", [pixelrs.train_pixelcnn, pixelrs.train_autoencoder])
def test_a_dark_split_is_reduced_as_the_bright_one_was(tmp_path, train):
    saved(tmp_path / "set" / "train", GREY)
    saved(tmp_path / "set" / "test", GREY // 17)
    model = reloaded(train(tmp_path / "set", levels=16, validation=tmp_path / "set", **TINY), tmp_path)
    score = getattr(model, "bits_per_dim", None) or (lambda data: model.evaluate(data)["bits_per_dim"])
    assert score(tmp_path / "set") == score(GREY // 17 // 16) == model.metrics["validation_bits_per_dim"]


def test_pictures_are_not_reduced_for_a_model_of_arrays(tmp_path):
    with pytest.raises(ValueError, match="did not come from such pictures"):
        pixelrs.train_pixelcnn(GREY // 16, levels=16, **TINY).log_prob(saved(tmp_path / "set", GREY))
    (tmp_path / "tokens").mkdir()
    np.save(tmp_path / "tokens" / "images.npy", GREY)
    with pytest.raises(ValueError, match="with levels=16"):
        pixelrs.train_pixelcnn(tmp_path / "tokens", levels=16, **TINY)


def test_sixteen_bit_pictures_keep_their_values_or_the_scale_of_training(tmp_path):
    deep = GREY.astype(np.uint16) * 16 + 3
    folder, dark = saved(tmp_path / "deep", deep), saved(tmp_path / "dark", deep // 8)
    wide = pixelrs.train_pixelcnn(folder, levels=4096, head="logistic", **TINY)
    np.testing.assert_array_equal(wide.log_prob(dark), wide.log_prob(deep // 8))
    for source in (folder, [Image.fromarray(image) for image in deep]):
        narrow = reloaded(pixelrs.train_pixelcnn(source, **TINY), tmp_path)
        np.testing.assert_array_equal(narrow.log_prob(dark), narrow.log_prob(deep // 8 // 16))
    with pytest.raises(ValueError, match="use 12 bits"):
        pixelrs.train_pixelcnn(GREY, **TINY).log_prob(folder)


@pytest.mark.parametrize(
    ("images", "levels"), [(GREY > 127, 2), (GREY // 128, 2), (GREY // 20, 16), (GREY // 4, 256), (GREY * 0, 256)]
)
def test_the_levels_follow_the_values(images, levels):
    assert pixelrs.train_pixelcnn(images, **TINY).config["levels"] == levels
    assert pixelrs.train_autoencoder(images, **TINY).config["pixelcnn"]["levels"] == levels
    assert pixelrs.train_pixelcnn(images, levels=256, **TINY).config["levels"] == 256


def test_dark_pictures_keep_256_levels_and_masks_get_two(tmp_path):
    assert pixelrs.train_pixelcnn(saved(tmp_path / "dark", GREY // 20), **TINY).config["levels"] == 256
    assert pixelrs.train_pixelcnn(saved(tmp_path / "masks", GREY // 128), **TINY).config["levels"] == 2
