"""Images, losses and gradients against the plain-PyTorch models."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from pixelrs import _native
from reference import stackgan as reference
from reference.stackgan import tiny_config

GENERATORS = {
    "stage-1": tiny_config("v1", 64),
    "stage-1, no augmentation": tiny_config("v1", 64, augment=False),
    "stage-2 at 128": tiny_config("v1", 128),
    "stage-2 at 256": tiny_config("v1", 256, residuals=4, later_width=12),
    "v2": tiny_config("v2", 256),
    "v2, no captions": tiny_config("v2", 256, embedding=None),
    "fast v1": tiny_config("v1", 128, recipe="fast"),
    "fast v2": tiny_config("v2", 128, recipe="fast"),
}


@pytest.mark.parametrize("config", GENERATORS.values(), ids=GENERATORS)
def test_every_stage_draws_the_reference_image(config):
    generator = reference.random_generator(config)
    centre, spread = torch.randn(7), torch.rand(7) + 0.5
    model = reference.native_model(config, generator, centre, spread)
    given = torch.randn(3, 7) if "size" in config["text"] else None
    standard = None if given is None else (given - centre) / spread
    for stage, expected in enumerate(reference.sample(generator, config, standard, 3, seed=5)):
        images = model.sample(given, n=3 if given is None else 1, seed=5, stage=stage, precision="fp32")
        assert expected.std(axis=0).mean() > 0.5, "the images must differ for the comparison to mean much"
        assert np.abs(np.asarray(images) - expected).max() < 0.5 + 2e-3  # rounding to bytes, and to fp32


def test_bf16_images_are_close_to_the_reference():
    config = GENERATORS["v2"]
    generator, given = reference.random_generator(config), torch.randn(2, 7)
    images = reference.native_model(config, generator).sample(given, seed=5, precision="bf16")
    assert np.abs(np.asarray(images) - reference.sample(generator, config, given, 2, seed=5)[-1]).mean() < 1


BATCH = 3


def make_trainer(config, generator, images, embeddings, colour_consistency=None):
    run = {"seed": 0, "cuda": None, "precision": "fp32", "batch_size": BATCH, "lr": None, "budget": None}
    options = {key: config[key] for key in ("arch", "recipe", "size", "augment")}
    return _native.Trainer(
        "stackgan",
        run=run,
        options=options | {"colour_consistency": colour_consistency},
        data={"images": images, "conditions": embeddings},
        start=reference.native_model(config, generator)._checkpoint,
    )


def mirrored_images(size):
    """Neither a crop nor a flip can change these."""
    half = torch.randint(0, 128, (BATCH, size, size // 2, 3)) + torch.randint(0, 128, (BATCH, 1, 1, 3))
    return torch.cat([half, half.flip(2)], 2).to(torch.uint8)


@torch.no_grad()
def silence_noise(config, generator):
    """Zeroes the weights of z, and makes Conditioning Augmentation's deviation about 1e-7."""
    for layer in generator.modules():
        if isinstance(layer, reference.Root):
            layer.fc[0].weight.narrow(1, 0 if layer.is_z_first else layer.condition, config["noise"]).zero_()
        elif isinstance(layer, reference.Branch) and "size" not in config["text"]:
            layer.jointConv[0].weight[:, : config["noise"]] = 0
        elif isinstance(layer, reference.Augmentation):
            bias = {"identity": -32, "leaky": -160, "glu": -80}[config["condition_activation"]]
            layer.fc.bias[config["condition"] : 2 * config["condition"]] = bias
            layer.fc.weight[3 * config["condition"] :] *= 0.1  # any gates of the log variance stay half open


def without_z_weights(config, gradients):
    """Their gradients are the only ones that still depend on the noise."""
    kept = {name: torch.as_tensor(np.asarray(each)) for name, each in gradients.items()}
    if "stages.0.joint.weight" in kept:
        kept["stages.0.joint.weight"] = kept["stages.0.joint.weight"][:, :, config["noise"] :]
    return {name: each for name, each in kept.items() if "size" in config["text"] or ".joint.condition" not in name}


@torch.no_grad()
def avoid_kinks(network):
    """Puts each normalised feature far to one side of a ReLU's kink, where rounding cannot change its slope."""
    for layers in (each for each in network.modules() if isinstance(each, torch.nn.Sequential)):
        for norm, after in zip(layers, [*list(layers)[1:], None], strict=True):
            if hasattr(norm, "running_mean") and not isinstance(after, torch.nn.GLU):
                norm.weight.uniform_(0.1, 0.2)
                norm.bias.uniform_(0.8, 1.2)[1::3] *= -1


