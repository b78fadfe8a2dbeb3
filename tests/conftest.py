import os
import sys

import pytest
import torch

import ditlab
from small_flux import small_flux
from stand_in_hub import empty_hub  # noqa: F401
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


@pytest.fixture(scope="session")
def dev_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dev")
    small_flux("dev").save_pretrained(folder, max_shard_size="40KB")
    return folder


@pytest.fixture(scope="session")
def dev(dev_folder):
    """A small pipeline with random weights, and FLUX.1-dev's structure."""
    return ditlab.load_flux(dev_folder, device="cpu")


@pytest.fixture(scope="session")
def mini_flux():
    return ditlab.load_flux(device="cpu")


@pytest.fixture
def call_main(monkeypatch):
    """Call a script's main with arguments, and afterwards undo what scripts set in torch."""

    def call(script, *arguments):
        monkeypatch.setattr(sys, "argv", ["script", *map(str, arguments)])
        script.main()

    yield call
    torch.set_flush_denormal(False)
    torch.set_grad_enabled(True)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


@pytest.fixture
def quick_xla():
    """Spare XLA the tuning of machine code that runs once. The notebooks use its defaults."""
    config = pytest.importorskip("jax").config
    config.update("jax_disable_most_optimizations", True)
    yield
    config.update("jax_disable_most_optimizations", False)


TTNN_PLACES = [
    pytest.param("golden functions", id="golden"),
    pytest.param("simulator", marks=pytest.mark.simulator),
    pytest.param("card", marks=pytest.mark.card),
]


@pytest.fixture(scope="module", params=TTNN_PLACES)
def ttnn_session(request):
    """The same tests run on the golden functions, the simulator and a card."""
    place = request.param
    library = os.environ.get("TT_METAL_SIMULATOR") or ditlab.tenstorrent.simulator_path()
    if place == "card" and not ditlab.tenstorrent.has_card():
        pytest.skip("no Tenstorrent card was found")
    if place == "simulator" and ditlab.tenstorrent.has_card():
        pytest.skip("a card comes before the simulator: run `make test-card`")
    if place == "simulator" and not (isinstance(library, str) or library.is_file()):
        pytest.skip("there is no simulator: run `make simulator`, or set TT_METAL_SIMULATOR")
    with pytest.MonkeyPatch.context() as patch:
        if place == "simulator":
            patch.setenv("TT_METAL_SIMULATOR", str(library))
        with ditlab.tenstorrent.open_session({"golden functions": False}.get(place)) as opened:
            assert opened.place == place
            yield opened
