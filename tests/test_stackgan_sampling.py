"""Seeds, stages, interpolation, memory and bad input, on generators with random weights."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pixelrs
from pixelrs import _native
from reference import stackgan as reference
from reference.stackgan import tiny_config

EMBEDDINGS = np.random.default_rng(0).normal(size=(40, 7)).astype(np.float32)


def random_model(arch, size, *, has_z=True, **changes):
    config = tiny_config(arch, size, **changes)
    generator = reference.random_generator(config)
    if not has_z:
        generator.fc[0].weight.data[:, : config["noise"]] = 0
    return reference.native_model(config, generator)


def draw(model, *arguments, **options):
    return np.asarray(model.sample(*arguments, precision="fp32", **options)).astype(int)


@pytest.fixture(scope="module", params=["v1", "v2"])
def model(request):
    return random_model(request.param, 128)


def test_the_seed_alone_fixes_the_images(model):
    first, state = draw(model, EMBEDDINGS[:2], seed=1), torch.manual_seed(9).get_state()
    np.testing.assert_array_equal(draw(model, EMBEDDINGS[:2], seed=1), first)
    assert not np.array_equal(draw(model, EMBEDDINGS[:2], seed=2), first)
    assert not np.array_equal(draw(model, EMBEDDINGS[:2]), draw(model, EMBEDDINGS[:2]))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("augment", [True, False])
def test_the_seed_fixes_the_conditioning_noise_which_augment_switches(augment):
    model = random_model("v1", 64, has_z=False, augment=augment)
    first, again, other = (draw(model, EMBEDDINGS[0], seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(again, first)
    assert np.array_equal(other, first) != augment


def test_an_image_does_not_depend_on_its_batch_or_its_neighbours(model):
    nine = draw(model, EMBEDDINGS[:9], seed=3)
    assert np.abs(draw(model, EMBEDDINGS[0], seed=3)[0] - nine[0]).max() <= 1
    others = draw(model, EMBEDDINGS[[*range(10, 18), 8, 20, 21]], seed=3)
    assert np.abs(others[8] - nine[8]).max() <= 1 < np.abs(others[7] - nine[7]).max()


def test_each_caption_gets_n_consecutive_and_different_images(model):
    images = draw(model, EMBEDDINGS[:2], n=5, seed=0)
    np.testing.assert_array_equal(images, draw(model, EMBEDDINGS[:2].repeat(5, axis=0), seed=0))
    assert len(np.unique(images.reshape(10, -1)[:, :3000], axis=0)) == 10


@pytest.mark.parametrize(("arch", "sizes"), [("v1", [64]), ("v1", [64, 256]), ("v2", [64, 128, 256])])
def test_stages_count_from_either_end(arch, sizes):
    model = random_model(arch, sizes[-1])
    shapes = [model.sample(EMBEDDINGS[0], stage=stage).shape for stage in range(-len(sizes), len(sizes))]
    assert shapes == [(1, size, size, 3) for size in sizes * 2]
    for stage in (len(sizes), -len(sizes) - 1):
        with pytest.raises(ValueError, match="stage"):
            model.sample(EMBEDDINGS[0], stage=stage)


def test_interpolation_walks_the_line_between_embeddings_with_one_noise(model):
    first, second = EMBEDDINGS[:2]
    images = np.asarray(model.interpolate(first, second, steps=3, seed=4)).astype(int)
    for image, embedding in zip(images, (first, (first + second) / 2, second), strict=True):
        assert np.abs(image - np.asarray(model.sample(embedding, seed=4))[0]).mean() < 0.2
    assert np.abs(images[0] - images[2]).mean() > 1


def test_tensors_and_arrays_of_any_float_type_and_layout_are_embeddings(model):
    expected = draw(model, EMBEDDINGS[:2], seed=0)
    for given in (torch.tensor(EMBEDDINGS[:2], requires_grad=True), np.asfortranarray(EMBEDDINGS[:2], np.float64)):
        np.testing.assert_array_equal(draw(model, given, seed=0), expected)


@pytest.mark.parametrize(
    ("caption", "options", "error", "message"),
    [
        ("a bird", {}, ValueError, r"no text encoder.*\[N,7\]"),
        (None, {}, ValueError, r"\[N,7\]"),
        (np.ones(8), {}, ValueError, r"\[1, 8\].*\[N, 7\]"),
        (np.ones((2, 3, 7)), {}, ValueError, r"\[2, 3, 7\]"),
        (np.ones((0, 7)), {}, ValueError, "empty"),
        (np.full(7, np.nan), {}, ValueError, "NaN"),
        (np.ones(7), {"n": 0}, ValueError, "n must be at least 1"),
        (np.ones(7), {"n": 10**12}, ValueError, "number of images"),
        (np.ones(7), {"n": 1.5}, TypeError, "n must be an integer"),
        (np.ones(7), {"seed": -1}, ValueError, "seed"),
        (np.ones(7), {"noise": np.ones((2, 5))}, ValueError, r"noise must have shape \[2, 16\]"),
        (np.ones((3, 7)), {"noise": np.ones((2, 16))}, ValueError, r"noise must have shape \[3, 16\]"),
        (np.ones(7), {"noise": np.full(16, np.inf)}, ValueError, "noise holds NaN or infinity"),
        (np.ones(7), {"noise": np.ones(16), "seed": 0}, ValueError, "not both"),
        (np.ones(7), {"truncation": -1}, ValueError, "truncation"),
        (np.ones(7), {"precision": "fp8"}, ValueError, "precision"),
    ],
)
def test_bad_input_is_named(caption, options, error, message):
    with pytest.raises(error, match=message):
        random_model("v1", 64).sample(caption, **options)


def test_other_calls_name_their_bad_input():
    model, plain = random_model("v1", 64), random_model("v2", 64, embedding=None)
    with pytest.raises(ValueError, match="one caption for each end"):
        model.interpolate(EMBEDDINGS[:2], EMBEDDINGS[2:4])
    with pytest.raises(ValueError, match="steps must be at least 2"):
        model.interpolate(*EMBEDDINGS[:2], steps=1)
    with pytest.raises(ValueError, match="without captions"):
        plain.sample("a bird")
    with pytest.raises(ValueError, match="trained with captions"):
        plain.interpolate(None, None)
    with pytest.raises(TypeError, match="model must be a StackGAN"):
        pixelrs.sample_stackgan("a bird", model=3)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's peak of resident memory")
def test_memory_beyond_the_output_is_flat_from_100_to_1000_captions(tmp_path):
    """In one batch, the last layer's input alone would take 32 times the output's bytes."""
    random_model("v1", 64, widths=[8, 8, 8, 8, 24]).save(tmp_path / "model.safetensors")
    script = """
