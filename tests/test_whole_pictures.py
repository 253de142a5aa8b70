"""Photographs: their recipe, crops of them, and calls at sizes that training never saw."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import pixelrs
from pixelrs import _native
from pixelrs.cli import main
from random_pixelcnn import ARCHS, HEADS, QUIET, random_pixelcnn
from tiny_runs import weights

TINY = {"channels": 8, "layers": 1, "steps": 2, **QUIET}


def photograph(height, width, seed=0):
    """Smooth, with a little grain that the colours share."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(30, 220, (height // 8 + 2, width // 8 + 2, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return (smooth + rng.normal(0, 2, (height, width, 1))).round().clip(0, 255).astype(np.uint8)


PHOTOGRAPHS = np.stack([photograph(24, 24, seed) for seed in range(20)])


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("images", "options", "expected"),
    [
        (PHOTOGRAPHS, {}, ("logistic", True)),
        (PHOTOGRAPHS[..., 0], {"arch": "masked"}, ("logistic", True)),
        (PHOTOGRAPHS.astype(int) * 16, {"levels": 4096}, ("logistic", True)),
        (PHOTOGRAPHS, {"head": "softmax"}, ("softmax", False)),
        (PHOTOGRAPHS, {"head": "logistic", "residual": False}, ("logistic", False)),
        (PHOTOGRAPHS, {"arch": "single-stack"}, ("softmax", False)),
        (np.random.default_rng(0).permutation(256)[PHOTOGRAPHS], {}, ("softmax", False)),  # tokens
        (PHOTOGRAPHS // 32, {}, ("softmax", False)),
        ("shapes", {}, ("softmax", False)),
    ],
)
def test_the_data_chooses_the_head(images, options, expected):
    config = pixelrs.train_pixelcnn(images, **TINY | options).config
    assert (config["head"], config["residual"]) == expected


def test_the_residual_recipe_learns_photographs_sooner():
    unseen = photograph(40, 50, seed=99)[None]
    call = TINY | {"steps": 100, "channels": 16, "validation": False, "head": "logistic"}
    bits = [pixelrs.train_pixelcnn(PHOTOGRAPHS, residual=on, **call).bits_per_dim(unseen) for on in (True, False)]
    assert bits[0] < bits[1] - 1


@pytest.mark.parametrize("size", [(9, 4), (20, 140)])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_any_size_is_drawn_from_the_distribution_that_scores_it(arch, head, size, threads):
    model = random_pixelcnn(arch, head, "vector", channels=80)  # wide enough for threads to share a wavefront
    vector = np.ones(4)
    threads(3)
    drawn = np.asarray(model.sample(1, vector, size=size, seed=5))
    shares = np.exp(model.logits(drawn, vector).astype(float))
    upper = np.take_along_axis(shares.cumsum(-1), drawn[..., None], -1)[..., 0]
    lower = upper - np.take_along_axis(shares, drawn[..., None], -1)[..., 0]
    noise = _native.PixelCnn.noise(5, 1, [*size, 3]).numpy()
    assert np.maximum(noise - upper, lower - noise).max() < 1e-4
    known = np.random.default_rng(0).random(size) < 0.5
    np.testing.assert_array_equal(model.complete(np.where(known[..., None], drawn, 0), known, vector, seed=5), drawn)
    threads(1)
    np.testing.assert_array_equal(model.sample(2, vector, size=size, seed=5)[:1], drawn)


