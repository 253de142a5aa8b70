"""A run that will see its examples many times watches some that it never trains on."""

import json

import numpy as np
import pytest

import pixelrs
from tiny_runs import watch_steps, weights

NOISE = np.random.default_rng(0).integers(0, 4, (240, 6, 6), np.uint8)  # 2 bits/dim, and nothing to learn
FEW, UNSEEN = NOISE[:40], NOISE[40:]
CALL = {"channels": 24, "layers": 2, "steps": 600, "device": "cpu", "progress": False}


def held_out(folder):
    return json.loads((folder / "config.json").read_text())["held_out"]


def test_a_small_set_is_not_learned_by_heart(tmp_path):
    watched = pixelrs.train_pixelcnn(FEW, out=tmp_path, **CALL)
    unwatched = pixelrs.train_pixelcnn(FEW, validation=False, **CALL)
    assert held_out(tmp_path) == 4
    assert watched.bits_per_dim(UNSEEN) < 2.15 and unwatched.bits_per_dim(UNSEEN) > 4
    assert watched.metrics["step"] < watched.history[-1]["step"] < unwatched.history[-1]["step"] == 600


def test_an_auto_encoder_is_watched_too():
    model = pixelrs.train_autoencoder(FEW, **CALL)
    assert model.evaluate(UNSEEN)["bits_per_dim"] < 2.3 and model.history[-1]["step"] < 600


def test_a_run_that_stops_early_resumes_exactly_and_stays_stopped(tmp_path, monkeypatch):
    unbroken = pixelrs.train_pixelcnn(FEW, **CALL)

    def stop(row, model):
        if row["step"] >= 50:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        pixelrs.train_pixelcnn(FEW, out=tmp_path, callback=stop, **CALL)
    resumed = pixelrs.train_pixelcnn(FEW, out=tmp_path, **CALL)
    assert weights(resumed) == weights(unbroken) and resumed.history[-1]["step"] == unbroken.history[-1]["step"]
    taken = watch_steps(monkeypatch)
    (tmp_path / "finished.json").unlink()
    assert weights(pixelrs.train_pixelcnn(FEW, out=tmp_path, **CALL)) == weights(unbroken) and not taken
    with pytest.raises(ValueError, match="held_out was 4"):
        pixelrs.train_pixelcnn(FEW, out=tmp_path, validation=False, **CALL)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"epochs": 3}, None),
        ({"epochs": 4}, 4),
        ({"epochs": 4, "condition": np.arange(40) % 38}, 2),  # the only example of a class stays
        ({"epochs": 4, "weights": np.arange(40) < 3}, 2),  # and so do the images of no weight, and one other
    ],
)
def test_what_is_held_out(tmp_path, options, expected):
    pixelrs.train_pixelcnn(FEW, out=tmp_path, channels=4, layers=1, progress=False, **options)
    assert held_out(tmp_path) == expected


def test_a_text_encoder_is_watched_and_loses_no_word(tmp_path):
    rng = np.random.default_rng(0)
    captions = [[f"w{a} w{b}" for a, b in rng.integers(0, 30, (2, 2))] for _ in range(100)]  # unrelated pairs
    for index in range(50):
        captions[index][0] += f" only{index}"
    images = np.zeros((100, 8, 8, 3), np.uint8)
    encoder = pixelrs.train_text_encoder(images, captions, out=tmp_path, progress=False)
    assert held_out(tmp_path) == 10 and encoder.history[-1]["step"] < 1200
    assert {f"only{index}" for index in range(50)} <= set(encoder.config["vocabulary"]["words"])


@pytest.mark.parametrize(("count", "steps"), [(20, 300), (1600, 2000), (60_000, 5000), (160_000, 10_000)])
def test_the_default_budget_suits_the_set(count, steps):
    run = {"seed": 0, "cuda": None, "precision": "fp32"}
    data = {"images": np.zeros((count, 2, 2, 1), np.uint8)}
    trainer = pixelrs._native.Trainer("pixelcnn", run=run, options={"network": {}}, data=data)
    assert trainer.plan()["budget"] == {"steps": steps}
