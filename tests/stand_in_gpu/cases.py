"""Every trainer, sampler and module on the stand-in GPU. `test_stand_in_gpu.py` runs these in a process of their own.

Card 0, the current one, is too old for torch. So "auto" takes card 1, and a tensor left on the default card shows.
"""

import ctypes
import pickle

import numpy as np
import pytest
import torch

import pixelrs
from pixelrs._devices import own_gpu
from pixelrs._training import reports

from .operations import StandIn, aten

GPU = "cuda:1"
QUICK = {"steps": 2, "batch_size": 4, "progress": False}
SMALL = {"layers": 2, "channels": 12, **QUICK}
PROCESS = ctypes.CDLL(None)
RNG = np.random.default_rng(0)

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(capability|sm_60|compatible)")


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(reports, "plot_losses", lambda *_: None)
    with torch.backends.cudnn.flags(enabled=False), StandIn() as stand_in:
        yield stand_in
    assert torch.cuda.current_device() == 0


@pytest.fixture(scope="module")
def shapes():
    whole = pixelrs.read_data("shapes", size=6, split="test")
    return pixelrs.Data(whole.images[:16], whole.labels[:16], whole.captions[:16])


def calls_of(gpu, wanted):
    """A list that gains the arguments of each call of that operation."""
    calls = []
    gpu.watchers.append(lambda operation, args: calls.append(args) if operation is wanted else None)
    return calls


def on_cpu(model):
    assert model.device == GPU
    return model._rebuilt(model.config, None)


def test_the_stand_in_refuses_mixed_devices():
    here = torch.ones(2, device=GPU)
    assert (here + here * torch.tensor(2.0)).tolist() == [3, 3]
    for other in (torch.ones(2), torch.ones(2, device="cuda:0")):
        with pytest.raises(RuntimeError, match="mixes devices"):
            here + other


def test_a_card_without_kernels_is_never_taken(monkeypatch):
    with pytest.raises(ValueError, match=r"no kernels for the stand-in 0 \(sm_60\)"):
        pixelrs.load("flowers", device="cuda")
    assert pixelrs.load("flowers").device == GPU
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(UserWarning, match="so pixelrs uses the CPU"):
        assert pixelrs.load("flowers").device == "cpu"


PIXELCNNS = {
    "classes": (lambda shapes: shapes.labels, {"flip": True, "dropout": 0.1, "validation": 0.25}),
    "single-stack": (lambda shapes: shapes.labels, {"arch": "single-stack", "precision": "fp32"}),
    "vectors": (lambda _: RNG.normal(size=(16, 3)), {"head": "logistic", "spatial": True}),
    "maps": (lambda _: RNG.normal(size=(16, 6, 6, 2)), {"arch": "masked", "flip": True}),
    "captions": (lambda shapes: [each[0] for each in shapes.captions], {}),
    "residual": (lambda _: None, {"head": "logistic", "residual": True, "crop": 4, "weights": RNG.random(16)}),
}


@pytest.mark.parametrize(("conditions", "options"), PIXELCNNS.values(), ids=PIXELCNNS)
def test_a_pixelcnn(conditions, options, shapes):
    given = conditions(shapes)
    model = pixelrs.train_pixelcnn(shapes.images, given, **SMALL | options)
    twin = on_cpu(model)
    images = shapes.images[:2]
    two = None if given is None else given[:2]
    np.testing.assert_allclose(model.log_prob(images, two), twin.log_prob(images, two), rtol=1e-4)
    np.testing.assert_allclose(model.logits(images, two), twin.logits(images, two), atol=1e-3)
    expected = np.asarray(twin.sample(2, two, seed=0, top_k=50))
    for backend in ("native", "tensor"):
        assert (model.sample(2, two, seed=0, top_k=50, backend=backend) == expected).mean() > 0.4
    known = np.indices((6, 6))[0] < 3
    np.testing.assert_array_equal(np.asarray(model.complete(images, known, two))[:, :3], images[:, :3])
    assert len(model.receptive_field()) == 1


