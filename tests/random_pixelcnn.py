"""Small PixelCNNs with every weight random, built without training, and the inputs and references that suit them."""

import functools
import math

import numpy as np

import pixelrs
from pixelrs import _native
from reference import pixelcnn as reference

ARCHS = ["masked", "single-stack", "gated"]
HEADS = ["softmax", "logistic", "residual"]  # the last is the logistic head with `residual=True`
CONDITIONS = ["none", "classes", "vector", "map", "spatial", "caption"]
CAPTIONS = ["a red circle", "one blue square", "the green star is small", "two yellow triangles"]

# 7 and 10 features do not split evenly into three colours.
SIZES = {"levels": 4, "channels": 7, "layers": 2, "kernel": 3, "dilations": [1, 2], "head_channels": 10, "mixtures": 3}
# For `train_*` calls.
QUIET = {"device": "cpu", "progress": False}


def run_options(batch_size, seed=0):
    return {"seed": seed, "cuda": None, "precision": "fp32", "batch_size": batch_size, "budget": {"steps": 1}}


def arrays_of(checkpoint):
    return {name: tensor.numpy() for name, tensor in checkpoint.tensors().items()}


def randomised(checkpoint):
    """Nothing is left at zero or one, where a mistake could hide."""
    rng = np.random.default_rng(0)

    def draw(name, shape):
        if name.endswith(("running_var", "spread", "norm.weight")):
            return rng.uniform(0.6, 1.4, shape)
        inputs = 4 if len(shape) == 1 or name.endswith(("embedding", "tokens")) else math.prod(shape[:-1])
        return rng.normal(0, max(inputs, 4) ** -0.5, shape)

    arrays = {name: draw(name, array.shape).astype(np.float32) for name, array in sorted(arrays_of(checkpoint).items())}
    return _native.Checkpoint(checkpoint.kind(), checkpoint.config(), arrays)


@functools.cache
def text_encoder():
    data = {"images": np.zeros((4, 38, 38, 3), np.uint8), "conditions": CAPTIONS}
    trainer = _native.Trainer("text-encoder", run=run_options(4), options={"arch": "word-cnn"}, data=data)
    return pixelrs.TextEncoder(trainer.snapshot(), None)


def random_pixelcnn(arch="gated", head="softmax", condition="none", shape=(5, 7, 3), **options):
    """`condition` is one of `CONDITIONS`, where "spatial" is classes with a learned map."""
    if condition == "caption":
        kind = {"kind": "caption", "encoder": text_encoder().config}
    else:
        classes = {"kind": "classes", "labels": [0, 1, 2]}
        kind = {
            "none": {"kind": "none"},
            "classes": classes,
            "spatial": classes,
            "vector": {"kind": "vector", "size": 4},
            "map": {"kind": "map", "channels": 2},
        }[condition]
    options = {"arch": arch, "head": head, "spatial": condition == "spatial", "embedding": 2, **SIZES, **options}
    if head == "residual":
        options |= {"head": "logistic", "residual": True, "embedding": 0}
    trainer = _trainer(options, np.zeros((2, *shape), np.uint8), kind, _conditions(kind, shape, 2), None, 0)
    return pixelrs.PixelCNN(randomised(trainer.snapshot()), None)


def altered(model, arrays=None, **config):
    """A copy with some tensors or configuration replaced."""
    arrays = arrays_of(model._checkpoint) | (arrays or {})
    return type(model)(_native.Checkpoint(model.KIND, model.config | config, arrays), None)


def random_images(model, count):
    levels = model.config["levels"]
    return np.random.default_rng(1).integers(levels, size=(count, *model.shape), dtype="u1" if levels <= 256 else "i4")


def random_conditions(model, count):
    """Neighbours differ."""
    return _conditions(model.config["condition"], model.shape, count)


def rows(conditions, index):
    return None if conditions is None else conditions[index]


def trainer_from(model, images, conditions, seed=0, **options):
    """An fp32 trainer whose batch is all of `images`."""
    return _trainer(options, images, model.config["condition"], conditions, model._checkpoint, seed)


def reference_for(model, conditions, training=False):
    """The plain-PyTorch twin of `model`, and `conditions` as it takes them."""
    arrays = arrays_of(model._checkpoint)
    if isinstance(conditions, list):
        config = model.config["condition"]["encoder"]
        stored = _native.Checkpoint(pixelrs.TextEncoder.KIND, config, reference.under(arrays, "condition.text."))
        conditions = pixelrs.TextEncoder(stored, None).encode(conditions)
    return reference.PixelCNN(model.config, reference.as_weights(arrays), training), conditions


def assert_same_gradients(gradients, weights):
    """Each trained tensor has a gradient, equal to the reference's to fp32 rounding."""
    expected = {name: weight.grad.numpy() for name, weight in weights.items() if weight.requires_grad}
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        tolerance = 1e-4 * np.abs(gradient).max() + 1e-7
        np.testing.assert_allclose(np.asarray(gradients[name]), gradient, rtol=0, atol=tolerance, err_msg=name)


def _conditions(kind, shape, count):
    rng = np.random.default_rng(2)
    match kind["kind"]:
        case "classes":
            return np.arange(count) % len(kind["labels"])
        case "vector":
            return rng.normal(size=(count, kind["size"])).astype(np.float32)
        case "map":
            return rng.normal(size=(count, *shape[:2], kind["channels"])).astype(np.float32)
        case "caption":
            return [CAPTIONS[k % len(CAPTIONS)] for k in range(count)]
    return None


def _trainer(options, images, kind, conditions, start, seed):
    network = {name: value for name, value in options.items() if name != "flip"}
    options = {"network": network, "flip": options.get("flip"), "condition": kind}
    data = {"images": images, "conditions": conditions}
    return _native.Trainer("pixelcnn", run=run_options(len(images), seed), options=options, data=data, start=start)
