"""The ttnn ports against torch. The same tests run on the golden functions, simulator and card."""

import pytest
import torch
from ttnn_accuracy import CASES, pcc, relative_error

from support import needs_ttnn

pytestmark = [needs_ttnn, pytest.mark.slow]


# A forward pass of each is tested, and these only repeat it, at length.
TOO_LONG = {"golden functions": {"unet-picture", "flux-forward"}, "simulator": {"unet-picture"}}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_it_agrees_with_torch(ttnn_session, name):
    if name in TOO_LONG.get(ttnn_session.place, ()):
        pytest.skip(f"run benchmarks/ttnn_accuracy.py {name}")
    compute, goal, most = CASES[name]
    found, expected = compute(ttnn_session)
    assert pcc(found, expected) > goal and relative_error(found, expected) < most


@pytest.mark.parametrize("name", ["dit-forward", "tiny-decoder"])
@torch.no_grad()
def test_bfloat8_weights_cost_a_little(ttnn_session, name):
    compute, goal, _ = CASES[name]
    assert goal < pcc(*compute(ttnn_session, weights="bfloat8_b")) < pcc(*compute(ttnn_session))
