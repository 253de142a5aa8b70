"""`sample` and `complete` draw from the model's own distributions, repeatably."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pixelrs
from pixelrs import _native
from random_pixelcnn import (
    ARCHS,
    CONDITIONS,
    HEADS,
    altered,
    random_conditions,
    random_images,
    random_pixelcnn,
    reference_for,
    rows,
)


def probabilities_of(model, images, conditions):
    """`[N,H,W,C,levels]`, from one full forward pass of the reference."""
    twin, given = reference_for(model, conditions)
    return twin.distributions(images, given).exp().detach().numpy()


def assert_drawn_from(probabilities, images, seed, drawn=True):
    """Where `drawn`, each value's noise lies in that value's step of the CDF."""
    values = np.asarray(images).astype(int)[..., None]
    noise = np.asarray(_native.PixelCnn.noise(seed, len(images), images.shape[1:]))
    probabilities = probabilities / probabilities.sum(4, keepdims=True)
    upper, step = (np.take_along_axis(each, values, 4)[..., 0] for each in (probabilities.cumsum(4), probabilities))
    is_selected = (upper - step - 2e-5 <= noise) & (noise <= upper + 2e-5) & (step > 0)
    assert np.argwhere(~is_selected & drawn).tolist() == []


def assert_samples_exactly(model, count=5):
    conditions = random_conditions(model, count)
    for backend in ("native", "tensor"):
        images = model.sample(count, conditions, seed=3, backend=backend)
        assert images.shape == (count, *model.shape)
        assert_drawn_from(probabilities_of(model, images, conditions), images, 3)


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_the_sampler_agrees_with_a_full_pass_straight_after_load(arch, head, condition, tmp_path):
    random_pixelcnn(arch, head, condition, levels=20).save(tmp_path / "model.safetensors")
    assert_samples_exactly(pixelrs.load(tmp_path / "model.safetensors", device="cpu"))


@pytest.mark.parametrize("size", [(7, 7), (5, 9), (9, 5), (1, 8), (8, 1), (1, 1)])
@pytest.mark.parametrize("arch", ARCHS)
def test_the_sampler_agrees_at_odd_sizes(arch, size):
    assert_samples_exactly(random_pixelcnn(arch, condition="spatial", shape=(*size, 1)))


OPTIONS = {
    "8-bit softmax": {"levels": 256},
    "8-bit logistic": {"levels": 256, "head": "logistic", "mixtures": 10},
    "binary logistic": {"levels": 2, "head": "logistic"},
    "tokens": {"levels": 1000, "shape": (4, 5, 1)},
    "bare": {"embedding": 0, "head_channels": 0, "kernel": 7, "dilations": [1]},
    "taller than the cache": {"shape": (24, 6, 1), "channels": 40, "layers": 3, "dilations": [1, 2, 4]},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("arch", ARCHS)
def test_the_sampler_agrees_with_other_options(arch, options):
    assert_samples_exactly(random_pixelcnn(arch, **options), count=2)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    arch=st.sampled_from(ARCHS),
    head=st.sampled_from(HEADS),
    condition=st.sampled_from(CONDITIONS),
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4)),
    levels=st.integers(2, 40),
    channels=st.integers(4, 35),
    kernel=st.sampled_from([3, 5]),
    dilations=st.lists(st.integers(1, 5), min_size=1, max_size=2),
    count=st.integers(1, 18),
)
def test_the_sampler_agrees_at_any_size(count, **options):
    assert_samples_exactly(random_pixelcnn(**options), count)


def test_the_noise_is_uniform_and_differs_between_images():
    noise = np.asarray(_native.PixelCnn.noise(0, 8, (32, 32, 3))).reshape(8, -1)
    assert noise.min() > 0 and noise.max() < 1
    np.testing.assert_allclose(np.sort(noise, None), np.linspace(0, 1, noise.size), atol=0.02)
    np.testing.assert_allclose(np.corrcoef(noise), np.eye(8), atol=0.1)


@pytest.mark.parametrize(("temperature", "top_k"), [(0.4, None), (2.5, None), (1, 3), (0.7, 5), (1, 1000)])
@pytest.mark.parametrize("head", HEADS)
def test_temperature_and_top_k_reshape_each_distribution(head, temperature, top_k):
    model = random_pixelcnn(head=head, levels=20)
    images = model.sample(4, temperature=temperature, top_k=top_k, seed=3)
    probabilities = probabilities_of(model, images, None)
    ranks = (-probabilities).argsort(4).argsort(4)
    assert_drawn_from(probabilities ** (1 / temperature) * (ranks < (top_k or 20)), images, 3)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"temperature": 1e-5}])
@pytest.mark.parametrize("head", HEADS)
def test_greedy_sampling_takes_the_likeliest_value(head, options):
    model = random_pixelcnn(head=head, levels=20)
    images = np.asarray(model.sample(2, seed=0, **options))
    probabilities = probabilities_of(model, images, None)
    taken = np.take_along_axis(probabilities, images[..., None], 4)[..., 0]
    np.testing.assert_allclose(taken, probabilities.max(4), rtol=2e-4)


@pytest.fixture
def restored_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize(("arch", "head"), [("gated", "softmax"), ("masked", "logistic"), ("single-stack", "softmax")])
def test_an_image_depends_on_neither_batch_nor_threads_nor_neighbours(arch, head, condition, restored_threads):
    # With this many levels, the last bit of a logit is enough to change some draw.
    model = random_pixelcnn(arch, head, condition, (4, 5, 1), levels=4096)
    conditions = random_conditions(model, 37)
    many = np.asarray(model.sample(37, conditions, seed=5))
    for count, threads in [(1, 1), (2, 3), (9, 2), (37, 3)]:
        torch.set_num_threads(threads)
        np.testing.assert_array_equal(model.sample(count, rows(conditions, slice(count)), seed=5), many[:count])
    torch.set_num_threads(1)
    np.testing.assert_array_equal(model.sample(9, rows(conditions, 7), seed=5)[7], many[7])


def test_thousands_of_images_each_get_their_own_noise_and_condition():
    assert_samples_exactly(random_pixelcnn(condition="vector", shape=(2, 2, 1)), count=2500)


def test_only_the_same_seed_repeats_an_image():
    model = random_pixelcnn()
    torch.manual_seed(0)
    state = torch.get_rng_state()
    drawn = [model.sample(1, seed=seed)[0].tobytes() for seed in (0, 0, 1, 2**32, 2**64 - 1, None, None)]
    assert drawn[0] == drawn[1]
    assert len(set(drawn)) == 6
    assert torch.equal(torch.get_rng_state(), state)


def test_n_and_the_labels_have_defaults():
    model = random_pixelcnn(condition="classes")
    np.testing.assert_array_equal(model.sample(seed=0), model.sample(3, [0, 1, 2], seed=0))
    np.testing.assert_array_equal(model.sample(5, seed=0), model.sample(condition=[0, 1, 2, 0, 1], seed=0))
    assert len(model.sample(condition=2)) == len(random_pixelcnn().sample()) == 1


@pytest.mark.parametrize("mask_shape", [(5, 7), (4, 5, 7), (4, 5, 7, 3), (1, 5, 7, 3)])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("arch", ARCHS)
def test_completion_keeps_known_values_and_draws_the_rest_given_them(arch, head, mask_shape):
    model = random_pixelcnn(arch, head, "classes", levels=20)
    images, labels = random_images(model, 4), random_conditions(model, 4)
    known = np.random.default_rng(0).random(mask_shape) < 0.5
    completed = model.complete(images, known, labels, seed=3)
    known = np.broadcast_to(known if known.ndim == 4 else known[..., None], images.shape)
    np.testing.assert_array_equal(np.asarray(completed)[known], images[known])
    assert_drawn_from(probabilities_of(model, completed, labels), completed, 3, drawn=~known)


def test_completion_with_all_or_nothing_known():
    model = random_pixelcnn()
    images, everything = random_images(model, 3), np.ones((5, 7), bool)
    np.testing.assert_array_equal(model.complete(images, everything), images)
    np.testing.assert_array_equal(model.complete(images, ~everything, seed=1), model.sample(3, seed=1))
    np.testing.assert_array_equal(images, random_images(model, 3))


def test_python_threads_can_share_a_model():
    def work(model, seed):
        images = model.sample(3, seed=seed)
        return np.append(images, model.log_prob(images, 1))

    alone, common = (random_pixelcnn(condition="classes") for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, [common] * 12, range(12)))
    np.testing.assert_allclose(results, [work(alone, seed) for seed in range(12)], rtol=1e-6)


LONG_SAMPLE = """
import signal, sys, pixelrs
signal.signal(signal.SIGINT, signal.default_int_handler)
model = pixelrs.load(sys.argv[1], device="cpu")
try:
    model.sample(1)
except KeyboardInterrupt:
    print("interrupted", model.receptive_field().shape)
"""


def test_a_long_sample_shows_progress_and_ctrl_c_stops_it_within_an_image(tmp_path):
    # One image takes minutes, so the child ends in time only if it stops part of the way through.
    model = altered(random_pixelcnn(shape=(1, 1, 1), channels=128, layers=10), height=1024, width=1024)
    model.save(tmp_path / "slow.safetensors")
    command = [sys.executable, "-c", LONG_SAMPLE, tmp_path / "slow.safetensors"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            assert pool.submit(lambda: has_progress(child.stderr)).result(timeout=120)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[0] == b"interrupted (1, 1024, 1024, 3)\n"
        finally:
            child.kill()


def has_progress(stream):
    """Reads until a bar appears. A bar ends no line."""
    seen = b""
    while b"sampling:" not in seen and (more := stream.read1()):
        seen += more
    return b"sampling:" in seen