@pytest.mark.parametrize("head", [{"head": "softmax"}, {"head": "logistic", "residual": True}])
def test_pictures_of_any_size_and_their_streams(head, shapes):
    model = pixelrs.train_pixelcnn(shapes.images, shapes.labels, **SMALL | head)
    twin = on_cpu(model)
    picture = RNG.integers(0, 256, (1, 9, 14, 3), np.uint8)
    label = model.classes[0]
    np.testing.assert_allclose(*(each.log_prob(picture, label, per_pixel=True) for each in (model, twin)), atol=1e-3)
    assert model.sample(1, size=(3, 8)).shape == (1, 3, 8, 3)
    assert model.compress(picture, label) == twin.compress(picture, label)
    np.testing.assert_array_equal(model.decompress(twin.compress(picture, label)), picture)
    assert len(model.classify(shapes.images[:3])) == 3


def test_runs_start_from_a_cpu_model_and_from_a_changing_dataset(shapes, tmp_path):
    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return np.random.randint(0, 256, (6, 6, 3), np.uint8), shapes.labels[index]

    start = pixelrs.train_pixelcnn(shapes.images, shapes.labels, device="cpu", **SMALL)
    seen = []
    model = pixelrs.train_pixelcnn(Noise(), start=start, callback=lambda _, model: seen.append(model), **QUICK)
    assert {each.device for each in (*seen, pickle.loads(pickle.dumps(model)))} == {GPU}


@pytest.mark.parametrize("decoder", ["pixelcnn", "mse"])
def test_an_autoencoder(decoder, shapes):
    model = pixelrs.train_autoencoder(shapes, decoder=decoder, **SMALL)
    np.testing.assert_allclose(model.encode(shapes), on_cpu(model).encode(shapes), atol=1e-4)
    assert model.reconstruct(shapes.images[:1], n=2).shape == (2, 6, 6, 3)
    assert model.evaluate(shapes) == pytest.approx(on_cpu(model).evaluate(shapes), rel=1e-3)


@pytest.mark.parametrize(("arch", "recipe"), [(arch, "fast") for arch in pixelrs.text.ARCHS] + [("word-cnn", "paper")])
def test_a_text_encoder(arch, recipe, shapes):
    model = pixelrs.train_text_encoder(shapes, arch=arch, recipe=recipe, validation=0.25, **QUICK)
    captions = [each[0] for each in shapes.captions[:2]]
    np.testing.assert_allclose(model.encode(captions), on_cpu(model).encode(captions), atol=1e-4)
    module = model.to_torch().train()
    module(captions)[:, 0].sum().backward()
    assert {str(weight.grad.device) for weight in module.parameters()} == {GPU}


STACKGANS = {
    "windows": {"size": 256, "flip": True, "validation": 0.25},
    "oblong classes": {"size": (64, 96), "captions": False},
    "pixels": {"size": 64, "features": False},
    "v1": {"size": 128, "arch": "v1"},
    "paper": {"size": 64, "recipe": "paper"},
    "fine-tuned": {"size": 64, "start": "flowers"},
}


@pytest.mark.filterwarnings("ignore:.*(caption|condition)")
@pytest.mark.parametrize("options", STACKGANS.values(), ids=STACKGANS)
def test_a_stackgan(options, shapes):
    data = pixelrs.Data(shapes.images, shapes.labels) if "captions" in options else shapes
    options = {name: value for name, value in options.items() if name != "captions"}
    model = pixelrs.train_stackgan(data, **QUICK | {"batch_size": 2} | options)
    caption = model.classes[0] if model.classes else shapes.captions[0][0]
    drawn = [each.sample(caption, seed=0, truncation=0.7, precision="fp32") for each in (model, on_cpu(model))]
    assert np.abs(np.subtract(*drawn, dtype=int)).max() <= 1


