"""Every model on a GPU, against its result on the CPU. A prebuilt extension is enough to run these."""

import numpy as np
import pytest
import torch

import pixelrs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

QUICK = {"steps": 20, "batch_size": 8, "progress": False, "device": "cuda"}


@pytest.fixture(scope="module")
def shapes():
    return pixelrs.read_data("shapes", size=12, split="test")


def on_cpu(model, folder):
    model.save(folder / "model.safetensors")
    return pixelrs.load(folder / "model.safetensors", device="cpu")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("head", ["softmax", "logistic"])
@pytest.mark.parametrize("arch", ["masked", "single-stack", "gated"])
def test_a_pixelcnn_trains_scores_and_samples_as_on_the_cpu(arch, head, precision, shapes, tmp_path):
    model = pixelrs.train_pixelcnn(shapes, arch=arch, head=head, layers=2, precision=precision, flip=True, **QUICK)
    twin = on_cpu(model, tmp_path)
    assert model.history[-1]["bits_per_dim"] < model.history[0]["bits_per_dim"]
    np.testing.assert_allclose(model.log_prob(shapes), twin.log_prob(shapes), rtol=1e-4)
    expected = np.asarray(twin.sample(32, seed=0))
    np.testing.assert_array_equal(model.sample(32, seed=0), expected)
    # Rounding can flip a value and all after it, so only most images are the same.
    same = (np.asarray(model.sample(32, seed=0, backend="tensor")) == expected).all(axis=(1, 2, 3))
    assert same.mean() > 0.5


@pytest.mark.parametrize("decoder", ["pixelcnn", "mse"])
def test_an_autoencoder_encodes_as_on_the_cpu(decoder, shapes, tmp_path):
    model = pixelrs.train_autoencoder(shapes, decoder=decoder, layers=2, **QUICK)
    np.testing.assert_allclose(model.encode(shapes), on_cpu(model, tmp_path).encode(shapes), atol=1e-5)
    assert model.reconstruct(shapes.images[:2], n=2).shape == (4, 12, 12, 3)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize("arch", ["v1", "v2"])
def test_a_stackgan_draws_as_on_the_cpu(arch, recipe, shapes, tmp_path):
    model = pixelrs.train_stackgan(shapes, arch=arch, recipe=recipe, **QUICK)
    drawn = [each.sample("a red circle", n=2, seed=0, precision="fp32") for each in (model, on_cpu(model, tmp_path))]
    assert np.abs(np.subtract(*drawn, dtype=int)).max() <= 1
