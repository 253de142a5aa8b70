"""A ratio means something only if the PyTorch baselines do the work that they stand for."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import pixelrs
from benches.baselines import stackgan, stackgan_step, stackgan_tuned, text_encoder
from benches.baselines.configured import Configured
from benches.baselines.pixelcnn import LEVELS, SIDE, random_batch, sample_pixels
from benches.cpu import module, wide_models
from benches.harness import timing
from benches.harness.contestants import Network, gan_trainer, multiply_adds, pixelcnn_trainer
from benches.harness.inputs import CAPTION, random_images
from benches.harness.tables import Table, comparison

TINY_GENERATOR = {
    "size": 256,
    "noise": 4,
    "condition": 4,
    "widths": [128, 64, 32, 16, 8],
    "later_width": 4,
    "residuals": 1,
    "activation": "glu",
    "condition_activation": "glu",
}

each_network = pytest.mark.parametrize("network", [Network("single-stack", 4, 3), Network("gated", 4, 3)], ids=str)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def both_forms(network, side=SIDE):
    """With the same weights, and batch norms that are not the identity."""
    usual = network.baseline(tuned=False, side=side)
    tuned = network.baseline(tuned=True, side=side)
    for name, tensor in usual.state_dict().items():
        if ".norm." in name and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    tuned.load_state_dict(usual.state_dict())
    return usual, tuned


def kernel_weights(tensors):
    return sum(np.prod(tensor.shape) for tensor in tensors if tensor.ndim > 1)


@each_network
def test_tuned_logits_and_gradients_equal_the_usual_ones(network):
    forms = both_forms(network)
    images, labels = random_batch(3)
    torch.testing.assert_close(*(form(images[:, None] / (LEVELS - 1), labels) for form in forms), atol=1e-4, rtol=0)
    losses = [form.nats(images, labels).mean() / SIDE**2 for form in forms]
    torch.testing.assert_close(*losses)
    gradients = (torch.autograd.grad(loss, [*form.parameters()]) for loss, form in zip(losses, forms, strict=True))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@each_network
@pytest.mark.parametrize("side", [16, SIDE])
def test_cached_logits_equal_a_forward_pass_on_the_sampled_image(network, side):
    usual, tuned = both_forms(network, side)
    labels = torch.tensor([3, 7])
    seen = []

    def recording_sampler(logits):
        seen.append(logits.clone())
        return sample_pixels(logits)

    images = tuned.eval().cached_sample(labels, recording_sampler)
    assert images.shape == (2, side, side)
    assert len(images.unique()) > LEVELS // 2
    expected = usual.eval()(images[:, None].clone(), labels)
    torch.testing.assert_close(torch.stack(seen, 2), expected.flatten(2), atol=1e-5, rtol=1e-5)


def test_pixels_are_sampled_with_their_probabilities():
    probabilities = torch.zeros(LEVELS)
    probabilities[[0, 100, LEVELS - 1]] = torch.tensor([0.2, 0.3, 0.5])
    values = (sample_pixels(probabilities.log().expand(4000, -1)) * (LEVELS - 1)).round().long()
    torch.testing.assert_close(values.flatten().bincount(minlength=LEVELS) / 4000, probabilities, atol=0.03, rtol=0)


def test_the_floor_counts_live_taps_only():
    first = 24 * 8
    later = 25 * 4 * 8
    label_map = 8
    head = 4 * LEVELS
    assert multiply_adds(Network("single-stack", 4, 2).model()) == (first + later + 2 * label_map + head) * SIDE**2


def test_the_gated_baseline_does_no_more_arithmetic_than_pixelrs():
    network = Network("gated", 8, 2)
    with FlopCounterMode(display=False) as counter:
        network.baseline(tuned=False).nats(*random_batch(1))
    assert 0 < counter.get_total_flops() // 2 <= multiply_adds(network.model())


@each_network
def test_the_module_is_the_network_that_the_trainer_steps(network):
    assert network.module().config == network.model().config


def test_both_sampling_loops_train_their_networks():
    network = Network("gated", 4, 2)
    labels = torch.tensor([3, 7])
    ours = network.module(side=6)
    rival = network.baseline(tuned=True, side=6)
    for net, iteration in [
        (ours, module.module_loop(ours, labels)),
        (rival, module.cached_loop(rival, labels, "fp32")),
    ]:
        before = torch.nn.utils.parameters_to_vector(weight.detach().contiguous() for weight in net.parameters())
        iteration()
        after = torch.nn.utils.parameters_to_vector(weight.detach().contiguous() for weight in net.parameters())
        assert (after - before).abs().max() > 5e-4  # far more than weight decay alone


def test_a_contestant_is_timed_by_its_fastest_variant(monkeypatch):
    monkeypatch.setattr(timing, "seconds", lambda work: work())
    contestants = {"pixelrs": [lambda: 2.0], "Tuned": [lambda: 5.0, lambda: 3.0, lambda: 4.0]}
    assert timing.Settings().race_variants(contestants) == {"pixelrs": 2.0, "Tuned": 3.0}


def test_the_released_generator_has_the_keys_of_an_official_file():
    model = pixelrs.load_official(stackgan.Generator(TINY_GENERATOR, embedding=8).state_dict())
    assert {name: model.config[name] for name in TINY_GENERATOR} == TINY_GENERATOR


def test_the_caption_baseline_has_the_weights_of_the_bundled_encoder():
    ours = pixelrs.load("flowers").text_encoder
    encoder = text_encoder.TextEncoder(ours.config)
    assert kernel_weights(encoder.parameters()) == kernel_weights(ours._arrays().values())
    assert encoder.encode([CAPTION]).shape == ours.encode(CAPTION).shape


def test_the_adversarial_step_trains_every_weight_of_the_generator(monkeypatch):
    monkeypatch.setattr(stackgan_step, "WIDTH", 2)
    monkeypatch.setattr(stackgan_step, "TOP", 16)
    generator = stackgan.Generator(TINY_GENERATOR | {"widths": [4] * 5}, embedding=8)
    before = [weight.detach().clone() for weight in generator.parameters()]
    stackgan_step.training_step(generator, torch.randn(2, 8), TINY_GENERATOR["condition"])()
    assert all((after != weight).any() for after, weight in zip(generator.parameters(), before, strict=True))


def test_a_table_gives_each_rivals_seconds_and_ratio():
    table = Table("Title", "Method.", [comparison("1 image", {"pixelrs": 0.002, "Usual": 4.0, "Tuned": 0.001})])
    assert str(table).splitlines()[-3:] == [
        "| Work | pixelrs | Usual | Tuned |",
        "| --- | --- | --- | --- |",
        "| 1 image | 0.00200 | 4.00 (2,000x) | 0.00100 (0.500x) |",
    ]


@pytest.mark.parametrize("case", wide_models.PIXELCNNS.values(), ids=wide_models.PIXELCNNS)
def test_a_configured_baseline_does_about_the_arithmetic_of_pixelrs(case):
    """Dense kernels hold a few masked weights, and the baseline has no more than those in excess."""
    pixels = random_images(1, (8, 8, case.colours), case.levels)
    model = pixelrs.PixelCNN(pixelcnn_trainer(case.options, pixels, "fp32").snapshot(), None)
    with FlopCounterMode(display=False) as counter:
        nats = Configured(model.config, 10)(torch.from_numpy(pixels).long(), torch.eye(10)[:1])
    assert nats.item() > 0
    assert 0.95 < counter.get_total_flops() / 2 / multiply_adds(model) < 1.3


@pytest.mark.parametrize("size", wide_models.GAN_SIZES)
def test_a_tuned_generator_has_the_sizes_of_ours_and_learns(size):
    model = pixelrs.StackGAN(gan_trainer("v2", "fast", size=size, batch=2, embedding=16).snapshot(), None)
    # A doubling's 3x3 is a 4x4 there.
    ours = [(each, 16 / 9 if re.search(r"ups\.\d\.weight", name) else 1) for name, each in model._arrays().items()]
    tuned = stackgan_tuned.Generator(model.config, 16)
    assert kernel_weights(tuned.parameters()) == round(sum(kernel_weights([each]) * share for each, share in ours))
    embeddings = torch.randn(2, 16)
    before = {weight: weight.detach().clone() for weight in tuned.parameters()}
    stackgan_tuned.training_step(tuned, embeddings, "fp32")()
    assert all((weight != old).any() for weight, old in before.items())
    assert stackgan_tuned.sampler(tuned, "fp32")(embeddings).shape == (2, size, size, 3)


def test_the_tuned_discriminator_has_the_heads_of_ours(tmp_path):
    gan_trainer("v2", "fast", size=64, batch=2, embedding=16).save_state(tmp_path / "state", {})
    ours = [each for name, each in load_file(tmp_path / "state").items() if name.startswith("network1.")]
    features = stackgan_tuned.FrozenNetwork("fp32")(torch.zeros(1, 3, 64, 64), 4)
    heads = map(stackgan_tuned.Head, [each.shape[1] for each in features], stackgan_tuned.HEADS, [16] * 4)
    assert kernel_weights(torch.nn.ModuleList(heads).parameters()) == kernel_weights(ours)
