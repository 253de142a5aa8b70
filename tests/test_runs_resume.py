"""Every trainer fills its folder, survives every kind of stop, and resumes to the same bits."""

import dataclasses
import functools
import json
import os
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image

import pixelrs
from pixelrs._training import loop
from processes import exit_codes
from tiny_runs import watch_steps, weights

TINY = {"channels": 12, "layers": 2, "dropout": 0.1, "flip": True}
# The trainer, its data's side and options, its budget in steps, and the folders of its earlier phases.
CALLS = {
    "pixelcnn": (pixelrs.train_pixelcnn, 8, TINY | {"validation": 0.25}, 6, []),
    "captioned-pixelcnn": (pixelrs.train_pixelcnn, 8, TINY, 12, ["text-encoder"]),
    "autoencoder": (pixelrs.train_autoencoder, 8, TINY, 6, []),
    "text-encoder": (pixelrs.train_text_encoder, 38, {"validation": 0.5}, 6, []),
    "stackgan-v2": (pixelrs.train_stackgan, 64, {"size": 64, "captions": False}, 5, []),
    "stackgan-v1": (pixelrs.train_stackgan, 128, {"arch": "v1"}, 6, ["text-encoder", "stage-1"]),
}


@functools.cache
def shapes(side):
    data = pixelrs.read_data("shapes", size=side, split="test")
    return pixelrs.Data(data.images[:8].copy(), data.labels[:8], data.captions[:8])


def total_steps(unbroken):
    return sum(json.loads(file.read_text())["step"] for file in unbroken[1].rglob("finished.json"))


def train(name, out, **changes):
    trainer, side, options, steps, _ = CALLS[name]
    data = dataclasses.replace(shapes(side), labels=None) if name == "captioned-pixelcnn" else shapes(side)
    options = options | {"steps": steps, "batch_size": 2, "device": "cpu", "progress": False}
    return trainer(data, out=out, **options | changes)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module", params=CALLS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def unbroken(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    return train(name, folder), folder


def assert_same_run(model, folder, unbroken):
    assert weights(model) == weights(unbroken[0])
    latest, expected = (pixelrs.load(each / "latest.safetensors", device="cpu") for each in (folder, unbroken[1]))
    assert weights(latest) == weights(expected)
    assert [row | {"seconds": 0} for row in model.history] == [row | {"seconds": 0} for row in unbroken[0].history]
    assert not list(folder.rglob(".partial-*"))


def test_the_folder_holds_the_run(name, unbroken):
    model, folder = unbroken
    assert json.loads((folder / "config.json").read_text())["budget"] == {"steps": CALLS[name][3]}
    assert 0 <= total_steps(unbroken) - CALLS[name][3] <= len(CALLS[name][4])  # each share is rounded
    assert weights(pixelrs.load(folder, device="cpu")) == weights(model)
    for phase in [*CALLS[name][4], ""]:
        rows = [json.loads(line) for line in (folder / phase / "metrics.jsonl").read_text().splitlines()]
        assert [row["step"] for row in rows] == list(range(1, rows[-1]["step"] + 1))
        assert {"state.safetensors", "latest.safetensors", "finished.json"} <= set(os.listdir(folder / phase))
        has_samples = "text-encoder" not in (name, phase)
        for picture in ["loss.png", *["samples/100-percent.png"] * has_samples]:
            with Image.open(folder / phase / picture) as opened:
                assert np.asarray(opened).std() > 0
    assert rows == model.history


def test_ctrl_c_stops_after_the_step_and_loses_none(name, unbroken, tmp_path, monkeypatch, default_interrupt):
    stops = sorted({1, 2, 3, total_steps(unbroken) - 1, total_steps(unbroken)})
    taken = watch_steps(monkeypatch, lambda count: count in stops and signal.raise_signal(signal.SIGINT))
    for stop in stops:
        with pytest.raises(KeyboardInterrupt, match="saved at step") as caught:
            train(name, tmp_path)
        assert len(taken) == stop
        assert repr(str(tmp_path)) in caught.value.__notes__[0]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert type(pixelrs.load(tmp_path, device="cpu")) is type(unbroken[0])
    assert_same_run(train(name, tmp_path), tmp_path, unbroken)
    assert len(taken) == total_steps(unbroken)


def train_until_killed(name, folder, fatal_step, threads):
    """Dies just before `fatal_step` would be saved, leaving what a write in progress leaves."""

    def after_step(count):
        if count == fatal_step:
            (folder / ".partial-state").write_bytes(b"half a file")
            os.kill(os.getpid(), signal.SIGKILL)

    torch.set_num_threads(threads)
    loop._SAVE_SECONDS = 0
    watch_steps(pytest.MonkeyPatch(), after_step)
    train(name, folder)


def test_a_killed_run_resumes(name, unbroken, tmp_path, monkeypatch):
    call = (train_until_killed, name, tmp_path, total_steps(unbroken) - 1, torch.get_num_threads())
    assert exit_codes(call) == [-signal.SIGKILL]
    taken = watch_steps(monkeypatch)
    assert_same_run(train(name, tmp_path), tmp_path, unbroken)
    assert len(taken) == 2


