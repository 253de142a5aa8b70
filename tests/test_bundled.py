"""The flower model that ships in the package."""

import numpy as np
import pytest
from PIL import Image

import pixelrs
from pixelrs import loading


def middle_colour(caption):
    return np.asarray(pixelrs.sample_stackgan(caption, n=16, seed=0))[:, 40:-40, 40:-40].mean(axis=(0, 1, 2))


def test_it_draws_the_colour_that_a_new_sentence_names():
    red, yellow, purple = (middle_colour(f"my plant has big {name} petals") for name in ("red", "yellow", "purple"))
    assert red[0] > 1.5 * max(red[1:])
    assert min(yellow[:2]) > 1.5 * yellow[2]
    assert purple[2] > purple[1]


def test_the_later_stage_keeps_the_sketch_and_adds_finer_detail():
    sketches, images = (loading.bundled().sample("a pink flower", n=16, seed=0, stage=stage) for stage in (0, 1))
    enlarged = np.stack([each.resize((128, 128), Image.Resampling.BICUBIC) for each in sketches.to_pil()])
    detail = [np.abs(np.diff(np.asarray(each, float), 2, axis=2)).mean() for each in (enlarged, images)]
    assert detail[1] > 1.5 * detail[0]
    assert np.corrcoef(enlarged.ravel(), np.ravel(images))[0, 1] > 0.8


def test_it_is_small_and_loaded_once():
    assert loading.BUNDLED.stat().st_size <= 12_000_000
    assert loading.bundled() is loading.bundled()


def test_a_caption_about_something_else_says_what_it_was_trained_on():
    with pytest.raises(ValueError, match=r"knows no word.*flower"):
        pixelrs.sample_stackgan("locomotive")
