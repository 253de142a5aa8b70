"""`load_official`, on small reference generators that have the official releases' keys."""

import os

import numpy as np
import pytest
import torch

import pixelrs
from pixelrs.stackgan.state_dicts import read_state_dict
from reference import stackgan as reference
from reference.stackgan import tiny_config


def v1(size):
    return tiny_config("v1", size, condition_activation="relu", widths=[48, 24, 12, 6, 3], later_width=6, residuals=3)


def v2(size, **changes):
    return tiny_config("v2", size, widths=[128, 64, 32, 16, 8], **changes)


RELEASES = {
    "stage-1": v1(64),
    "stage-2": v1(256),
    **{f"v2 at {size}": v2(size) for size in (64, 128, 256)},
    **{f"v2 at {size}, no captions": v2(size, embedding=None, condition=6) for size in (64, 256)},
}


@pytest.fixture
def state():
    return reference.random_generator(v2(128)).state_dict()


@pytest.mark.parametrize("config", RELEASES.values(), ids=RELEASES)
def test_a_converted_generator_draws_the_same_images(config):
    generator = reference.random_generator(config)
    model = pixelrs.load_official(generator.state_dict(), device="cpu")
    given = torch.randn(2, 7) if "size" in config["text"] else None
    assert all(model.config[key] == config[key] for key in ("arch", "size", "text", "noise", "widths"))
    for stage, expected in enumerate(reference.sample(generator, config, given, 2, seed=1)):
        images = model.sample(given, n=2 if given is None else 1, seed=1, stage=stage, precision="fp32")
        assert np.abs(np.asarray(images) - expected).max() < 0.5 + 2e-3


def test_an_old_data_parallel_file_loads_and_saves_as_a_native_one(state, tmp_path):
    old = {f"module.{key}": value for key, value in state.items() if "num_batches_tracked" not in key}
    torch.save(old, tmp_path / "netG.pth", _use_new_zipfile_serialization=False)
    pixelrs.load_official(tmp_path / "netG.pth", device="cpu").save(tmp_path / "native.safetensors")
    models = pixelrs.load(tmp_path / "native.safetensors", device="cpu"), pixelrs.load_official(state, device="cpu")
    np.testing.assert_array_equal(*(model.sample(np.ones(7), seed=0) for model in models))


def test_an_old_file_keeps_its_views_and_types_and_runs_nothing(tmp_path):
    path = tmp_path / "old.pth"
    whole = torch.arange(24.0).view(4, 6)
    state = {
        "part": whole[1:, ::2].T,
        "whole": torch.nn.Parameter(whole),
        "count": torch.tensor(7),
        "half": whole.half(),
    }
    torch.save(state, path, _use_new_zipfile_serialization=False)
    saved = path.read_bytes()
    # As from a GPU, and with the function of PyTorch 0.3.
    older = saved.replace(b"torch\nFloatStorage", b"torch.cuda\nFloatStorage").replace(b"_tensor_v2", b"_tensor")
    for content in (saved, older):
        path.write_bytes(content)
        torch.testing.assert_close(read_state_dict(path), state, rtol=0, atol=0)
    for length in range(0, len(saved), 13):
        path.write_bytes(saved[:length])
        with pytest.raises(ValueError, match="it is damaged"):
            read_state_dict(path)

    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for bad in (Command(), torch.ones(1).expand(10**12)):
        torch.save({"weight": bad}, path, _use_new_zipfile_serialization=False)
        with pytest.raises(ValueError, match="more than tensors"):
            read_state_dict(path)
    assert not (tmp_path / "made").exists()


def test_the_model_shares_nothing_with_the_state_dictionary(state):
    keys, (first, second) = list(state), (pixelrs.load_official(state, device="cpu") for _ in range(2))
    before = first.sample(np.ones(7), seed=0)
    assert list(state) == keys
    for tensor in state.values():
        tensor.zero_()
    np.testing.assert_array_equal(second.sample(np.ones(7), seed=0), before)


@pytest.mark.parametrize("config", [v1(256), v2(256)], ids=["v1", "v2"])
def test_each_missing_or_misshapen_tensor_is_an_error(config):
    whole = reference.random_generator(config).state_dict()
    for key in [key for key in whole if not key.endswith(("num_batches_tracked", "running_mean"))]:
        with pytest.raises(ValueError, match=f"has no '{key}'"):
            pixelrs.load_official({other: whole[other] for other in whole if other != key})
        with pytest.raises(ValueError, match=f"'{key}' has shape"):
            pixelrs.load_official(whole | {key: whole[key][..., None]})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("h_net4.jointConv.0.weight", torch.ones(1), "keys that the generator does not.*h_net4"),
        ("ca_net.fc.bias", torch.full([20], torch.nan), "'ca_net.fc.bias' holds NaN"),
        ("ca_net.fc.weight", torch.ones(3), "should be a matrix"),
        ("ca_net.fc.bias", "zeros", "is a str, not a tensor"),
    ],
)
def test_a_bad_entry_is_named(state, key, value, message):
    with pytest.raises(ValueError, match=message):
        pixelrs.load_official(state | {key: value})


def test_what_is_no_generator_is_refused(state, tmp_path):
    with pytest.raises(ValueError, match=r"no generator of .*encode_img"):
        pixelrs.load_official({"encode_img.0.weight": torch.ones(4, 3, 4, 4)})
    with pytest.raises(TypeError, match="state_dict"):
        pixelrs.load_official(torch.nn.Linear(1, 1))
    with pytest.raises(FileNotFoundError, match=r"absent\.pth"):
        pixelrs.load_official(tmp_path / "absent.pth")
    for stored, message in ((torch.nn.Linear(1, 1), "more than tensors"), (torch.ones(1), "not a state dictionary")):
        torch.save(stored, tmp_path / "other.pth")
        with pytest.raises(ValueError, match=message):
            pixelrs.load_official(tmp_path / "other.pth")
    torch.save(state, tmp_path / "cut.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "cut.pth").read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"cut\.pth: it is damaged"):
        pixelrs.load_official(tmp_path / "cut.pth")
