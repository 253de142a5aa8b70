"""The loop and the run folder, which all trainers share, seen through a tiny PixelCNN."""

import json
import os
import re
import signal
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pixelrs
from pixelrs import _progress
from pixelrs._training import loop, reports, validation
from pixelrs.data import spool
from tiny_runs import IMAGES, replace_in_task, train, watch_steps, weights


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only as a test says: `per_step` seconds in each step."""
    clock = types.SimpleNamespace(now=0.0, per_step=1.0)
    monkeypatch.setattr(loop, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    clock.after_step = lambda count: None

    def tick(count):
        clock.now += clock.per_step
        clock.after_step(count)

    clock.steps = watch_steps(monkeypatch, tick)
    return clock


@pytest.mark.parametrize(
    ("budget", "steps"),
    [({"steps": 7}, 7), ({"epochs": 1.1}, 11), ({"epochs": 0.25}, 3), ({"epochs": 1e-9}, 1), ({"minutes": 0.5}, 30)],
)
def test_a_budget_is_spent_exactly(tmp_path, clock, budget, steps):
    last = train(tmp_path, validation=False, **budget).history[-1]
    assert clock.steps == pytest.approx(np.arange(steps) / steps)
    assert (last["step"], last["epoch"]) == (steps, pytest.approx(steps / 10))


@pytest.mark.usefixtures("default_interrupt")
def test_a_budget_of_minutes_counts_only_the_time_in_training(tmp_path, clock):
    clock.after_step = lambda count: count == 10 and signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, minutes=0.5)
    clock.now += 3600
    assert train(tmp_path, minutes=0.5).history[-1]["seconds"] == len(clock.steps) == 30


def test_slow_validation_does_not_eat_a_budget_of_minutes(tmp_path, clock, monkeypatch):
    def validate(model):
        clock.now += 10
        return {"bits_per_dim": 1.0}

    replace_in_task(monkeypatch, validate=validate)
    train(tmp_path, minutes=1.5)
    assert len(clock.steps) >= 70


def test_the_folder_of_a_long_run_stays_small(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(loop, "_MOST_LOGS", 10)
    monkeypatch.setattr(loop, "_LOGS", 5)
    clock.per_step = 600
    model = train(tmp_path, minutes=600)
    assert len(clock.steps) == 60
    assert len(model.history) == 10
    assert len(os.listdir(tmp_path / "samples")) == 20
    assert len(list(tmp_path.glob("*.safetensors"))) == 3


def test_validation_picks_the_best_model(tmp_path):
    """The training images are all 0 and the held-out ones noise, so fitting the first harms the second."""
    flat = np.zeros_like(IMAGES)
    flat[0] = IMAGES[0]
    model = train(tmp_path, flat, validation=IMAGES[1:], steps=50, lr=0.1)
    scores = [row["validation_bits_per_dim"] for row in model.history if "validation_bits_per_dim" in row]
    assert len(scores) == 10
    assert min(scores) < scores[-1]
    assert model.bits_per_dim(IMAGES[1:]) == pytest.approx(min(scores))
    latest = pixelrs.load(tmp_path / "latest.safetensors", device="cpu")
    assert latest.bits_per_dim(IMAGES[1:]) == pytest.approx(scores[-1])


def test_an_earlier_best_model_shows_its_own_step_and_score(tmp_path, clock, monkeypatch, capsys):
    replace_in_task(monkeypatch, validate=lambda model: {"bits_per_dim": 1.5 + abs(len(clock.steps) - 6)})
    model = train(tmp_path / "run", steps=20, progress=True)
    assert "kept the best model of 20 steps: step 6, validation_bits_per_dim=1.5" in capsys.readouterr().err
    last = model.history[-1]
    assert (last["step"], last["best_step"], last["best_validation_bits_per_dim"]) == (20, 6, 1.5)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1]) == last
    model.save(tmp_path / "saved.safetensors")
    for each in (model, pixelrs.load(tmp_path / "run"), pixelrs.load(tmp_path / "saved.safetensors")):
        assert (each.metrics["step"], each.metrics["validation_bits_per_dim"]) == (6, 1.5)
        assert "step 6, validation_bits_per_dim=1.5" in repr(each)
    assert pixelrs.load(tmp_path / "run/latest.safetensors").metrics["step"] == 20


@pytest.mark.parametrize("part", ["preview", "fault", "plot_losses", "import_module"])
def test_a_picture_or_a_log_that_fails_does_not_fail_the_run(tmp_path, clock, monkeypatch, capsys, part):
    def fail(*_):
        raise MemoryError("too large")

    expected = weights(train(tmp_path / "whole", steps=2))
    if hasattr(reports, part):
        monkeypatch.setattr(reports, "find_spec", lambda name: part == "import_module" or None)
        monkeypatch.setattr(reports, part, fail)
    else:
        replace_in_task(monkeypatch, **{part: fail})
    with pytest.warns(RuntimeWarning, match="training goes on without .* MemoryError: too large"):
        assert weights(train(tmp_path / "warned", steps=2)) == expected
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert weights(train(tmp_path / "strict", steps=2)) == expected
    assert "too large" in capsys.readouterr().err


@pytest.mark.parametrize("budget", [{"minutes": 50 / 60}, {"steps": 50}])
def test_the_time_left_is_that_of_all_phases(tmp_path, clock, monkeypatch, budget):
    lines = []

    def advance(bar, share):
        lines.append(bar.format_meter(**bar.format_dict | {"n": share, "initial": 0, "elapsed": clock.now}))

    monkeypatch.setattr(_progress, "advance", advance)
    train(tmp_path, pixelrs.Data(IMAGES, captions=[["a"], ["b"]] * 10), progress=True, **budget)
    assert lines[0].startswith("text encoder")
    assert re.search("<00:4[89]" if "minutes" in budget else "<at least 00:4[89]", lines[0])
    assert re.search(r"pixelcnn: 100%.*00:5[01]<00:00", lines[-1])


@pytest.mark.usefixtures("default_interrupt")
def test_ctrl_c_does_not_wait_for_validation(tmp_path, clock, monkeypatch):
    finished, interrupts = [], [signal.SIGINT]

    def validate(model):
        if interrupts:
            signal.raise_signal(interrupts.pop())
        finished.append(len(clock.steps))
        return {"bits_per_dim": 1.0}

    replace_in_task(monkeypatch, validate=validate)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, steps=20)
    assert (len(clock.steps), finished) == (2, [])
    train(tmp_path, steps=20)
    assert finished == list(range(2, 21, 2))


def test_a_collapse_is_reported_and_the_model_kept_does_not_depend_on_the_clock(tmp_path, clock, monkeypatch):
    replace_in_task(monkeypatch, fault=lambda model: "it collapsed" if model.history[-1]["step"] > 75 else None)
    kept = []
    for clock.per_step in (0, 20):
        with pytest.warns(RuntimeWarning, match="it collapsed; the last good model is kept"):
            train(tmp_path / str(clock.per_step), steps=100, validation=False)
        kept.append(pixelrs.load(tmp_path / str(clock.per_step), device="cpu"))
    assert [model.history[-1]["step"] for model in kept] == [70, 70]
    assert weights(kept[0]) == weights(kept[1])


def test_a_rate_that_diverges_is_an_error(tmp_path):
    with pytest.raises(FloatingPointError, match="lower lr"):
        train(tmp_path, steps=50, lr=1e30)
    assert not (tmp_path / "finished.json").exists()


def test_other_data_is_a_different_run(tmp_path, clock):
    labels = np.arange(20) % 2
    train(tmp_path, IMAGES, labels, steps=1)
    changed = IMAGES.copy()
    changed[-1, -1, -1] ^= 1
    with pytest.raises(ValueError, match=r"different run \(data was"):
        train(tmp_path, changed, labels, steps=1)
    with pytest.raises(ValueError, match=r"different run \(condition was"):
        train(tmp_path, IMAGES, 1 - labels, steps=1)
    with pytest.raises(ValueError, match=r"\(model was 'pixelcnn' and is now 'autoencoder'\)"):
        pixelrs.train_autoencoder(IMAGES, steps=1, device="cpu", out=tmp_path)


@pytest.mark.parametrize("out", ["", "notes.txt"])
def test_other_files_are_left_alone(tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not a run folder"):
        train(tmp_path / out, steps=1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "mine"}


def test_each_call_without_out_gets_a_folder_and_names_it(tmp_path, clock, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        train(None, steps=1, progress=True)
    folders, shown = list(Path("runs").iterdir()), capsys.readouterr().err
    assert len(folders) == 2
    assert all(str(folder) in shown for folder in folders)
    assert json.loads((folders[0] / "config.json").read_text())["pixelrs_run"] == 2


def test_training_works_outside_the_main_thread(tmp_path, clock):
    with ThreadPoolExecutor() as pool:
        assert weights(pool.submit(train, tmp_path / "a", steps=2).result()) == weights(train(tmp_path / "b", steps=2))


def test_a_share_of_a_large_set_stays_on_disk(tmp_path, clock, monkeypatch):
    expected = train(tmp_path / "memory", steps=2, validation=0.25)
    monkeypatch.setattr(spool, "MOST_IN_MEMORY", 0)
    sets = validation.Sets.named_by(0.25, pixelrs.read_data(IMAGES), None)
    training, held = sets.training, sets.held
    assert isinstance(training.images, np.memmap)
    assert (len(training.images), len(held.images)) == (15, 5)
    assert {image.tobytes() for image in [*training.images, *held.images]} == {image.tobytes() for image in IMAGES}
    assert weights(train(tmp_path / "disk", steps=2, validation=0.25)) == weights(expected)


def test_tensorboard_shows_the_history_once(tmp_path, clock):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    clock.per_step, clock.after_step = 25, lambda count: 1 / (count != 6)  # saved at step 3; 4 and 5 run twice
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, steps=8)
    history = train(tmp_path, steps=8).history
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("bits_per_dim")
    assert [event.step for event in logged] == [row["step"] for row in history]
    assert [event.value for event in logged] == pytest.approx([row["bits_per_dim"] for row in history])


def test_tensorboard_is_optional(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(reports, "find_spec", lambda name: None)
    train(tmp_path, steps=1)
    assert not (tmp_path / "tensorboard").exists()


def test_the_folder_records_what_was_resolved_and_a_changed_default_does_not_stop_a_run(
    tmp_path, clock, default_interrupt
):
    """A run that began under other defaults is one whose record holds other values."""
    expected = train(tmp_path / "whole", steps=4, kernel=5, lr=0.003, flip=True)
    clock.after_step = lambda count: count == 6 and signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "old", steps=4, kernel=5, lr=0.003, flip=True)
    config = tmp_path / "old" / "config.json"
    call = json.loads(config.read_text())
    assert call["phases"][""]["options"]["network"]["mixtures"] == 10 and call["phases"][""]["lr"] == 0.003
    with pytest.raises(ValueError, match="kernel was 5 and is now left open"):
        train(tmp_path / "old", steps=4, lr=0.003, flip=True)
    defaults = dict.fromkeys(["kernel", "lr", "flip"])
    del call["dropout"]  # as if it were a new option
    config.write_text(json.dumps(call | defaults | {"given": sorted(set(call["given"]) - set(defaults))}))
    with pytest.raises(ValueError, match="kernel was None and is now 3"):
        train(tmp_path / "old", steps=4, kernel=3)
    assert weights(train(tmp_path / "old", steps=4)) == weights(expected)
    assert weights(train(tmp_path / "old", steps=4, kernel=5, arch="gated")) == weights(expected)


def test_fine_tuning_applies_or_refuses_an_option_that_equals_the_default(tmp_path):
    start = train(tmp_path / "start", steps=1, arch="masked", dropout=0.25)
    with pytest.raises(ValueError, match="with arch='masked', not 'gated'"):
        train(tmp_path / "refused", steps=1, start=start, arch="gated")
    assert train(tmp_path / "kept", steps=1, start=start).config == start.config
    assert train(tmp_path / "changed", steps=1, start=start, dropout=0.0).config == start.config | {"dropout": 0.0}


def test_a_model_of_one_class_scores_pictures_of_any_label(tmp_path):
    model = train(tmp_path, condition=["good"] * 20, steps=2)
    damaged = pixelrs.Data(IMAGES[:2], np.array(["good", "crack"]))
    assert np.array_equal(model.log_prob(damaged), model.log_prob(IMAGES[:2], "good"))