def test_the_bundled_model(shapes):
    model = pixelrs.load("flowers")
    twin = on_cpu(model)
    caption = "a purple flower"
    assert pixelrs.sample_stackgan(caption).shape == (1, 256, 256, 3)
    np.testing.assert_allclose(model.condition(caption), twin.condition(caption), atol=1e-4)
    assert model.stages(caption).shape == twin.stages(caption).shape
    assert len(model.interpolate(caption, "a red flower", steps=2, seeds=(0, 1))) == 2
    assert len(model.sample(caption, noise=torch.zeros(1, model.noise_size, device=GPU))) == 1
    extractor = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten())
    assert model.evaluate(shapes, extractor=extractor, n=8, progress=False)["frechet_distance"] > 0


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("options", [{"classes": 3, "dropout": 0.1}, {"condition_size": 3, "head": "logistic"}])
def test_a_pixelcnn_module(options, is_autocast):
    net = pixelrs.nn.PixelCNN(channels=12, layers=2, **options).to(GPU)
    images = torch.randint(256, (2, 5, 5, 3)).to(GPU)
    condition = (torch.arange(2) if "classes" in options else torch.randn(2, 3)).to(GPU)
    with torch.cuda.device(GPU):  # autocast asks whether the current card has bf16
        autocast = torch.autocast("cuda", torch.bfloat16, enabled=is_autocast)
    with autocast:
        loss = net(images, condition).mean() - net.log_prob(images, condition).mean()
    loss.backward()
    results = [net.sample(2, condition, size=4), *(weight.grad for weight in net.parameters())]
    assert {str(result.device) for result in results} == {GPU, net.to_model().device}


def test_the_stackgan_modules():
    generator = pixelrs.load("flowers").to_torch().train()
    generator(["a red flower", "a blue flower"], stage=0).mean().backward()
    augmentation = pixelrs.nn.ConditioningAugmentation(5, 3).to(GPU)
    condition, kl = augmentation(torch.ones(2, 5, device=GPU))
    (condition.sum() + kl).backward()
    weights = [*augmentation.parameters(), generator.get_parameter("stages.0.joint.weight")]
    assert {str(weight.grad.device) for weight in weights} == {GPU, generator.to_model().device}


def test_data_moves_to_the_card_only_where_it_leaves_room(gpu, shapes):
    free_bytes = ctypes.c_size_t.in_dll(PROCESS, "free_bytes")
    plenty = free_bytes.value
    copies = calls_of(gpu, aten._to_copy.default)
    models = []
    for free, is_moved in ((2 * shapes.images.nbytes, False), (plenty, True)):
        free_bytes.value = free
        copies.clear()
        models.append(pixelrs.train_pixelcnn(shapes.images, validation=False, **SMALL | {"head": "softmax"}))
        assert any(args[0].shape == shapes.images.shape for args in copies) == is_moved
    np.testing.assert_array_equal(*(model.log_prob(shapes.images) for model in models))


@pytest.mark.parametrize("flag", [False, True])
def test_convolutions_follow_the_users_cudnn_flags(flag, gpu, shapes):
    calls = calls_of(gpu, aten._convolution.default)
    with torch.backends.cudnn.flags(enabled=False, benchmark=flag, deterministic=not flag, allow_tf32=flag):
        pixelrs.train_pixelcnn(shapes.images, validation=False, **SMALL)
    assert (flag, not flag, False, flag) in {tuple(args[-4:]) for args in calls}
    assert {tuple(args[-4:-1]) for args in calls} == {(flag, not flag, False)}


def test_likelihoods_never_use_tf32(gpu, shapes):
    captions = [each[0] for each in shapes.captions]
    encoder = pixelrs.train_text_encoder(shapes, arch="word-cnn-rnn", **QUICK)
    model = pixelrs.train_pixelcnn(shapes.images, captions, **SMALL)
    is_forbidden = ctypes.CDLL("libtorch_cpu.so")["_ZN2at11NoTF32Guard19should_disable_tf32Ev"]
    is_forbidden.restype = ctypes.c_bool
    products = []
    gpu.watchers.append(lambda operation, _: products.append(is_forbidden()) if "mm" in operation.name() else None)
    convolutions = calls_of(gpu, aten._convolution.default)
    cells = calls_of(gpu, aten._thnn_fused_gru_cell.default)
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        model.log_prob(shapes.images, captions)
        encoder.encode(captions)
    assert set(products) == {True}
    assert {args[-1] for args in convolutions} == {False}
    assert {args[0].dtype for args in cells} == {torch.float64}


def test_a_kernel_is_launched_on_its_models_card(shapes):
    pixelrs.train_pixelcnn(shapes.images, **SMALL).sample(1, backend="kernel")
    assert ctypes.c_int.in_dll(PROCESS, "device_of_last_launch").value == 1


def test_more_processes_than_cards_is_refused_with_a_remedy():
    assert own_gpu(1) == 1
    with pytest.raises(ValueError, match="start at most 2 with --nproc-per-node"):
        own_gpu(2)