def test_the_top_of_a_tall_picture_is_that_of_a_short_one_and_its_noise_is_its_own():
    model = random_pixelcnn(head="residual", shape=(4, 4, 1))
    tall = np.asarray(model.sample(1, size=(3000, 200), seed=0))
    np.testing.assert_array_equal(tall[:, :20], model.sample(1, size=(20, 200), seed=0))
    shares = np.exp(model.logits(tall[:, -60:]).astype(float))[:, -20:]
    noise = _native.PixelCnn.noise(0, 1, [3000, 200, 1]).numpy()[:, -20:]
    assert np.mean((shares.cumsum(-1) < noise[..., None]).sum(-1) == tall[:, -20:]) > 0.999


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("head", ["softmax", "residual"])
def test_threads_that_share_one_image_give_its_gradient(head, precision, threads):
    net = random_pixelcnn(head=head, condition="classes").to_torch()
    image = torch.randint(4, (1, 37, 41, 3), generator=torch.Generator().manual_seed(0))
    gradients = []
    for count in (1, 5):
        threads(count)
        with torch.autocast("cpu", enabled=precision == "bf16"):
            found = torch.autograd.grad(net.log_prob(image, 1).sum(), list(net.parameters()))
        gradients.append(torch.cat([each.flatten() for each in found]))
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[0].norm()


def test_a_size_that_cannot_be_drawn_is_refused():
    with pytest.raises(ValueError, match="learned a map of 5x7"):
        random_pixelcnn(condition="spatial").sample(1, size=8)
    with pytest.raises(ValueError, match="from 1 to 65536"):
        random_pixelcnn().sample(1, size=(1, 70_000))


def test_crops_come_from_everywhere_in_pictures_of_any_sizes_with_their_labels():
    """Only the far corner of each picture tells its class."""
    pictures = [np.zeros((12 + 2 * k, 20 - k), np.uint8) for k in range(4)]
    for k, picture in enumerate(pictures):
        picture[-6:, -6:] = 1 + k % 2
    call = TINY | {"steps": 300, "levels": 3, "validation": False}
    model = pixelrs.train_pixelcnn(pictures, np.arange(4) % 2, crop=(4, 5), **call)
    assert model.shape == (4, 5, 1)
    assert model.classify(np.arange(1, 3)[:, None, None].repeat(4, 1).repeat(5, 2)).tolist() == [0, 1]
    examples = sum(round(picture.size / 20) for picture in pictures)
    assert model.history[-1]["epoch"] == pytest.approx(300 * 16 / examples)


def test_maps_and_weights_follow_their_crops():
    maps = np.random.default_rng(0).integers(0, 2, (4, 12, 12))
    images = np.concatenate([maps[:2], 1 - maps[2:]])
    model = pixelrs.train_pixelcnn(images, maps, crop=4, weights=[1, 1, 0, 0], **TINY | {"steps": 150})
    np.testing.assert_array_equal(np.asarray(model.sample(condition=maps, size=12, temperature=0))[..., 0], maps)


