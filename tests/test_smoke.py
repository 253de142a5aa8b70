"""The main calls, and what a build promises. It is short, to be run on each torch release."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import pixelrs
from pixelrs import _extension


def test_a_caption_draws_a_flower_of_its_colour():
    flowers = np.asarray(pixelrs.sample_stackgan(["a yellow flower", "a purple flower"], n=4, seed=0))
    _, green, blue = flowers[:, 96:160, 96:160].mean(axis=(1, 2)).T
    assert (green > blue).tolist() == [True] * 4 + [False] * 4


def test_a_pixelcnn_learns_samples_and_compresses():
    data = pixelrs.read_data("shapes", size=8, split="test")
    model = pixelrs.train_pixelcnn(data, steps=60, layers=2, progress=False)
    assert model.bits_per_dim(data) < 6
    images = model.sample(3, model.classes[0], seed=0)
    np.testing.assert_array_equal(model.decompress(model.compress(images, model.classes[0])), images)


def test_a_stackgan_trains():
    model = pixelrs.train_stackgan("shapes", size=64, steps=3, progress=False)
    assert np.isfinite(model.history[-1]["generator_loss"])
    assert model.sample("a red circle").shape == (1, 64, 64, 3)


def test_gradients_reach_a_modules_weights():
    net = pixelrs.nn.PixelCNN(channels=6, layers=1, head="softmax")
    net.log_prob(torch.randint(256, (2, 4, 4, 3))).sum().backward()
    assert net.get_parameter("above.conv.weight").grad.abs().sum() > 0


def test_another_torch_is_refused_with_the_release_of_the_build():
    script = "import torch; torch.__version__ = '1.2.3+cpu'; import pixelrs"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f"built for torch {torch.__version__.partition('+')[0]}, but torch 1.2.3+cpu is installed" in error


@pytest.mark.skipif(_extension.native.INSTRUCTION_SET not in ("AVX2", "AVX-512"), reason="x86-64's choices")
@pytest.mark.parametrize(("capability", "expected"), [("avx2", "AVX2"), ("default", "scalar")])
def test_the_kernels_keep_to_torchs_instruction_set(capability, expected, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", capability)
    script = "from pixelrs import _devices; print(_devices.native.INSTRUCTION_SET, _devices.precision_on(None, 'auto'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [expected, "fp32"]