@torch.no_grad()
def copied_discriminators(config, trainer, sizes, folder):
    """The trainer's discriminators as reference models, after `avoid_kinks` on both."""
    trainer.save_state(folder / "state", {})
    saved, discriminators = _native.Checkpoint.load(folder / "state"), {}
    state = saved.tensors()
    (folder / "state").unlink()
    for size in sizes:
        prefix = f"network1.{size}."
        stored = {name.removeprefix(prefix): each for name, each in state.items() if name.startswith(prefix)}
        if config["recipe"] == "paper":
            discriminators[size] = reference.PublishedDiscriminator(config, size)
        else:
            widths = [len(stored[f"trunk.{k}.bias"]) for k in range((size // 8).bit_length())]
            discriminators[size] = reference.PixelDiscriminator(config, widths)
        views = discriminators[size].views(torch.Tensor.detach)
        assert views.keys() == stored.keys()
        for name, view in views.items():
            view.copy_(stored[name].view(view.shape))
        avoid_kinks(discriminators[size])
        state |= {prefix + name: view for name, view in views.items() if ".norm." in name}
    trainer.resume(_native.Checkpoint(saved.kind(), saved.config(), state))
    return discriminators


def gradients_of(network):
    return network.views(lambda tensor: tensor.grad)


def relative_errors(found, expected):
    assert found.keys() == expected.keys()
    found = {name: torch.as_tensor(np.asarray(found[name])).view(each.shape) for name, each in expected.items()}
    floor = 1e-2 * max(each.norm() for each in expected.values())  # some gradients cancel to nothing
    return {name: float((found[name] - each).norm() / (each.norm() + floor)) for name, each in expected.items()}


# The configuration, the colour consistency that is asked for, and the one that should apply.
STEPS = {
    "paper stage-1": (tiny_config("v1", 64), None, 0),
    "paper stage-2": (tiny_config("v1", 128), None, 0),
    "paper v2": (tiny_config("v2", 128), 7.0, 7),
    "paper v2, no captions": (tiny_config("v2", 64, embedding=None), None, 50),
    "fast stage-1, no augmentation": (tiny_config("v1", 64, recipe="fast", augment=False), 0.0, 0),
    "fast stage-2": (tiny_config("v1", 128, recipe="fast"), 0.0, 0),
    "fast v2": (tiny_config("v2", 256, recipe="fast", residuals=1), 0.0, 0),
    "fast v2, no captions": (tiny_config("v2", 128, recipe="fast", embedding=None), 50.0, 50),
}


def compare_step(config, asked, colour_weight, seed, folder):
    """Checks both losses, and returns each gradient's error."""
    generator = reference.random_generator(config, seed).train()
    avoid_kinks(generator)
    silence_noise(config, generator)
    images, embeddings = mirrored_images(config["size"]), torch.randn(BATCH, 7) if "size" in config["text"] else None
    trainer = make_trainer(config, generator, images, embeddings, asked)
    sizes = [size for size in (64, 128, 256) if size <= config["size"]][-1 if config["arch"] == "v1" else 0 :]
    discriminators = copied_discriminators(config, trainer, sizes, folder)
    (of_discriminators, of_generator), metrics = trainer.gradients(), trainer.take_metrics()

    fakes = generator(embeddings, torch.zeros(BATCH, config["noise"]), (0.0, 0.0))[-len(sizes) :]
    mean = None if embeddings is None else generator.ca_net.drawn_from.mean
    players = list(zip(discriminators.items(), fakes, strict=True))

    def discriminators_loss(order):
        real = images.permute(0, 3, 1, 2)[order] / 127.5 - 1
        texts = (None, None) if embeddings is None else (embeddings[order], mean.detach()[order])
        return sum(
            discriminator.own_loss(functional.interpolate(real, size, mode="area"), fake.detach()[order], *texts)
            for (size, discriminator), fake in players
        )

    # Only the paper's mismatched pairs depend on the batch's order, and three images have two cyclic orders.
    orders = [[0, 1, 2], [0, 2, 1]] if config["recipe"] == "paper" and embeddings is not None else [[0, 1, 2]]
    loss = min(map(discriminators_loss, orders), key=lambda loss: abs(loss.item() - metrics["discriminator_loss"]))
    assert metrics["discriminator_loss"] == pytest.approx(loss.item(), rel=2e-5)
    loss.backward()
    expected = {f"{size}.{name}": each for size in sizes for name, each in gradients_of(discriminators[size]).items()}
    errors = relative_errors(of_discriminators, expected)

    loss = sum(discriminator.generator_loss(fake, embeddings, mean) for (_, discriminator), fake in players)
    loss += colour_weight * sum(map(reference.colour_change, fakes, fakes[1:]))
    if embeddings is not None and config["recipe"] == "fast":  # the first step on a small set is fully guided
        colours = (images.permute(0, 3, 1, 2) / 127.5 - 1).mean((2, 3))
        loss += reference.GUIDANCE_WEIGHT * functional.mse_loss(fakes[0].mean((2, 3)), colours)
    if embeddings is not None and config["augment"]:
        branches = len(players) if config["recipe"] == "fast" else 1
        loss += branches * reference.KL_WEIGHTS[config["recipe"]] * generator.ca_net.divergence()
    assert metrics["generator_loss"] == pytest.approx(loss.item(), rel=2e-5, abs=1e-6)
    loss.backward(inputs=list(generator.parameters()))
    found, expected = (without_z_weights(config, each) for each in (of_generator, gradients_of(generator)))
    return errors | relative_errors(found, expected)


@pytest.mark.parametrize("case", STEPS)
def test_a_training_step_has_the_reference_losses_and_gradients(case, tmp_path):
    """Layers without batch norm can still land a value on a kink. That spoils one draw, and a fault spoils all."""
    for seed in range(5):
        errors = compare_step(*STEPS[case], seed, tmp_path)
        if max(errors.values()) < 3e-4:
            break
    assert max(errors.values()) < 3e-4, max(errors, key=errors.get)


@pytest.mark.parametrize("activation", ["identity", "relu", "leaky", "glu"])
def test_the_kl_term_is_the_mean_divergence_from_a_standard_normal(activation):
    config = tiny_config("v1", 64, recipe="fast", condition_activation=activation)
    generator, embeddings = reference.random_generator(config), 2 * torch.randn(BATCH, 7)
    trainer = make_trainer(config, generator, mirrored_images(64), embeddings)
    trainer.gradients()
    generator.ca_net(embeddings, 0.0)
    assert trainer.take_metrics()["kl"] == pytest.approx(generator.ca_net.divergence().item(), rel=1e-5)
