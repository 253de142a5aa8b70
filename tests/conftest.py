import signal

import pytest
from safetensors.torch import save_file

from frozen_networks import random_network
from pixelrs import _native


@pytest.fixture(autouse=True, scope="session")
def _scratch_folder(tmp_path_factory):
    """Run folders and caches go to a temporary folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("work"))
        patch.setenv("PIXELRS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def stand_in_features(tmp_path_factory):
    """The default features are a tiny random network, in this process and in those that it starts."""
    path = tmp_path_factory.mktemp("features") / "stand-in.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in random_network().state_dict().items()}, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIXELRS_FEATURES", str(path))
        yield path


@pytest.fixture
def plain_tensors():
    """The CPU takes the path that a GPU takes."""
    _native.use_kernels(False)
    yield
    _native.use_kernels(True)


@pytest.fixture
def default_interrupt():
    """A test runner in the background may have inherited an ignored SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
