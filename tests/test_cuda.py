"""Every model on a GPU, against its result on the CPU. A prebuilt extension is enough to run these."""

import numpy as np
import pytest
import torch

import pixelrs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

HEADS = [{"head": "softmax"}, {"head": "logistic", "residual": False}, {"head": "logistic", "residual": True}]
QUICK = {"steps": 20, "batch_size": 8, "progress": False, "device": "cuda"}


@pytest.fixture(scope="module")
def shapes():
    return pixelrs.read_data("shapes", size=12, split="test")


def on_cpu(model, folder):
    model.save(folder / "model.safetensors")
    return pixelrs.load(folder / "model.safetensors", device="cpu")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ["masked", "single-stack", "gated"])
def test_a_pixelcnn_trains_scores_and_samples_as_on_the_cpu(arch, head, precision, shapes, tmp_path):
    options = QUICK | head | {"arch": arch, "channels": 48, "layers": 2, "flip": True, "precision": precision}
    model, usual = (pixelrs.train_pixelcnn(shapes, **options | {"device": device}) for device in ("cuda", "cpu"))
    losses = ([logged["bits_per_dim"] for logged in each.history[:5]] for each in (model, usual))
    np.testing.assert_allclose(*losses, rtol=0.03)
    assert model.bits_per_dim(shapes) == pytest.approx(usual.bits_per_dim(shapes), rel=0.15)
    twin = on_cpu(model, tmp_path)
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


@pytest.mark.parametrize("arch", pixelrs.text.ARCHS)
def test_a_text_encoder_encodes_as_on_the_cpu(arch, shapes, tmp_path):
    model, captions = pixelrs.train_text_encoder(shapes, arch=arch, **QUICK), ["a red circle", "a small blue cross"]
    np.testing.assert_allclose(model.encode(captions), on_cpu(model, tmp_path).encode(captions), atol=1e-3)


def test_a_cpu_model_opens_and_trains_on_the_gpu(shapes, tmp_path):
    model = pixelrs.train_pixelcnn(shapes, layers=2, out=tmp_path, **QUICK | {"device": "cpu"})
    np.testing.assert_allclose(pixelrs.load(tmp_path).log_prob(shapes), model.log_prob(shapes), rtol=1e-4)
    assert pixelrs.train_pixelcnn(shapes, start=model, lr=1e-3, **QUICK).bits_per_dim(shapes) < model.bits_per_dim(
        shapes
    )


def test_running_out_of_memory_suggests_a_batch_size():
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(MemoryError, match="batch_size=1000"):
            pixelrs.train_pixelcnn("shapes", size=64, **QUICK | {"batch_size": 2000})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("backend", ["tensor", "graph", "kernel"])
@pytest.mark.parametrize("arch", ["masked", "single-stack", "gated"])
def test_greedy_values_are_the_likeliest_under_a_full_forward_pass(arch, backend, shapes, monkeypatch):
    model = pixelrs.train_pixelcnn(shapes.images // 128, levels=2, arch=arch, layers=2, **QUICK)
    monkeypatch.setenv("PIXELRS_CUDA_GRAPHS", str(int(backend == "graph")))
    drawn = model.sample(2, temperature=0, backend="kernel" if backend == "kernel" else "tensor")
    assert np.exp(model.log_prob(drawn, per_pixel=True)).min() > 0.5 - 1e-4


@pytest.mark.parametrize("backend", ["graph", "kernel"])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ["masked", "single-stack", "gated"])
def test_a_fast_back_end_draws_what_the_cpu_does(arch, head, backend, shapes, monkeypatch):
    model = pixelrs.train_pixelcnn(shapes, arch=arch, layers=2, **head, **QUICK)
    monkeypatch.setenv("PIXELRS_CUDA_GRAPHS", "1")
    drawn = model.sample(32, seed=0, backend="kernel" if backend == "kernel" else "tensor")
    assert (np.asarray(drawn) == model.sample(32, seed=0)).all(axis=(1, 2, 3)).mean() > 0.5


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (pixelrs.train_pixelcnn, {"layers": 2, "dropout": 0.1, "flip": True}),
        (pixelrs.train_pixelcnn, {"layers": 2, "arch": "single-stack"}),
        (pixelrs.train_pixelcnn, {"layers": 2, "crop": 8, "residual": True}),
        (pixelrs.train_autoencoder, {"layers": 2}),
        (pixelrs.train_text_encoder, {}),
        (pixelrs.train_stackgan, {"lr": 1e-5}),
        (pixelrs.train_stackgan, {"lr": 1e-6, "recipe": "paper"}),
    ],
)
def test_a_step_as_a_graph_has_the_losses_of_a_plain_one(train, options, shapes, monkeypatch):
    histories, ends = [], []
    for is_on in "01":
        monkeypatch.setenv("PIXELRS_CUDA_GRAPHS", is_on)
        model = train(shapes, **QUICK | options | {"steps": 8, "precision": "fp32"})
        ends.append(model._arrays())
        histories.append([[value for name, value in logged.items() if name != "seconds"] for logged in model.history])
    np.testing.assert_allclose(*histories, rtol=2e-2, atol=1e-2)
    # Losses move little at these rates, so the weights must also move as far.
    short = train(shapes, **QUICK | options | {"steps": 4, "precision": "fp32"})._arrays()
    plain, graphed = (
        sum(np.abs(end[key] - short[key]).sum() for key in short if key.endswith("weight")) for end in ends
    )
    assert graphed == pytest.approx(plain, rel=0.2)


def test_graphs_serve_several_batches(shapes, monkeypatch):
    model = pixelrs.train_pixelcnn(shapes, size=4, layers=1, **QUICK)
    monkeypatch.setenv("PIXELRS_CUDA_GRAPHS", "1")
    drawn = np.asarray(model.sample(2100, seed=0, backend="tensor"))
    assert (drawn == model.sample(2100, seed=0)).all(axis=(1, 2, 3)).mean() > 0.9


@pytest.mark.parametrize("replayed", "01")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ["masked", "single-stack", "gated"])
def test_fused_layers_train_and_score_as_plain_ones(arch, head, precision, replayed, shapes, monkeypatch):
    options = QUICK | head | {"arch": arch, "layers": 2, "precision": precision, "steps": 6}
    plain = pixelrs.train_pixelcnn(shapes, **options)
    expected = plain.log_prob(shapes)
    monkeypatch.setenv("PIXELRS_CUDA_KERNELS", "1")
    monkeypatch.setenv("PIXELRS_CUDA_GRAPHS", replayed)
    np.testing.assert_allclose(plain.log_prob(shapes), expected, rtol=1e-5)
    runs = plain, pixelrs.train_pixelcnn(shapes, **options)
    np.testing.assert_allclose(*([logged["bits_per_dim"] for logged in run.history] for run in runs), rtol=0.02)
