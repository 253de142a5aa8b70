import pytest


@pytest.fixture(autouse=True, scope="session")
def _scratch_folder(tmp_path_factory):
    """Run folders and caches go to a temporary folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("work"))
        patch.setenv("PIXELRS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
