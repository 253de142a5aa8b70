"""`train_stackgan`, from users' data to a model that obeys its captions."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import pixelrs
from pixelrs import _native
from pixelrs.stackgan import train as stackgan_training
from reference import stackgan as reference

RED, BLUE = "빨간", "파란"


def train(*arguments, **options):
    return pixelrs.train_stackgan(*arguments, **{"size": 64, "steps": 2, "device": "cpu", "progress": False} | options)


def arrays(checkpoint):
    return {name: each.numpy() for name, each in checkpoint.tensors().items()}


def redness(images):
    means = np.asarray(images).mean(axis=(1, 2))
    return means[:, 0] - means[:, 2]


@pytest.fixture(scope="module")
def squares():
    """32 squares, red and blue in turn, and their Korean captions."""
    images = np.full((32, 64, 64, 3), 20, np.uint8)
    for index, (top, left) in enumerate(np.random.default_rng(0).integers(0, 24, (32, 2))):
        images[index, top : top + 40, left : left + 40, index % 2 * 2] = 230
    return images, [f"{colour} {noun}" for noun in ("네모", "상자 그림") for colour in (RED, BLUE)] * 8


@pytest.fixture(scope="module")
def model(squares, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for index, (image, caption) in enumerate(zip(*squares, strict=True)):
        Image.fromarray(image).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(caption, "utf-8")
    return train(folder, steps=250, batch_size=8)


def test_32_images_with_korean_text_files_train_and_the_captions_steer(model):
    red, blue = (redness(model.sample(f"{colour} 네모", n=8, seed=0)) for colour in (RED, BLUE))
    assert red.min() > 20 and blue.max() < -20


def test_interpolation_passes_from_one_caption_to_the_other(model):
    line = redness(model.interpolate(f"{RED} 네모", f"{BLUE} 네모", steps=3, seed=0))
    assert line[0] > max(0, line[1]) and line[2] < min(0, line[1])


def test_one_file_draws_an_unseen_sentence_in_a_fresh_process(model, tmp_path):
    caption = f"{RED} 그림"
    model.save(tmp_path / "model.safetensors")
    script = f"""
import numpy, pixelrs
model = pixelrs.load("model.safetensors", device="cpu")
numpy.save("drawn.npy", pixelrs.sample_stackgan({caption!a}, model=model, n=2, seed=7))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "drawn.npy"), model.sample(caption, n=2, seed=7))


def test_a_caption_with_no_known_word_is_an_error_that_lists_known_ones(model):
    with pytest.raises(ValueError, match=f"knows no word of .*a red square.*{RED}"):
        model.sample([f"{RED} 네모", "a red square"])


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_a_batch_of_one_trains(squares, recipe):
    config = reference.tiny_config("v1", 64, recipe=recipe, embedding=3)
    small = reference.native_model(config, reference.random_generator(config))
    model = train(squares[0][:3], np.eye(3), arch="v1", recipe=recipe, start=small, batch_size=1)
    assert np.isfinite(model.history[-1]["generator_loss"])
    assert model.sample(np.eye(3)).shape == (3, 64, 64, 3)


def test_an_epoch_that_leaves_one_image_over_trains(squares):
    assert train(squares[0][:5], batch_size=4, steps=None, epochs=1).history[-1]["step"] == 2


def test_precomputed_embeddings_train_without_augmentation(squares):
    embeddings = np.random.default_rng(0).normal(5.0, 1.0, (32, 3, 9))
    model = train(squares[0], embeddings, augment=False, validation=0.25)
    assert model.config["text"] == {"kind": "embeddings", "size": 9} and model.text_encoder is None
    assert not model.config["augment"] and "kl" not in model.history[-1]
    assert "validation_generator_loss" in model.history[-1]
    np.testing.assert_allclose(arrays(model._checkpoint)["standard.centre"], 5.0, atol=0.5)


