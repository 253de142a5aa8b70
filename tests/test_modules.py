"""`pixelrs.nn`: the networks in a user's own PyTorch code."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import pixelrs
from processes import exit_codes
from random_pixelcnn import (
    ARCHS,
    CONDITIONS,
    HEADS,
    assert_same_gradients,
    random_conditions,
    random_images,
    random_pixelcnn,
    reference_for,
)

TINY = {"colours": 3, "levels": 4, "channels": 9, "layers": 2}
IMAGES = torch.randint(4, (4, 5, 6, 3), generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 2, 0])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def gradients(net):
    return {name: weight.grad.clone() for name, weight in net.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("condition", [each for each in CONDITIONS if each != "caption"])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_values_and_gradients_match_the_reference(arch, head, condition):
    model = random_pixelcnn(arch, head, condition)
    images, conditions = random_images(model, 3), random_conditions(model, 3)
    twin, _ = reference_for(model, conditions, training=True)
    expected = twin.log_prob(images, conditions).flatten(1).sum(1)
    expected.sum().backward()
    net = model.to_torch().train()
    found = net.log_prob(torch.tensor(images), conditions)
    found.sum().backward()
    torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-3)
    assert_same_gradients(gradients(net), twin.weights)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("condition", ["classes", "caption"])
def test_logits_are_the_distributions_behind_log_prob(head, condition):
    model = random_pixelcnn(head=head, condition=condition)
    images, conditions = random_images(model, 3), random_conditions(model, 3)
    logits = model.logits(images, conditions)
    np.testing.assert_allclose(np.exp(logits).sum(4), 1, atol=1e-5)
    chosen = np.take_along_axis(logits, images[..., None].astype(int), 4)[..., 0]
    np.testing.assert_allclose(chosen, model.log_prob(images, conditions, per_pixel=True), atol=1e-4)
    net = model.to_torch()
    own = net(torch.tensor(images), conditions).log_softmax(4)
    np.testing.assert_allclose(own.detach(), logits, atol=1e-4)
    through_logits = torch.autograd.grad(own.gather(4, torch.tensor(images).long()[..., None]).sum(), net.parameters())
    fused = torch.autograd.grad(net.log_prob(torch.tensor(images), conditions).sum(), net.parameters())
    torch.testing.assert_close(through_logits, fused, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("condition", ["vector", "map"])
def test_the_gradient_of_a_float_condition_is_its_slope(condition):
    model = random_pixelcnn(condition=condition)
    net, images = model.to_torch(), torch.tensor(random_images(model, 2))
    values = torch.tensor(random_conditions(model, 2), requires_grad=True)
    (gradient,) = torch.autograd.grad(net.log_prob(images, values).sum(), values)
    step = 1e-2 * gradient / gradient.norm()
    rise = (net.log_prob(images, values + step) - net.log_prob(images, values - step)).sum()
    assert rise.item() / 2e-2 == pytest.approx(gradient.norm().item(), rel=0.05)


@pytest.mark.parametrize("autocast", [False, True])
def test_any_optimiser_trains_it_and_samples_follow_the_current_weights(autocast):
    net = pixelrs.nn.PixelCNN(classes=3, **TINY)
    images = LABELS.view(4, 1, 1, 1).expand(4, 5, 6, 3)
    optimiser = torch.optim.RMSprop(net.parameters(), 5e-3)
    for _ in range(80):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = -net.log_prob(images, LABELS).mean()
        loss.backward()
        optimiser.step()
    assert torch.equal(net.sample(4, LABELS, temperature=0), images)
    assert torch.equal(net.sample(1, 2, size=(3, 9), temperature=0), torch.full((1, 3, 9, 3), 2))
    model = net.to_model()
    np.testing.assert_array_equal(model.sample(4, LABELS.numpy(), seed=1), net.sample(4, LABELS, seed=1))
    np.testing.assert_allclose(model.log_prob(IMAGES, LABELS), net.log_prob(IMAGES, LABELS).detach(), rtol=1e-4)


@pytest.mark.parametrize("arch", ARCHS)
def test_gradients_accumulate_and_a_retained_graph_runs_twice(arch):
    net = pixelrs.nn.PixelCNN(arch=arch, **TINY)
    loss = net.log_prob(IMAGES).sum()
    loss.backward(retain_graph=True)
    once = gradients(net)
    assert once.keys() == dict(net.named_parameters()).keys()
    loss.backward()
    torch.testing.assert_close(gradients(net), {name: 2 * each for name, each in once.items()})
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_what_would_give_a_wrong_gradient_is_an_error():
    net = pixelrs.nn.PixelCNN(**TINY)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(net.log_prob(IMAGES).sum(), net.parameters(), create_graph=True)
    loss = net.log_prob(IMAGES).sum()
    with torch.no_grad():
        for weight in net.parameters():
            weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"in.?place"):
        loss.backward()


def test_it_obeys_gradient_modes_types_and_eval():
    net = pixelrs.nn.PixelCNN(arch="single-stack", dropout=0.5, **TINY)
    assert not torch.equal(net(IMAGES), net(IMAGES))
    expected = net.eval()(IMAGES)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not net(IMAGES).requires_grad and torch.equal(net(IMAGES), expected)
    wide = copy.deepcopy(net).to(torch.float64)
    torch.testing.assert_close(wide(IMAGES), expected)
    wide.train().log_prob(IMAGES).sum().backward()
    assert wide.head.bias.grad.dtype == torch.float64
    assert all((new != old).any() for new, old in zip(wide.buffers(), net.buffers(), strict=True))
    torch.testing.assert_close(net.to(torch.bfloat16)(IMAGES), expected, rtol=0.1, atol=0.1)


def test_its_state_is_the_models_and_it_can_be_saved():
    net, other = (pixelrs.nn.PixelCNN(size=(5, 6), **TINY) for _ in range(2))
    assert not torch.equal(net(IMAGES), other(IMAGES))
    other.load_state_dict(net.state_dict())
    file = io.BytesIO()
    torch.save(net, file)
    file.seek(0)
    for twin in (other, torch.load(file, weights_only=False), net.to_model().to_torch()):
        assert torch.equal(twin(IMAGES), net(IMAGES))
    assert net.state_dict().keys() == net.to_model()._arrays().keys()
    assert "arch='gated'" in str(net) and "bias=[12]" in str(net)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda net: net(IMAGES.float(), LABELS), TypeError, "integer tensor"),
        (lambda net: net(IMAGES[0], LABELS), ValueError, r"\[N,H,W,3\]"),
        (lambda net: net(IMAGES + 4, LABELS), ValueError, "levels=4"),
        (lambda net: net(IMAGES), ValueError, "conditional"),
        (lambda net: net(IMAGES, LABELS + 1), ValueError, "outside the model's 3 classes"),
        (lambda net: net(IMAGES, LABELS[:2]), ValueError, "2 conditions for 4 images"),
        (lambda net: net.sample(1, 0), ValueError, "size="),
        (lambda _: pixelrs.nn.PixelCNN(classes=3, arch="single-stack"), ValueError, "size="),
        (lambda _: pixelrs.nn.PixelCNN(classes=3, spatial=True, size=8)(IMAGES, LABELS), ValueError, "cannot take"),
        (lambda _: pixelrs.nn.PixelCNN(classes=3, condition_size=2), ValueError, "give one"),
        (lambda _: pixelrs.nn.PixelCNN(layers=2.5), TypeError, "layers must be an integer"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pixelrs.nn.PixelCNN(classes=3, **TINY))


def step_together(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for arch in ("gated", "masked"):
        torch.manual_seed(0)
        alone = pixelrs.nn.PixelCNN(classes=3, arch=arch, **TINY)
        shared = DistributedDataParallel(copy.deepcopy(alone))
        for _ in range(2):  # a parameter that got no gradient would stop the second
            alone.log_prob(IMAGES, LABELS).mean().backward()
            shared(IMAGES[rank::2], LABELS[rank::2], log_prob=True).mean().backward()
        torch.testing.assert_close(gradients(shared.module), gradients(alone), rtol=1e-4, atol=1e-4)
    dist.destroy_process_group()


def test_distributed_data_parallel_gives_the_gradient_of_the_joined_batch(tmp_path):
    assert exit_codes(*[(step_together, rank, tmp_path / "store") for rank in range(2)]) == [0, 0]


def test_the_generator_and_its_text_encoder_draw_what_the_model_does():
    model, caption = pixelrs.load("flowers", device="cpu"), "thin yellow petals"
    generator, noise = model.to_torch(), torch.randn(2, model.noise_size, requires_grad=True)
    images = generator(caption, noise, stage=0)
    expected = model.sample(caption, noise=noise, stage=0, precision="fp32")
    assert np.abs((images.detach().clamp(-1, 1).numpy() + 1) * 127.5 - expected).max() < 0.55
    np.testing.assert_array_equal(generator.to_model().sample(caption, seed=0), model.sample(caption, seed=0))
    loss = images.square().sum()
    gradient, of_words = torch.autograd.grad(loss, [noise, generator.text.tokens])
    step = 1e-2 * gradient / gradient.norm()
    rise = (
        generator(caption, noise + step, stage=0).square().sum()
        - generator(caption, noise - step, stage=0).square().sum()
    )
    assert rise.item() / 2e-2 == pytest.approx(gradient.norm().item(), rel=0.05)
    assert of_words.abs().sum(1).count_nonzero() == 3

    encoder = model.text_encoder.to_torch()
    np.testing.assert_allclose(encoder([caption]).detach(), model.text_encoder.encode(caption), atol=1e-6)
    np.testing.assert_array_equal(encoder.to_model().encode(caption), model.text_encoder.encode(caption))


def test_conditioning_augmentation_draws_from_its_normal_and_gives_the_divergence():
    layer, embeddings, noise = pixelrs.nn.ConditioningAugmentation(7, 3), torch.randn(5, 7), torch.randn(5, 3)
    mean, log_variance = (embeddings @ layer.weight + layer.bias).chunk(2, 1)
    normal = torch.distributions.Normal(mean, (log_variance / 2).exp())
    expected = (
        mean + normal.stddev * noise,
        torch.distributions.kl_divergence(normal, torch.distributions.Normal(0, 1)).mean(),
    )
    found = layer(embeddings, noise)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(c.sum() + kl, layer.weight) for c, kl in (found, expected)))
    assert not torch.equal(layer(embeddings)[0], layer(embeddings)[0])
    with pytest.raises(ValueError, match="noise must have the shape"):
        layer(embeddings, noise[:, :1])


def test_a_module_steps_and_samples_under_a_dispatch_mode():
    net = pixelrs.nn.PixelCNN(1, levels=4, size=4, channels=8, layers=2)
    expected = net.sample(2, seed=0)
    with FlopCounterMode(display=False):
        found = net.sample(2, seed=0)
        net.log_prob(found).sum().backward()
    assert torch.equal(found, expected)
    assert any(parameter.grad.any() for parameter in net.parameters())
