"""Where the frozen network's weights come from, and training without them."""

import json
import warnings

import huggingface_hub
import numpy as np
import pytest
import timm
import torch

import pixelrs
from frozen_networks import random_network
from pixelrs.stackgan import features

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), np.uint8)


def train(**options):
    return pixelrs.train_stackgan(
        IMAGES, ["red", "blue"] * 2, size=64, steps=3, device="cpu", progress=False, **options
    )


def recorded(folder):
    return json.loads((folder / "config.json").read_text())["features"]


@pytest.fixture
def hub(monkeypatch, stand_in_features):
    """A hub with an empty cache, which notes what it is asked for and serves the stand-in while it is online."""

    class Hub:
        is_online = True

        def __init__(self):
            self.asked = []

        def download(self, repository, file):
            self.asked.append(repository)
            if not self.is_online:
                raise huggingface_hub.errors.LocalEntryNotFoundError("No connection. More advice")
            return str(stand_in_features)

    hub = Hub()
    monkeypatch.delenv("PIXELRS_FEATURES")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    return hub


def test_the_default_comes_from_the_hub_and_sampling_never_needs_it(hub, tmp_path):
    train(out=tmp_path)
    assert hub.asked == [f"timm/{recorded(tmp_path)}"] == ["timm/efficientnet_lite0.ra_in1k"]
    pixelrs.load(tmp_path).sample("red")
    assert len(hub.asked) == 1


def test_offline_it_says_so_once_and_the_run_stays_without_features(hub, tmp_path):
    hub.is_online = False
    with pytest.warns(UserWarning, match=r"cannot get the features.*No connection.*trains without") as said:
        model = train(out=tmp_path)
    assert len(said) == 1 and recorded(tmp_path) is False
    np.testing.assert_equal(model._arrays(), train(features=False)._arrays())
    hub.is_online = True
    with warnings.catch_warnings(action="error"):
        assert train(out=tmp_path).history == model.history
    assert len(hub.asked) == 1


def test_features_that_were_asked_for_or_begun_with_are_never_dropped(hub, tmp_path):
    train(out=tmp_path)
    hub.is_online = False
    for options in ({"out": tmp_path}, {"features": "resnet18.a1_in1k"}):
        with pytest.raises(OSError, match="cannot get the features"):
            train(**options)


def test_a_path_may_be_a_state_dictionary_and_is_never_sent_to_the_hub(hub, tmp_path):
    torch.save(random_network("resnet").state_dict(), tmp_path / "net.pth")
    assert "handicap" in train(features=tmp_path / "net.pth").history[-1]
    for mistyped in (tmp_path / "absent.pth", "absent.safetensors", "models/resnet18.a1_in1k", "resnet18"):
        with pytest.raises(FileNotFoundError, match="no file, nor a timm name"):
            train(features=mistyped)
    assert not hub.asked


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_vit", "test_resnet"])
def test_another_kind_of_network_is_refused_before_training(name, tmp_path):
    torch.save(timm.create_model(name).state_dict(), tmp_path / "net.pth")
    with pytest.raises(ValueError, match="must be a ResNet, MobileNetV2 or EfficientNet-Lite"):
        train(features=tmp_path / "net.pth", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_real_weights_teach_shape_and_colour():
    try:
        features.open_features(features.DEFAULT)
    except OSError as error:
        pytest.skip(str(error))
    model = pixelrs.train_stackgan(
        "shapes", size=64, steps=900, features=features.DEFAULT, device="cpu", progress=False
    )
    square, triangle = (
        np.asarray(model.sample(f"a large green {name}", n=16, seed=0)) for name in ("square", "triangle")
    )
    assert square.mean(axis=(0, 1, 2)).argmax() == triangle.mean(axis=(0, 1, 2)).argmax() == 1

    def widening(images):
        """How far the mass lies below the middle of the rows that the shape fills: a sixth for a triangle."""
        widths = (images[..., 1] > 110).sum(axis=2)
        rows = [each[each > 0] for each in widths]
        return np.mean([np.average(np.linspace(-0.5, 0.5, len(each)), weights=each) for each in rows])

    assert widening(triangle) > widening(square) + 0.05