def train_until_terminated(name, folder, last_step, threads):
    torch.set_num_threads(threads)
    watch_steps(pytest.MonkeyPatch(), lambda count: count == last_step and signal.raise_signal(signal.SIGTERM))
    train(name, folder)


def test_sigterm_saves_the_step_and_then_ends_the_process(name, unbroken, tmp_path, monkeypatch):
    call = (train_until_terminated, name, tmp_path, total_steps(unbroken) - 1, torch.get_num_threads())
    assert exit_codes(call) == [-signal.SIGTERM]
    taken = watch_steps(monkeypatch)
    assert_same_run(train(name, tmp_path), tmp_path, unbroken)
    assert len(taken) == 1


def test_a_run_resumes_after_a_full_disk(name, unbroken, tmp_path, monkeypatch):
    limits, failing = resource.getrlimit(resource.RLIMIT_FSIZE), total_steps(unbroken) - 1

    def fill_disk(count):
        if count == failing:
            resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))

    taken = watch_steps(monkeypatch, fill_disk)
    monkeypatch.setattr(loop._Loop, "is_report_due", lambda self: len(taken) in (failing - 1, failing))
    try:
        with pytest.raises(OSError, match="To resume"):
            train(name, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(pixelrs.load(tmp_path / "latest.safetensors", device="cpu").history) == len(unbroken[0].history) - 2
    assert_same_run(train(name, tmp_path), tmp_path, unbroken)
    assert len(taken) == total_steps(unbroken) + 1


def test_a_finished_run_returns_its_model_even_without_its_state(name, unbroken, tmp_path, monkeypatch):
    shutil.copytree(unbroken[1], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("state.*"))
    before, taken = contents(tmp_path), watch_steps(monkeypatch)
    assert_same_run(train(name, tmp_path), tmp_path, unbroken)
    assert not taken
    assert contents(tmp_path) == before


def test_a_different_call_is_refused(name, unbroken):
    before = contents(unbroken[1])
    for option, value in {"seed": 1, "steps": 99, "lr": 0.5, "precision": "fp32"}.items():
        with pytest.raises(ValueError, match=f"different run.*{option}"):
            train(name, unbroken[1], **{option: value})
    assert contents(unbroken[1]) == before


def test_a_foreign_folder_is_refused(name, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(FileExistsError, match="not a run folder"):
        train(name, tmp_path)
    assert os.listdir(tmp_path) == ["config.json"]


def test_two_runs_cannot_share_a_folder(name, tmp_path, monkeypatch):
    def intrude(count):
        with pytest.raises(RuntimeError, match="another run is using"):
            train(name, tmp_path)
        raise StopIteration

    watch_steps(monkeypatch, intrude)
    with pytest.raises(StopIteration):
        train(name, tmp_path)


def test_nan_stops_the_run_and_keeps_the_last_good_state(name, unbroken, tmp_path, monkeypatch):
    failing, good, step = total_steps(unbroken) - 1, {}, loop._Loop.train_until_saved
    taken = watch_steps(monkeypatch)

    def poison(self, show):
        if len(taken) == failing - 1:
            good.update(contents(tmp_path))
            state = loop.native.Checkpoint.load(tmp_path / "state.safetensors")
            arrays = {key: np.full_like(np.asarray(array), np.nan) for key, array in state.tensors().items()}
            self.task.trainer.resume(loop.native.Checkpoint(state.kind(), state.config(), arrays))
        step(self, show)

    monkeypatch.setattr(loop._Loop, "train_until_saved", poison)
    monkeypatch.setattr(loop._Loop, "is_report_due", lambda self: len(taken) == failing - 1)
    with pytest.raises(FloatingPointError, match="last good model"):
        train(name, tmp_path)
    assert len(taken) == failing
    assert all(path.read_bytes() == held for path, held in good.items() if path.suffix == ".safetensors")
    assert pixelrs.load(tmp_path, device="cpu").parameter_count > 0


def test_fine_tuning_starts_from_the_saved_weights(name, unbroken, tmp_path, monkeypatch):
    model, folder = unbroken
    taken = watch_steps(monkeypatch)
    tuned = train(name, tmp_path, start=folder, steps=1, lr=1e-7, seed=1)
    assert len(taken) == 1
    assert tuned.config == model.config
    assert weights(tuned) != weights(model)
    before, after = model._arrays(), tuned._arrays()
    for key in before:
        if np.ndim(np.asarray(before[key])) > 1:  # batch statistics move at any rate
            np.testing.assert_allclose(np.asarray(after[key]), np.asarray(before[key]), atol=1e-4, err_msg=key)


def test_bad_arguments_leave_no_folder(name, tmp_path):
    bad = [{"lr": -1}, {"minutes": 1}, {"validation": 2}, {"validation": "absent"}, {"arch": "x"}, {"start": "absent"}]
    too_large = {"layers": 10**6} if "stackgan" not in name else {"text_encoder": "x", "captions": None}
    for changes in [*bad, too_large]:
        with pytest.raises((ValueError, FileNotFoundError)):
            train(name, tmp_path / "run", **changes)
        assert not os.listdir(tmp_path), changes