@pytest.mark.parametrize(("count", "held_out"), [(2, 2), (12, 1)])
def test_a_run_on_crops_is_watched_and_resumes_exactly(tmp_path, count, held_out):
    (tmp_path / "set").mkdir()
    for index in range(count):
        Image.fromarray(photograph(20 + index, 24, index)).save(tmp_path / "set" / f"{index}.png")
    call = TINY | {"crop": 16, "steps": 12, "flip": True}

    def stop(row, model):
        if row["step"] == 5:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        pixelrs.train_pixelcnn(tmp_path / "set", out=tmp_path / "run", callback=stop, **call)
    resumed = pixelrs.train_pixelcnn(tmp_path / "set", out=tmp_path / "run", **call)
    assert weights(resumed) == weights(pixelrs.train_pixelcnn(tmp_path / "set", **call))
    assert json.loads((tmp_path / "run" / "config.json").read_text())["held_out"] == held_out
    assert [each.shape[0] for each in resumed.log_prob(tmp_path / "set", per_pixel=True)][:2] == [20, 21]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": 25}, "image 0 is 24x24, which is smaller than crop"),
        ({"crop": 0}, "crop must be"),
        ({"crop": 8, "levels": 16}, "levels=16"),
        ({"crop": 8, "spatial": True}, "cannot train on crops"),
        ({"residual": True, "head": "softmax"}, "residual=True needs"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pixelrs.train_pixelcnn(PHOTOGRAPHS, **TINY | options)


def test_a_heat_map_is_brightest_where_values_are_highest_and_shows_the_picture():
    values = np.zeros((2, 24, 24, 3))
    values[1, 5, 7] = 3
    plain, over = (np.asarray(pixelrs.heat_map(values, images)).sum(3) for images in (None, PHOTOGRAPHS[:2]))
    assert np.unravel_index(plain.argmax(), plain.shape) == np.unravel_index(over.argmax(), over.shape) == (1, 5, 7)
    assert np.corrcoef(over[0].ravel(), PHOTOGRAPHS[0].sum(2).ravel())[0, 1] > 0.99
    assert pixelrs.heat_map(values[0, ..., 0], PHOTOGRAPHS[0]).shape == (1, 24, 24, 3)
    with pytest.raises(ValueError, match="values are for images of shape"):
        pixelrs.heat_map(values, PHOTOGRAPHS[:3])


def test_the_score_command_finds_a_defect_and_draws_its_map(tmp_path):
    pixelrs.train_pixelcnn(PHOTOGRAPHS, out=tmp_path / "run", **TINY | {"steps": 60})
    damaged = photograph(50, 40, 2)
    damaged[30:36, 10:16, 1] = np.random.default_rng(0).integers(0, 256, (6, 6))
    for name, picture in {"good/=a, b.png": photograph(30, 60, 1), "crack/a.bmp": damaged}.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True)
        Image.fromarray(picture).save(tmp_path / "set" / name)
    arguments = ["score", str(tmp_path / "run"), str(tmp_path / "set"), "--maps"]
    crack, good = csv.DictReader(io.StringIO(CliRunner().invoke(main, [*arguments, str(tmp_path / "maps")]).stdout))
    assert good["name"] == str(tmp_path / "set/good/=a, b.png")
    assert float(crack["bits_per_dim"]) == pytest.approx(pixelrs.load(tmp_path / "run").bits_per_dim(damaged), abs=1e-4)
    assert float(crack["worst_patch"]) > 2 * float(good["worst_patch"])
    assert abs(int(crack["worst_y"]) - 33) <= 2 and abs(int(crack["worst_x"]) - 13) <= 2
    assert Image.open(tmp_path / "maps/crack/a.png").size == (40, 50)
    assert "among the pictures" in CliRunner().invoke(main, [*arguments, str(tmp_path / "set")]).stderr


def test_fine_tuning_crops_whole_pictures_whatever_size_the_start_had(tmp_path):
    Image.fromarray(photograph(24, 30)).save(tmp_path / "a.png")
    cropped, resized = (pixelrs.train_pixelcnn(tmp_path, **TINY | option) for option in ({"crop": 8}, {"size": 8}))
    for options, side in (({"start": cropped}, 8), ({"start": resized, "crop": 16}, 16)):
        tuned = pixelrs.train_pixelcnn(tmp_path, **TINY | options)
        assert tuned.shape == (side, side, 3) and tuned.log_prob(tmp_path, per_pixel=True).shape == (1, 24, 30, 3)


def test_a_lone_picture_of_any_size_is_one_picture_or_an_error():
    colour, grey = (random_pixelcnn(levels=256, shape=(4, 4, colours)) for colours in (3, 1))
    picture = photograph(20, 16)
    for model, image in ((colour, picture), (grey, picture[..., 0]), (grey, picture[..., :1])):
        assert pixelrs.heat_map(model.log_prob(image, per_pixel=True), image).shape == (1, 20, 16, 3)
    with pytest.raises(ValueError, match="looks like one RGB image"):
        grey.log_prob(picture)


def test_no_part_of_a_picture_without_weight_is_held_out():
    pictures = [photograph(16, 16), photograph(40, 40)]
    assert (
        "validation_bits_per_dim"
        not in pixelrs.train_pixelcnn(pictures, crop=16, weights=[1, 0], **TINY | {"steps": 20}).metrics
    )
