"""The auto-encoder, with its PixelCNN and MSE decoders."""

import math

import numpy as np
import pytest

import pixelrs
from pixelrs import _native
from random_pixelcnn import QUIET, SIZES, arrays_of, assert_same_gradients, randomised, run_options
from reference import pixelcnn as reference

DECODERS = ["pixelcnn", "mse"]
# Four patterns of 8 levels. An image is one of them, with 0 or 1 added to each value.
PATTERNS = 2 * np.random.default_rng(0).integers(4, size=(4, 4, 5, 1))


def patterned(count, seed):
    return PATTERNS[np.arange(count) % 4] + np.random.default_rng(seed).integers(2, size=(count, 4, 5, 1))


def nearest_pattern(images):
    return np.abs(np.asarray(images)[:, None] - (PATTERNS + 0.5)).sum((2, 3, 4)).argmin(1)


@pytest.fixture(scope="module")
def trained():
    options = {"latent": 3, "levels": 8, "channels": 12, "layers": 2, "steps": 200, "batch_size": 8, **QUIET}
    return {decoder: pixelrs.train_autoencoder(patterned(256, 0), decoder=decoder, **options) for decoder in DECODERS}


@pytest.mark.parametrize("shape", [(5, 7, 3), (19, 10, 1), (1, 8, 1)])
@pytest.mark.parametrize(
    ("decoder", "options"),
    [
        ("mse", {}),
        ("pixelcnn", {"arch": "gated", "spatial": True}),
        ("pixelcnn", {"arch": "masked", "head": "logistic"}),
        ("pixelcnn", {"arch": "single-stack"}),
    ],
)
def test_codes_loss_and_gradients_match_pytorch(decoder, options, shape):
    images = np.random.default_rng(0).integers(SIZES["levels"], size=(3, *shape), dtype=np.uint8)

    def trainer_from(start):
        given = {"network": SIZES | {"spatial": False} | options, "decoder": decoder, "latent": 5}
        return _native.Trainer("autoencoder", run=run_options(3), options=given, data={"images": images}, start=start)

    model = pixelrs.Autoencoder(randomised(trainer_from(None).snapshot()), None)
    twin = reference.Autoencoder(model.config, reference.as_weights(arrays_of(model._checkpoint)))
    np.testing.assert_allclose(model.encode(images), twin.encode(images).detach(), atol=1e-6)

    loss, trainer = twin.loss(images), trainer_from(model._checkpoint)
    loss.backward()
    assert_same_gradients(trainer.gradients()[0], twin.weights)
    expected = {"mse": loss.item() / 4} if decoder == "mse" else {"bits_per_dim": loss.item() / math.log(2)}
    assert trainer.take_metrics() == pytest.approx(expected, rel=1e-5)


def test_the_mse_decoder_rounds_to_the_nearest_level(trained):
    model, images = trained["mse"], patterned(8, 1)
    twin = reference.Autoencoder(model.config, reference.as_weights(arrays_of(model._checkpoint)))
    exact = ((twin.decode(twin.encode(images)).detach().permute(0, 2, 3, 1) + 1) * 3.5).clamp(0, 7)
    drawn = np.asarray(model.reconstruct(images))
    np.testing.assert_allclose(drawn, exact, atol=0.501)
    assert model.evaluate(images) == pytest.approx({"mse": np.square((drawn - images) / 7).mean()})


@pytest.mark.parametrize("decoder", DECODERS)
def test_reconstructions_are_of_their_own_input_and_consecutive(trained, decoder):
    drawn = trained[decoder].reconstruct(patterned(8, 1), n=5, seed=0)
    assert drawn.shape == (40, 4, 5, 1)
    assert (nearest_pattern(drawn) == np.arange(8).repeat(5) % 4).mean() > 0.9
    distinct = len({image.tobytes() for image in drawn[:5]})
    assert distinct == 1 if decoder == "mse" else distinct > 1


def test_the_pixelcnn_decoder_uses_the_code(trained):
    model, images = trained["pixelcnn"], patterned(32, 1)
    codes = model.encode(images)
    own, wrong = (model.decoder.bits_per_dim(images, each) for each in (codes, np.roll(codes, 1, axis=0)))
    assert own + 0.3 < wrong
    assert model.evaluate(images) == {"bits_per_dim": own}


@pytest.mark.parametrize("decoder", DECODERS)
def test_results_depend_on_neither_the_batch_nor_a_reload(trained, decoder, tmp_path):
    model, images = trained[decoder], patterned(9, 1)
    model.save(tmp_path / "model.safetensors")
    loaded = pixelrs.load(tmp_path / "model.safetensors", device="cpu")
    codes = model.encode(images)
    assert (codes.shape, codes.dtype) == ((9, 3), np.float32)
    np.testing.assert_array_equal(loaded.encode(images[4:5]), codes[4:5])
    np.testing.assert_array_equal(loaded.reconstruct(images[:2], seed=1), model.reconstruct(images, seed=1)[:2])


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (patterned(2, 0)[:, :3], {}, r"\[N, 4, 5, 1\]"),
        (patterned(2, 0) + 8, {}, "levels=8"),
        (patterned(2, 0), {"n": 0}, "n must be at least 1"),
    ],
)
def test_bad_inputs_are_named(trained, decoder, images, options, message):
    with pytest.raises(ValueError, match=message):
        trained[decoder].reconstruct(images, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"latent": 0}, "latent"), ({"decoder": "vae"}, "decoder.*'mse'"), ({"levels": 512}, "tokens")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        pixelrs.train_autoencoder(patterned(4, 0), steps=1, **options, **QUIET)
