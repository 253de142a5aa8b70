"""Files of format version 1, which every later release must open whole. Never regenerate them.

`expected.npz` holds what the release that wrote them computed.
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import pixelrs

FOLDER = Path(__file__).parent / "format_1"
IMAGES = (np.arange(4 * 4 * 4 * 3) * 7 % 11 % 4).astype(np.uint8).reshape(4, 4, 4, 3)
RUN = {"levels": 4, "channels": 6, "layers": 2, "steps": 6, "precision": "fp32", "device": "cpu", "progress": False}
LABELS = ["cat", "dog"] * 2
RESULTS = {
    "run": lambda model: model.log_prob(IMAGES, LABELS),
    "single-stack.safetensors": lambda model: model.log_prob(IMAGES, LABELS),
    "masked-captions.safetensors": lambda model: model.log_prob(IMAGES, "red bird"),
    "autoencoder.safetensors": lambda model: model.decoder.log_prob(IMAGES, model.encode(IMAGES)),
    "text-encoder.safetensors": lambda model: model.encode("a red bird"),
    "stackgan.safetensors": lambda model: np.mean(model.sample("a red bird", seed=0, precision="fp32"), axis=(1, 3)),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_stored_model_gives_its_first_results(name):
    with np.load(FOLDER / "expected.npz") as expected:
        found = RESULTS[name](pixelrs.load(FOLDER / name, device="cpu"))
        np.testing.assert_allclose(found, expected[name], atol=0.05 if name.startswith("stackgan") else 1e-4)


def test_a_run_that_stopped_halfway_resumes(tmp_path):
    out = shutil.copytree(FOLDER / "run", tmp_path / "run")
    before = pixelrs.load(out).history
    after = pixelrs.train_pixelcnn(IMAGES, LABELS, out=out, **RUN).history
    assert after[:3] == before and [row["step"] for row in after] == [1, 2, 3, 4, 5, 6]


def test_a_run_without_a_budget_keeps_the_default_that_it_began_with(tmp_path):
    out = shutil.copytree(FOLDER / "run", tmp_path / "run")
    (out / "config.json").write_text(json.dumps(json.loads((out / "config.json").read_text()) | {"budget": None}))

    def stop(row, model):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        pixelrs.train_pixelcnn(IMAGES, LABELS, out=out, callback=stop, **RUN | {"steps": None})
    assert json.loads((out / "config.json").read_text())["phases"][""]["budget"] == {"steps": 5000}


PICTURES = (np.arange(4 * 64 * 64 * 3) * 7 % 251).astype(np.uint8).reshape(4, 64, 64, 3)
CAPTIONS = ["a red bird", "a blue bird"] * 2
# The call that began each run, and the last step of its last phase.
STOPPED_RUNS = {
    "captions": (pixelrs.train_stackgan, (PICTURES, CAPTIONS), {"size": 128, "steps": 7}, 6),
    "labels": (pixelrs.train_stackgan, (pixelrs.Data(PICTURES, np.array(LABELS)),), {"size": 64, "steps": 6}, 6),
    "text": (pixelrs.train_stackgan, (PICTURES, CAPTIONS), {"size": 64, "steps": 40}, 37),
    "v1": (pixelrs.train_stackgan, (PICTURES, CAPTIONS), {"size": 128, "arch": "v1", "steps": 9}, 5),
    "enc": (pixelrs.train_text_encoder, (PICTURES, CAPTIONS), {"steps": 5}, 5),
}


@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_a_stopped_stackgan_or_text_encoder_resumes_with_its_own_networks(name, tmp_path):
    """So that the archive is small, each large tensor repeats its first values. All else is as the release wrote it."""
    with zipfile.ZipFile(FOLDER / "stackgan-runs.zip") as archive:
        archive.extractall(tmp_path, [member for member in archive.namelist() if member.startswith(f"{name}/")])
    train, arguments, options, last_step = STOPPED_RUNS[name]
    stopped = tmp_path / name / ("text-encoder" if name == "text" else "")
    before = pixelrs.load(stopped)
    model = train(*arguments, out=tmp_path / name, precision="fp32", device="cpu", progress=False, **options)
    after = pixelrs.load(stopped)
    assert model.history[-1]["step"] == last_step
    assert after.history[: len(before.history)] == before.history != after.history
    assert after.config.items() >= before.config.items() and not after.config.get("modulated")
