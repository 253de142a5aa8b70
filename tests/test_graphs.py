"""The path that a GPU takes, checked on the CPU: plain tensor operations, replayed as a CUDA graph would be."""

import re
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pixelrs
from pixelrs import _graphs, _native
from reference import stackgan as reference

SHORT = {"steps": 7, "batch_size": 4, "device": "cpu", "precision": "fp32", "progress": False}
TINY = {"channels": 6, "layers": 2, "size": 6, **SHORT}
TRAININGS = {
    "gated": lambda data: pixelrs.train_pixelcnn(data, dropout=0.2, flip=True, **TINY),
    "single-stack": lambda data: pixelrs.train_pixelcnn(data, arch="single-stack", **TINY),
    "masked, logistic": lambda data: pixelrs.train_pixelcnn(data, arch="masked", head="logistic", **TINY),
    "spatial": lambda data: pixelrs.train_pixelcnn(data, spatial=True, **TINY),
    "autoencoder": lambda data: pixelrs.train_autoencoder(data, **TINY),
    "text": lambda data: pixelrs.train_text_encoder(data, **SHORT | {"steps": 12}),
    "fast": lambda data: gan(data, "v2", 128, "fast", colour_consistency=1),
    "fast, with windows": lambda data: pixelrs.train_stackgan(
        pixelrs.Data(data.images, data.labels), size=160, **SHORT | {"steps": 4, "batch_size": 2}
    ),
    "fast, on pixels": lambda data: gan(data, "v2", 128, "fast", features=False),
    "Stage-II": lambda data: gan(data, "v1", 128, "fast"),
    "paper": lambda data: gan(data, "v2", 64, "paper"),
}


def gan(data, arch, size, recipe, **options):
    torch.manual_seed(0)
    config = reference.tiny_config(arch, size, recipe=recipe)
    start, embeddings = reference.native_model(config, reference.random_generator(config)), torch.randn(16, 7)
    return pixelrs.train_stackgan(
        data, embeddings, start=start, size=size, **SHORT | {"steps": 4, "batch_size": 2} | options
    )


class Tape(TorchDispatchMode):
    """Like a graph, it repeats operations on the same memory with the same scalars, and none of the host's code."""

    def __init__(self):
        super().__init__()
        self.calls, self.plays = [], 0

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        results = operation(*arguments, **options or {})
        assert all(isinstance(each, torch.Tensor | None) for each in tree_leaves(results)), f"{operation} reads back"
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.calls.append((operation, [pinned(each) for each in arguments], options or {}, pinned(results)))
        return results

    @torch.no_grad()
    def play(self):
        self.plays += 1
        # Recording a tape also runs it, which recording a graph does not.
        for operation, arguments, options, kept in self.calls if self.plays > 1 else []:
            for old, new in zip(tree_leaves(kept), tree_leaves(operation(*arguments, **options)), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def pinned(value):
    """The same memory, safe from later changes of shape."""
    return value.detach() if isinstance(value, torch.Tensor) else value


class TapeRecorder:
    warming_up = nullcontext

    def __init__(self):
        self.tapes = []

    @contextmanager
    def recording(self):
        with Tape() as tape:
            self.tapes.append(tape)
            yield tape.play


@pytest.fixture(scope="module")
def data():
    return pixelrs.read_data("shapes", size=16, split="test")


def taped(monkeypatch):
    recorder = TapeRecorder()
    monkeypatch.setattr(_graphs, "recorder_for", lambda _: recorder)
    return recorder


def losses(model):
    return [[value for name, value in logged.items() if name != "seconds"] for logged in model.history]


@pytest.mark.usefixtures("plain_tensors")
@pytest.mark.parametrize("train", TRAININGS.values(), ids=TRAININGS)
def test_replayed_steps_train_as_fresh_ones_do(train, data, monkeypatch):
    few = pixelrs.data.Data(data.images[:16], labels=data.labels[:16], captions=data.captions[:16])
    expected, recorder = train(few), taped(monkeypatch)
    found = train(few)
    assert recorder.tapes[-1].plays > 1
    np.testing.assert_allclose(losses(found), losses(expected), rtol=1e-5)
    torch.testing.assert_close(found._arrays(), expected._arrays())


@pytest.mark.parametrize("name", ["gated", "single-stack", "masked, logistic"])
def test_the_replayed_tensor_sampler_draws_the_same_images(name, data, monkeypatch):
    model, options = TRAININGS[name](data), {"seed": 0, "top_k": 200, "backend": "tensor"}
    expected, recorder = model.sample(3, **options), taped(monkeypatch)
    np.testing.assert_array_equal(model.sample(3, **options), expected)
    assert max(tape.plays for tape in recorder.tapes) > 1


@pytest.mark.parametrize("name", ["gated", "single-stack", "autoencoder", "text"])
def test_plain_tensors_train_as_the_kernels_do(name, data, request):
    expected = TRAININGS[name](data)
    request.getfixturevalue("plain_tensors")
    np.testing.assert_allclose(losses(TRAININGS[name](data))[:4], losses(expected)[:4], rtol=1e-3)


def test_graphs_are_off_by_default(monkeypatch):
    monkeypatch.delenv("PIXELRS_CUDA_GRAPHS", raising=False)
    assert _graphs.recorder_for(0) is None


def test_the_kernel_backend_asks_for_a_gpu(data):
    with pytest.raises(ValueError, match="needs a model on a GPU"):
        TRAININGS["gated"](data).sample(1, backend="kernel")


@pytest.mark.skipif(torch.version.cuda is None, reason="NVRTC comes with the CUDA builds of torch")
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_without_spills(capability):
    codes, reports = zip(*_native.compile_kernels(capability), strict=True)
    assert all(code.startswith(b"\x7fELF") for code in codes)
    assert set(re.findall(r"(\d+) bytes spill", "".join(reports))) == {"0"}, reports
