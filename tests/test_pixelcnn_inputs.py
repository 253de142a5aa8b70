"""Inputs that could be read in more than one way."""

import pickle

import numpy as np
import pytest
from PIL import Image

import pixelrs
from random_pixelcnn import QUIET, random_pixelcnn

TINY = {"channels": 4, "layers": 1, "steps": 1, **QUIET}
IMAGES = np.random.default_rng(0).integers(0, 256, (8, 4, 4), np.uint8)


def test_false_is_not_class_zero():
    model = pixelrs.train_pixelcnn(IMAGES, np.arange(8) % 3, **TINY)
    with pytest.raises(TypeError, match="class label, not False"):
        model.log_prob(IMAGES, False)


def test_a_number_names_the_class_with_its_digits():
    model = pixelrs.train_pixelcnn(IMAGES, ["0", "1", "10", "2"] * 2, **TINY | {"steps": 5})
    np.testing.assert_array_equal(model.log_prob(IMAGES, 2), model.log_prob(IMAGES, "2"))
    assert not np.array_equal(model.log_prob(IMAGES, 2), model.log_prob(IMAGES, "10"))


def test_a_lone_image_is_a_batch_of_one():
    model = random_pixelcnn()
    drawn = model.sample(2, seed=0)
    np.testing.assert_allclose(model.log_prob(drawn[1]), model.log_prob(drawn)[1:], rtol=1e-6)
    assert model.log_prob(drawn[1], per_pixel=True).shape == model.shape


def test_a_saved_picture_of_few_levels_scores_as_its_array(tmp_path):
    model = pixelrs.train_pixelcnn("shapes", False, size=6, levels=5, **TINY)
    drawn = model.sample(1, temperature=50, seed=0)
    drawn.save(tmp_path / "drawn.png")
    np.testing.assert_array_equal(model.log_prob(tmp_path / "drawn.png"), model.log_prob(drawn))


def test_fine_tuning_takes_a_new_dropout_and_refuses_another_network():
    model = pixelrs.train_pixelcnn(IMAGES, **TINY)
    assert pixelrs.train_pixelcnn(IMAGES, start=model, dropout=0.25, **TINY).config["dropout"] == 0.25
    with pytest.raises(ValueError, match="keeps its own network, with arch='gated', not 'masked'"):
        pixelrs.train_pixelcnn(IMAGES, start=model, arch="masked", **TINY)


def test_captions_of_unknown_words_in_the_data_stop_neither_previews_nor_validation():
    data = pixelrs.Data(IMAGES, captions=[["!!!"]] + [["dark noise"]] * 7)
    held = pixelrs.Data(IMAGES[:2], captions=[["dark"], ["zebra"]])
    model = pixelrs.train_pixelcnn(data, validation=held, **TINY)
    assert model.history[-1]["validation_bits_per_dim"] > 0
    with pytest.raises(ValueError, match="knows no word"):
        model.sample(1, "zebra")


def test_too_large_a_network_is_refused_before_it_is_built():
    with pytest.raises(ValueError, match="2000000000 parameters"):
        pixelrs.train_pixelcnn(IMAGES, **TINY | {"channels": 4096, "layers": 200})


def test_a_pickled_model_draws_the_same():
    model = random_pixelcnn()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).sample(2, seed=0), model.sample(2, seed=0))


def test_training_inside_the_data_folder_resumes_and_fine_tunes_on_other_sizes(tmp_path, monkeypatch):
    for name, side in {"cat/a": 9, "cat/b": 12, "dog/c": 7}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB" if "cat" in name else "L", (side, 8), "grey").save(tmp_path / f"{name}.png")
    monkeypatch.chdir(tmp_path)
    first, again = (pixelrs.train_pixelcnn(".", size=6, out="runs/first", **TINY) for _ in range(2))
    assert first.classes == again.classes == ["cat", "dog"]
    tuned = pixelrs.train_pixelcnn("dog", "dog", start=first, validation=("cat", "cat"), **TINY)
    assert tuned.shape == (6, 6, 3)
