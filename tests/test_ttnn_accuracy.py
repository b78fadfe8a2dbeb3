"""The ttnn ports against torch. The same tests run on the golden functions, simulator and card."""

import os

import pytest
import torch
from ttnn_accuracy import CASES, pcc

from ditlab import tenstorrent
from support import needs_ttnn

pytestmark = [needs_ttnn, pytest.mark.slow]

PLACES = [
    pytest.param("golden functions", id="golden"),
    pytest.param("simulator", marks=pytest.mark.simulator),
    pytest.param("card", marks=pytest.mark.card),
]


@pytest.fixture(scope="module", params=PLACES)
def session(request):
    place = request.param
    library = os.environ.get("TT_METAL_SIMULATOR") or tenstorrent.simulator_path()
    if place == "card" and not tenstorrent.has_card():
        pytest.skip("no Tenstorrent card was found")
    if place == "simulator" and tenstorrent.has_card():
        pytest.skip("a card comes before the simulator: run `make test-card`")
    if place == "simulator" and not (isinstance(library, str) or library.is_file()):
        pytest.skip("there is no simulator: run `make simulator`, or set TT_METAL_SIMULATOR")
    with pytest.MonkeyPatch.context() as patch:
        if place == "simulator":
            patch.setenv("TT_METAL_SIMULATOR", str(library))
        with tenstorrent.open_session({"golden functions": False}.get(place)) as opened:
            assert opened.place == place
            yield opened


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_it_agrees_with_torch(session, name):
    if name == "sd-decoder" and session.place == "simulator":
        pytest.skip("too long for a test: run benchmarks/ttnn_accuracy.py sd-decoder")
    compute, goal = CASES[name]
    found, expected = compute(session)
    assert pcc(found, expected) > goal
    # PCC is blind to scale and offset. This is the error that goes with the goal.
    assert (found - expected).norm() / expected.norm() < (2 * (1 - goal)) ** 0.5


@pytest.mark.parametrize("name", ["dit-forward", "tiny-decoder"])
@torch.no_grad()
def test_bfloat8_weights_cost_a_little(session, name):
    compute, goal = CASES[name]
    assert goal < pcc(*compute(session, weights="bfloat8_b")) < pcc(*compute(session))
