"""Run folders of format version 2, which every later release must open whole. Never regenerate them.

Each stopped halfway. So that the archive is small, each large tensor repeats its first values. `expected.npz` holds
what the release that wrote them computed from the archive.
"""

import zipfile
from pathlib import Path

import numpy as np
import pytest

import pixelrs

FOLDER = Path(__file__).parent / "format_2"
TOKENS = (np.arange(4 * 4 * 4 * 3) * 7 % 11 % 4).astype(np.uint8).reshape(4, 4, 4, 3)
PICTURES = (np.arange(4 * 64 * 64 * 3) * 7 % 251).astype(np.uint8).reshape(4, 64, 64, 3)
LABELS = ["cat", "dog"] * 2
CAPTIONS = ["a red bird", "a blue bird"] * 2
RUN = {"precision": "fp32", "device": "cpu", "progress": False}
CALLS = {
    "pixelcnn": (pixelrs.train_pixelcnn, (TOKENS, LABELS), {"levels": 4, "channels": 6, "layers": 2, "steps": 6}),
    "captions": (pixelrs.train_stackgan, (PICTURES, CAPTIONS), {"size": 128, "features": False, "steps": 7}),
    "labels": (
        pixelrs.train_stackgan,
        (pixelrs.Data(PICTURES, np.array(LABELS)),),
        {"size": (64, 128), "features": False, "steps": 6},
    ),
}
RESULTS = {
    "pixelcnn": lambda model: model.log_prob(TOKENS, LABELS),
    "captions": lambda model: np.mean(model.sample("a red bird", seed=0, precision="fp32"), axis=1),
    "labels": lambda model: np.mean(model.sample("dog", seed=0, precision="fp32"), axis=1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_stopped_run_gives_its_first_results_and_resumes(name, tmp_path):
    with zipfile.ZipFile(FOLDER / "runs.zip") as archive:
        archive.extractall(tmp_path, [member for member in archive.namelist() if member.startswith(f"{name}/")])
    stopped = pixelrs.load(tmp_path / name, device="cpu")
    with np.load(FOLDER / "expected.npz") as expected:
        np.testing.assert_allclose(RESULTS[name](stopped), expected[name], atol=1e-4 if name == "pixelcnn" else 0.1)
    train, arguments, options = CALLS[name]
    history = train(*arguments, out=tmp_path / name, **RUN, **options).history
    assert history[:3] == stopped.history
    assert [row["step"] for row in history] == [1, 2, 3, 4, 5, 6]


PHOTOGRAPHS = (np.arange(20)[:, None, None] * 9 + np.arange(10)[:, None] * 3 + np.arange(12)).astype(np.uint8)
WATCHED = {"crop": 6, "channels": 4, "layers": 1, "residual": True, "steps": 60, "batch_size": 8}


def test_a_run_that_set_examples_aside_resumes_with_the_same_ones(tmp_path):
    """`watched.zip` stopped at step 30. Its history at step 36 is what an unbroken run gave."""
    with zipfile.ZipFile(FOLDER / "watched.zip") as archive:
        archive.extractall(tmp_path)
    model = pixelrs.train_pixelcnn(PHOTOGRAPHS, np.arange(20) % 3, out=tmp_path, **WATCHED, **RUN)
    row = next(row for row in model.history if row["step"] == 36)
    assert row["validation_bits_per_dim"] == pytest.approx(1.2747, abs=1e-3)