import re, sys, numpy, pixelrs
model = pixelrs.load(sys.argv[1], device="cpu")
for count in (100, 100, 1000):
    model.sample(numpy.ones((count, 7)), precision="fp32", progress=False)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.safetensors"])
    _, few, many = (1024 * int(line) for line in printed.split())
    assert many - few < 1000 * 64 * 64 * 3 + (50 << 20)


def test_given_noise_takes_the_place_of_a_seed(model):
    noise = np.asarray(_native.StackGan.noise(3, 4, model.noise_size))
    np.testing.assert_array_equal(draw(model, EMBEDDINGS[0], noise=noise), draw(model, EMBEDDINGS[0], n=4, seed=3))
    np.testing.assert_array_equal(draw(model, EMBEDDINGS[:4], noise=noise), draw(model, EMBEDDINGS[:4], seed=3))
    shared = draw(model, EMBEDDINGS[:2], n=4, noise=torch.tensor(noise).double())
    assert np.abs(shared[4:] - draw(model, EMBEDDINGS[1], noise=noise)).max() <= 1


def test_truncation_scales_all_the_noise(model):
    noise = np.asarray(_native.StackGan.noise(3, 2, model.noise_size))
    halved = draw(model, EMBEDDINGS[0], n=2, seed=3, truncation=0.5)
    np.testing.assert_array_equal(halved, draw(model, EMBEDDINGS[0], noise=noise / 2))
    assert not np.array_equal(*halved)
    assert np.ptp(draw(model, EMBEDDINGS[0], n=3, truncation=0), axis=0).max() <= 1


@pytest.mark.parametrize("caption", [EMBEDDINGS[0], None])
def test_a_walk_joins_the_images_of_two_seeds_in_small_steps(caption):
    model = random_model("v2", 64, embedding=None if caption is None else 7)
    walk = np.asarray(model.interpolate(caption, seeds=(4, 5), steps=9), float)
    for frame, seed in ((0, 4), (-1, 5)):
        assert np.abs(walk[frame] - np.asarray(model.sample(caption, seed=seed))[0]).mean() < 0.2
    strides = np.abs(np.diff(walk, axis=0)).mean(axis=(1, 2, 3))
    assert strides.min() > 0 and strides.max() < 0.5 * np.abs(walk[0] - walk[-1]).mean()


def test_stages_lie_side_by_side_at_the_last_size(model):
    stages = model.stages(EMBEDDINGS[:2], n=2, seed=1)
    sketches, images = (np.asarray(model.sample(EMBEDDINGS[:2], n=2, seed=1, stage=stage)) for stage in (0, 1))
    np.testing.assert_array_equal(stages[::2], sketches.repeat(2, axis=1).repeat(2, axis=2))
    np.testing.assert_array_equal(stages[1::2], images)
    assert stages.grid().size == (2 * 130 - 2, 4 * 130 - 2)


@pytest.mark.parametrize("augment", [True, False])
def test_condition_gives_the_distribution_that_conditioning_augmentation_draws_from(augment):
    config = tiny_config("v2", 64, augment=augment)
    generator = reference.random_generator(config)
    mean, deviation = reference.native_model(config, generator).condition(EMBEDDINGS[:3])
    with torch.no_grad():
        generator.ca_net(torch.tensor(EMBEDDINGS[:3]), 0.0)
    np.testing.assert_allclose(mean, generator.ca_net.drawn_from.mean, atol=1e-6)
    np.testing.assert_allclose(deviation, generator.ca_net.drawn_from.stddev * augment, atol=1e-6)