def test_captions_can_be_left_out(squares):
    model = train(pixelrs.Data(squares[0], captions=[[text] for text in squares[1]]), False, size=128)
    assert model.config["text"] == {"kind": "none"}
    assert [model.sample(n=3, stage=stage).shape for stage in (0, 1)] == [(3, 64, 64, 3), (3, 128, 128, 3)]


def test_one_call_trains_both_stages_and_stage_one_stays_frozen_whole(squares, tmp_path):
    model = train(*squares, arch="v1", size=128, text_encoder="word-cnn", steps=6, batch_size=4, out=tmp_path)
    sketcher = pixelrs.load(tmp_path / "stage-1", device="cpu")
    before, after = arrays(sketcher._checkpoint), arrays(model._checkpoint)
    assert any(name.endswith("running_mean") for name in before) and model.text_encoder.config["arch"] == "word-cnn"
    for name, array in before.items():
        np.testing.assert_array_equal(after[name], array, name)
    np.testing.assert_array_equal(model.sample(RED, seed=0, stage=0), sketcher.sample(RED, seed=0))
    assert model.sample(RED).shape == (1, 128, 128, 3)
    steps = [pixelrs.load(tmp_path / part).history[-1]["step"] for part in ("text-encoder", "stage-1", "")]
    assert sum(steps) == pytest.approx(6, abs=1)  # each share is rounded


def test_saving_does_not_change_training_and_resuming_restores_the_optimisers(squares, tmp_path):
    def new_trainer():
        run = {"seed": 0, "cuda": None, "precision": "fp32", "batch_size": 4, "lr": 0.01, "budget": None}
        options = {"arch": "v2", "recipe": "fast", "size": 64, "augment": True, "colour_consistency": None}
        text, embeddings = {"kind": "embeddings", "size": 32}, np.eye(32, dtype=np.float32)
        data = {"images": squares[0], "conditions": embeddings}
        return _native.Trainer("stackgan", run=run, options=options | {"text": text}, data=data)

    def final_state(trainer, steps):
        for _ in range(steps):
            trainer.step(0.0)
        trainer.save_state(tmp_path / "state", {})
        return _native.Checkpoint.load(tmp_path / "state")

    saving, resumed = new_trainer(), new_trainer()
    resumed.resume(final_state(saving, 3))
    saving.snapshot().save(tmp_path / "model", [])
    expected = arrays(final_state(new_trainer(), 5))
    for trainer in (saving, resumed):
        np.testing.assert_equal(arrays(final_state(trainer, 2)), expected)


class Spoilt:
    """A trainer whose tensor `name` is filled with `value` after 57 of 70 steps, just past a review."""

    def __init__(self, trainer, name, value, folder):
        self.trainer, self.name, self.value, self.file = trainer, name, value, folder / "spoilt"

    def __getattr__(self, name):
        return getattr(self.trainer, name)

    def step(self, spent):
        if spent < 57 / 70:
            self.trainer.step(spent)
        elif not self.file.exists():
            self.trainer.save_state(self.file, {})
            state = _native.Checkpoint.load(self.file)
            spoilt = arrays(state)
            spoilt[self.name][:] = self.value
            self.trainer.resume(_native.Checkpoint(state.kind(), state.config(), spoilt))


def fine_tune_and_spoil(model, squares, name, value, folder, monkeypatch):
    def fit(task, *arguments, real_fit=stackgan_training.fit):
        return real_fit(dataclasses.replace(task, trainer=Spoilt(task.trainer, name, value, folder)), *arguments)

    monkeypatch.setattr(stackgan_training, "fit", fit)
    return train(*squares, start=model, steps=70, batch_size=4, lr=1e-5, out=folder / "run")


def assert_draws_like(kept, model):
    found, expected = (np.asarray(each.sample([RED, BLUE], n=4, seed=0), float) for each in (kept, model))
    assert np.abs(found - expected).mean() < 0.5 * expected.std()


