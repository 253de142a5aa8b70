"""The flower model that ships in the package."""

import numpy as np
import pytest
from PIL import Image

import pixelrs
from pixelrs import loading


def middle_colour(caption):
    return np.asarray(pixelrs.sample_stackgan(caption, n=16, seed=0))[:, 80:-80, 80:-80].mean(axis=(0, 1, 2))


def test_it_draws_the_colour_that_a_new_sentence_names():
    red, yellow, purple = (middle_colour(f"my plant has big {name} petals") for name in ("red", "yellow", "purple"))
    assert red[0] > 1.5 * max(red[1:])
    assert min(yellow[:2]) > 1.5 * yellow[2]
    assert purple[2] > purple[1]


@pytest.mark.parametrize("stage", [1, 2])
def test_a_later_stage_keeps_the_image_before_it_and_adds_finer_detail(stage):
    model = pixelrs.load("flowers")
    sketches, images = (model.sample("a pink flower", n=16, seed=0, stage=each) for each in (stage - 1, stage))
    enlarged = np.stack([each.resize(model.sizes[stage], Image.Resampling.BICUBIC) for each in sketches.to_pil()])
    detail = [np.abs(np.diff(np.asarray(each, float), 2, axis=2)).mean() for each in (enlarged, images)]
    assert detail[1] > 1.5 * detail[0]
    assert np.corrcoef(enlarged.ravel(), np.ravel(images))[0, 1] > 0.95


def test_it_draws_the_form_that_a_sentence_names():
    """Many thin petals have far more edges than a few wide ones."""

    def edges(form):
        images = np.asarray(pixelrs.sample_stackgan(f"a flower with {form} purple petals", n=32, seed=0), float)
        return np.abs(np.diff(images[:, 64:-64:2, 64:-64:2], axis=2)).mean()

    assert edges("many thin spiky") > 1.3 * edges("wide round smooth")


def test_its_name_yields_to_a_model_but_not_to_a_folder_of_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flowers").mkdir()
    pixelrs.load("flowers").text_encoder.save(tmp_path / "flowers" / "model.safetensors")
    assert isinstance(pixelrs.load("flowers"), pixelrs.TextEncoder)
    assert pixelrs.sample_stackgan("red petals").shape == (1, 256, 256, 3)


def test_it_is_small_and_loaded_once():
    assert loading.BUNDLED.stat().st_size <= 15_000_000
    assert loading.bundled(None) is loading.bundled(None)


def test_a_caption_about_something_else_says_what_it_was_trained_on():
    with pytest.raises(ValueError, match=r"knows no word.*flower"):
        pixelrs.sample_stackgan("locomotive")


@pytest.mark.parametrize("caption", ["a cat", "xyzzy plugh the"])
def test_function_words_do_not_make_a_caption_known(caption):
    with pytest.raises(ValueError, match="knows no word"):
        pixelrs.sample_stackgan(caption)
