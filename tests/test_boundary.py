"""What crosses between Python and Rust: memory, options and errors."""

import gc
import inspect
import weakref

import numpy as np
import pytest
import torch

import pixelrs
from pixelrs import _native
from random_pixelcnn import QUIET, random_images, random_pixelcnn, run_options

TRAINERS = [pixelrs.train_pixelcnn, pixelrs.train_autoencoder, pixelrs.train_text_encoder, pixelrs.train_stackgan]


def trainer_on(images):
    options = {"network": {"channels": 4, "layers": 1, "levels": 4}}
    return _native.Trainer("pixelcnn", run=run_options(2), options=options, data={"images": images})


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["array", "tensor"])
def test_a_trainer_owns_its_data_without_a_copy_and_lets_it_go(convert):
    array = np.zeros((2, 3, 3, 1), np.uint8)
    trainer, alive = trainer_on(convert(array)), weakref.ref(array)
    (before,) = trainer.gradients()
    array += 3
    del array
    gc.collect()
    assert alive() is not None
    (after,) = trainer.gradients()
    assert not torch.equal(before["head.bias"], after["head.bias"])
    del trainer
    assert alive() is None


def test_results_outlive_their_model_and_cannot_change_it():
    model = random_pixelcnn()
    images = random_images(model, 2)
    scores = model.log_prob(images)
    for tensor in model._checkpoint.tensors().values():
        tensor.zero_()
    expected = model.log_prob(images).copy()
    del model
    gc.collect()
    np.testing.assert_array_equal(scores, expected)


def test_a_call_leaks_no_tensor():
    net = pixelrs.nn.PixelCNN(1, 4, channels=4, layers=1)
    images = torch.zeros(1, 3, 3, 1, dtype=torch.long)
    result = net.log_prob(images)
    result.backward()
    alive = [weakref.ref(each.untyped_storage()) for each in (images, result, net.head.bias)]
    del net, images, result
    gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_numpy_scalars_are_options_too():
    options = {"levels": np.int64(4), "channels": np.uint8(4), "dropout": np.float32(0.5), "flip": np.True_}
    model = pixelrs.train_pixelcnn(np.zeros((2, 4, 4), np.uint8), layers=1, steps=1, **options, **QUIET)
    assert (model.config["levels"], model.config["channels"], model.config["dropout"]) == (4, 4, 0.5)


def test_a_panic_names_its_place():
    model = random_pixelcnn()
    known = (random_images(model, 2), np.ones((3, 1, 1, 1), bool))
    with pytest.raises(RuntimeError, match=r"expanded size.*in pixelrs, at .*sample"):
        model._native.sample({"count": 2, "seed": 0, "temperature": 1}, known=known)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_shared_options_show_in_each_signature_and_docstring(trainer):
    parameters = inspect.signature(trainer).parameters
    assert (parameters["seed"].default, parameters["minutes"].annotation) == (0, float | None)
    assert "\n    batch_size: Images in one step." in trainer.__doc__
    with pytest.raises(TypeError, match="unexpected keyword argument 'minuts'"):
        trainer("shapes", minuts=1)


def test_printing_a_model_shows_its_layers_and_sizes():
    assert "head: bias [12]" in str(random_pixelcnn()) and "\n" not in repr(random_pixelcnn())