def test_collapse_is_reported_and_the_last_good_model_survives(model, squares, tmp_path, monkeypatch):
    with pytest.warns(RuntimeWarning, match="collapsed.*last good model") as reports:
        kept = fine_tune_and_spoil(model, squares, "optimiser0.average", 0.0, tmp_path, monkeypatch)
    assert "step 70" not in str(reports[0].message), "it is reported before the run ends"
    assert_draws_like(kept, model)
    assert_draws_like(pixelrs.load(tmp_path / "run", device="cpu"), model)


def test_divergence_is_reported_and_the_last_good_model_survives(model, squares, tmp_path, monkeypatch):
    with pytest.raises(FloatingPointError, match=r"diverged.*last good model"):
        fine_tune_and_spoil(model, squares, "network0.stages.0.image.weight", np.nan, tmp_path, monkeypatch)
    assert_draws_like(pixelrs.load(tmp_path / "run", device="cpu"), model)


def test_a_rate_that_diverges_at_once_is_reported(squares):
    with pytest.raises(FloatingPointError, match=r"diverged.*lower lr"):
        train(squares[0], lr=1e38, steps=20)


@pytest.mark.parametrize(
    ("captions", "options", "message"),
    [
        (None, {"size": 100, "recipe": "paper"}, "draws 64, 128 or 256"),
        (None, {"size": (64, 513)}, "from 64 to 512"),
        (None, {"size": 32}, "from 64 to 512"),
        (None, {"size": (64, 64, 3)}, "a side or"),
        (None, {"recipe": "paper", "features": "resnet18.a1_in1k"}, "only recipe"),
        (None, {"arch": "v3"}, "arch must be one of"),
        (None, {"recipe": "slow"}, "recipe must be one of"),
        (None, {"arch": "v1"}, "needs captions"),
        (None, {"text_encoder": "word-cnn"}, "no captions"),
        (None, {"colour_consistency": -1}, "colour_consistency"),
        (["a"] * 4, {"text_encoder": "bert"}, "text_encoder must be one of"),
        (["a"] * 3, {}, "3.*4|4.*3"),
        (np.ones((3, 5)), {}, "3.*4|4.*3"),
        (np.full((4, 5), np.nan), {}, "NaN|finite"),
    ],
)
def test_bad_input_is_named_and_leaves_no_run_folder(squares, captions, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(squares[0][:4], captions, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_fine_tuning_keeps_the_size_and_refuses_another_network():
    images, short = np.zeros((2, 64, 64, 3), np.uint8), {"steps": 1, "device": "cpu", "progress": False}
    start = pixelrs.train_stackgan(images, np.eye(2), arch="v1", size=64, **short)
    assert pixelrs.train_stackgan(images, np.eye(2), start=start, **short).config == start.config
    assert pixelrs.train_stackgan(images, np.eye(2), start=start, size=128, **short).config["arch"] == "v2"
    for change in ({"augment": False}, {"recipe": "paper"}):
        with pytest.raises(ValueError, match="start keeps its own"):
            pixelrs.train_stackgan(images, np.eye(2), start=start, **short | change)


def test_class_labels_are_the_condition_where_there_are_no_captions(squares):
    model = train(pixelrs.Data(squares[0], np.array(["red", "blue"] * 16)), steps=500)
    assert model.classes == ["blue", "red"]
    assert redness(model.sample("red", n=8, seed=0)).min() > 20 > -20 > redness(model.sample("blue", n=8, seed=0)).max()
    assert np.sign(redness(model.sample(n=4, seed=0))).tolist() == [-1, 1, -1, 1], "the classes take turns"
    line = redness(model.interpolate("red", "blue", steps=3, seed=0))
    assert line[0] > line[1] > line[2]
    with pytest.raises(ValueError, match=r"unknown label 'green'.*blue, red"):
        model.sample("green")


def test_one_class_or_captions_false_is_no_condition(squares):
    assert train(pixelrs.Data(squares[0], np.zeros(32, int))).config["text"] == {"kind": "none"}
    assert train(pixelrs.Data(squares[0], np.arange(32) % 2), False).config["text"] == {"kind": "none"}


@pytest.mark.parametrize("flip", [None, True])
def test_samples_are_mirrored_only_with_flip(flip):
    images = np.full((16, 64, 64, 3), 20, np.uint8)
    images[:, 8:56, :24] = 230
    drawn = np.asarray(train(images, steps=250, flip=flip, features=False).sample(n=32, seed=0), float)
    lean = drawn[:, :, :24].mean(axis=(1, 2, 3)) - drawn[:, :, -24:].mean(axis=(1, 2, 3))
    assert (lean.min() > 50) == (flip is None)


@pytest.mark.parametrize("features", [None, False])
@pytest.mark.parametrize(("arch", "size"), [("v2", (72, 100)), ("v2", (300, 130)), ("v2", 512), ("v1", (96, 160))])
def test_any_size_trains_and_a_later_stage_only_refines(squares, arch, size, features):
    model = train(*squares, arch=arch, size=size, features=features, steps=3, batch_size=2)
    sketch, image = (
        np.asarray(model.sample(RED, seed=0, stage=stage, precision="fp32"), float)[0] for stage in (0, -1)
    )
    assert image.shape[:2] == tuple(np.broadcast_to(size, 2))
    height, width, _ = sketch.shape
    factor = len(image) // height
    blocks = image[: height * factor, : width * factor].reshape(height, factor, width, factor, 3)
    is_unclipped = (blocks.min(axis=(1, 3)) > 0) & (blocks.max(axis=(1, 3)) < 255)
    assert np.abs(blocks.mean(axis=(1, 3)) - sketch)[is_unclipped].max() <= 1


def test_pictures_on_a_plain_ground_are_not_cropped(squares, tmp_path):
    photographs = np.random.default_rng(0).integers(0, 256, (4, 80, 80, 3), np.uint8)
    for name, data, crops in (("drawings", "shapes", False), ("photographs", photographs, True)):
        train(data, False, out=tmp_path / name)
        assert json.loads((tmp_path / name / "config.json").read_text())["crops"] == crops


def test_the_generator_and_the_default_budget_suit_the_data(squares):
    def planned(count, budget=None):
        run = {"seed": 0, "cuda": None, "precision": "fp32", "budget": budget}
        options = {"arch": "v2", "recipe": "fast", "size": 64, "augment": True}
        images = np.zeros((count, 64, 64, 3), np.uint8)
        trainer = _native.Trainer("stackgan", run=run, options=options, data={"images": images})
        return trainer.plan()["budget"], pixelrs.StackGAN(trainer.snapshot(), None).parameter_count

    (_, brief), (few_steps, small), (more_steps, large) = planned(150, {"minutes": 1}), planned(150), planned(5000)
    assert brief < small < large and few_steps["steps"] < more_steps["steps"]


def test_the_bundled_model_is_fine_tuned_on_new_words_at_another_size(squares):
    model = train(*squares, start="flowers", steps=120)
    assert (
        redness(model.sample(f"{RED} 네모", n=4, seed=0)).mean()
        > 10
        > -10
        > redness(model.sample(BLUE, n=4, seed=0)).mean()
    )
    assert model.sizes == [(64, 64)] and "petals" in model.text_encoder.config["vocabulary"]["words"]


@pytest.mark.parametrize(("labels", "size"), [(None, 128), (["a", "b"] * 2, (128, 192))])
def test_the_bundled_model_takes_another_kind_of_condition_and_keeps_its_layers(squares, labels, size):
    model = train(pixelrs.Data(squares[0][:4], labels), start="flowers", size=size, steps=1, lr=1e-9)
    assert model.classes == (labels or [])[:2] and model.sample().shape[1:3] == tuple(np.broadcast_to(size, 2))
    name = "stages.1.ups.0.weight"
    np.testing.assert_allclose(model._arrays()[name], pixelrs.load("flowers")._arrays()[name], atol=1e-6)
