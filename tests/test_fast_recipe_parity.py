"""The modulated generator, the frozen networks and the projected step, against plain PyTorch and timm."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pixelrs
from frozen_networks import random_network
from pixelrs import _native
from random_pixelcnn import randomised
from reference import fast_recipe as reference

BATCH = 3


def trainer_for(arch, size, embeddings, photographs, network=None, start=None):
    run = {"seed": 0, "cuda": None, "precision": "fp32", "batch_size": BATCH, "budget": {"steps": 1}}
    options = {"arch": arch, "recipe": "fast", "size": size, "augment": True, "flip": True}
    text = {"kind": "none"} if embeddings is None else {"kind": "embeddings", "size": embeddings.shape[1]}
    return _native.Trainer(
        "stackgan",
        run=run,
        options=options | {"text": None if start else text},
        data={"images": photographs, "conditions": embeddings},
        start=start,
        features=network and _native.Checkpoint("features", {}, network.state_dict()),
    )


def random_model(arch, size, embedding=7):
    torch.manual_seed(0)
    photographs = torch.randint(256, (BATCH, *np.broadcast_to(size, 2) + 9, 3), dtype=torch.uint8)
    embeddings = torch.randn(BATCH, embedding) if embedding else None
    checkpoint = randomised(trainer_for(arch, size, embeddings, photographs).snapshot())
    return pixelrs.StackGAN(checkpoint, None), embeddings, photographs


def standardised(embeddings, weights):
    return None if embeddings is None else (embeddings - weights["standard.centre"]) / weights["standard.spread"]


def grid_of(model):
    return [-(-side // 16) for side in model.sizes[0]]


@pytest.mark.parametrize(
    ("arch", "size", "sizes"),
    [
        ("v2", 64, [(64, 64)]),
        ("v2", 100, [(50, 50), (100, 100)]),
        ("v2", [150, 70], [(75, 35), (150, 70)]),
        ("v2", 512, [(64, 64), (128, 128), (256, 256), (512, 512)]),
        ("v1", [256, 320], [(64, 80), (256, 320)]),
    ],
)
def test_every_stage_draws_the_reference_image(arch, size, sizes):
    model, embeddings, _ = random_model(arch, size)
    weights = {name: torch.tensor(array) for name, array in model._arrays().items()}
    noise = torch.randn(BATCH, model.noise_size)
    images = reference.Generator(model.config, weights, False)(standardised(embeddings, weights), noise, grid_of(model))
    assert model.sizes == sizes
    for stage, ((height, width), image) in enumerate(zip(sizes, images, strict=True)):
        expected = ((image[:, :, :height, :width] + 1) * 127.5).clamp(0, 255).movedim(1, 3).numpy()
        assert expected.std(axis=0).mean() > 0.5, "the images must differ for the comparison to mean much"
        assert (
            np.abs(model.sample(embeddings, noise=noise, stage=stage, precision="fp32") - expected).max() < 0.55
        )  # rounding to bytes, and to fp32


def under(state, prefix):
    return {name.removeprefix(prefix): each.requires_grad_() for name, each in state.items() if name.startswith(prefix)}


def assert_gradients(found, loss, weights):
    """A few values land on the other side of a kink, so the error is taken over all of a network's weights."""
    expected = torch.autograd.grad(loss, [weights[name] for name in found], retain_graph=True)
    errors = [each - wanted for each, wanted in zip(found.values(), expected, strict=True)]
    error, size = (torch.cat([each.ravel() for each in parts]).norm() for parts in (errors, expected))
    assert error < 1e-2 * size


@pytest.mark.parametrize("uses_kernels", [True, False])
@pytest.mark.parametrize(
    ("size", "embedding", "family"),
    [(64, 7, "mobilenet"), ([100, 72], 0, "resnet"), (64, 7, "bottleneck"), (512, 7, "efficientnet")],
)
def test_a_step_has_the_reference_losses_and_gradients(size, embedding, family, uses_kernels, tmp_path, request):
    if not uses_kernels:
        request.getfixturevalue("plain_tensors")
    model, embeddings, photographs = random_model("v2", size, embedding)
    network = random_network(family)
    trainer = trainer_for("v2", size, embeddings, photographs, network, model._checkpoint)
    trainer.save_state(tmp_path / "state", {})
    state = load_file(tmp_path / "state")
    inputs = trainer.next_inputs()
    of_discriminators, of_generator = trainer.gradients()
    metrics = trainer.take_metrics()

    weights = under(state, "network0.")
    captions = standardised(embeddings[inputs["captions"]], weights) if embedding else None
    generator = reference.Generator(
        model.config, {n: w.detach() if "running" in n else w for n, w in weights.items()}, True
    )
    drawn = generator(captions, inputs["noise"], grid_of(model), inputs.get("corners", ()))
    own_loss, generator_loss = 0, (1 - 0.7 * 0.5) * generator.divergence  # the handicap starts at a half
    for view, stage in enumerate(range(min(1, len(drawn) - 1), len(drawn))):
        name = model.sizes[stage][0]
        height, width = (reference.WINDOW,) * 2 if view else model.sizes[stage]
        factor = 2 ** (len(drawn) - 1 - stage)
        real = reference.real_images(photographs[inputs["images"]], inputs["crops"][view], (height, width), factor)
        fake = drawn[stage][:, :, :height, :width]
        discriminator = reference.Discriminator(under(state, f"network1.{name}."), network, 2 if view else 4)
        shifts = inputs["shifts"][view]
        features = [
            discriminator.features(each, inputs["grain"], shifts[side]) for side, each in enumerate((real, fake))
        ]
        loss, hinge = discriminator.own_loss(*features, captions)
        own_loss += loss
        generator_loss += discriminator.generator_loss(*features, captions) * (0.5 if view else 1)
        if embedding and view == 0:
            generator_loss += (
                150
                * discriminator.handicap[0]
                * torch.nn.functional.adaptive_avg_pool2d(fake - real, 8).square().mean()
            )
        assert np.asarray(of_discriminators.pop(f"{name}.handicap")) == pytest.approx(5 * (hinge - 0.5), rel=1e-4)

    assert metrics["discriminator_loss"] == pytest.approx(own_loss.item(), rel=1e-4)
    assert metrics["generator_loss"] == pytest.approx(generator_loss.item(), rel=1e-4, abs=1e-4)
    assert_gradients(of_discriminators, own_loss, under(state, "network1."))
    assert_gradients(of_generator, generator_loss, weights)
