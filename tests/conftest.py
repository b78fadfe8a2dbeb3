import pytest

import ditlab
from support import TINY, save_legacy_pipeline


@pytest.fixture
def tiny():
    return ditlab.load_dit(TINY, num_heads=4, device="cpu")


@pytest.fixture(scope="session")
def named(tmp_path_factory):
    """The tiny model with class names."""
    return ditlab.load_dit(save_legacy_pipeline(tmp_path_factory.mktemp("named")), device="cpu")


@pytest.fixture(scope="session")
def vae():
    return ditlab.load_vae()
