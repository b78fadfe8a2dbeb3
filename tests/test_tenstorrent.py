"""The device session, and the ttnn blocks as notebook 06 writes them."""

import math
import subprocess
import sys

import nbformat
import pytest
import torch
from course import NOTEBOOKS

from ditlab import tenstorrent, training
from ditlab.tenstorrent import _device
from support import needs_ttnn

no_card = pytest.mark.skipif(not tenstorrent.has_card(), reason="no Tenstorrent card was found")
PLACES = [
    pytest.param(False, id="golden"),
    pytest.param(True, id="card", marks=[pytest.mark.card, no_card]),
]


@pytest.fixture(scope="module")
def lesson():
    """The functions that notebook 06 defines."""
    names = {"torch": torch, "math": math, "pad": torch.nn.functional.pad}
    notebook = nbformat.read(NOTEBOOKS / "06_prepare_for_tenstorrent.ipynb", as_version=4)
    for cell in notebook.cells:
        if cell.source.startswith(("def pcc", "def linear", "def vae_", "def dit_", "def score")):
            exec(cell.source, names)
    return names


@needs_ttnn
@pytest.mark.parametrize("card", PLACES)
@torch.no_grad()
def test_a_dit_xl_block_with_padded_heads(lesson, card):
    torch.manual_seed(0)
    dit = training.new_dit(["a"], width=1152, num_heads=16, depth=1, device="cpu")
    block = dit.transformer_blocks[0]
    for name, parameter in block.named_parameters():
        parameter.normal_(std=0.05 if ".to_" in name else 0.01)
    x, t, y = 0.1 * torch.randn(2, 256, 1152), torch.tensor([10, 900]), torch.tensor([0, 1])
    case = lesson["dit_case"](block, x, t, y)
    with tenstorrent.open_session(card) as session:
        assert session.on_card == card
        assert lesson["score"](session, *case) > 0.999
        assert lesson["score"](session, *case, scale=96**-0.5) < 0.999
        assert lesson["score"](session, *case, is_causal=True) < 0.999


@needs_ttnn
@pytest.mark.parametrize("card", PLACES)
@torch.no_grad()
def test_the_vaes_attention_block(lesson, vae, card):
    torch.manual_seed(0)
    x = torch.randn(2, 512, 16, 16, device=vae.device)
    case = lesson["vae_case"](vae.decoder.mid_block.attentions[0], x)
    with tenstorrent.open_session(card) as session:
        assert lesson["score"](session, *case) > 0.999
        assert lesson["score"](session, *case, scale=1.0) < 0.999
        assert lesson["score"](session, *case, is_causal=True) < 0.999


@needs_ttnn
def test_the_card_is_closed_after_an_error(tmp_path, monkeypatch):
    ttnn, closed = tenstorrent.import_ttnn(), []
    monkeypatch.setattr(_device, "_DRIVER", tmp_path)
    with pytest.raises(OSError, match="No Tenstorrent card"), tenstorrent.open_session(card=True):
        pass
    (tmp_path / "0").touch()
    monkeypatch.setattr(ttnn, "open_device", lambda device_id: "the card")
    monkeypatch.setattr(ttnn, "close_device", closed.append)
    with pytest.raises(KeyboardInterrupt), tenstorrent.open_session() as session:
        assert session.ops is ttnn
        raise KeyboardInterrupt
    assert closed == ["the card"]


@needs_ttnn
def test_round_trips_lose_what_their_bits_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ttnn, weight = tenstorrent.import_ttnn(), torch.randn(40, 72)
    for dtype, low, high in [(ttnn.bfloat8_b, 0.003, 0.02), (ttnn.bfloat4_b, 0.05, 0.3)]:
        assert low < (tenstorrent.round_trip(weight, dtype) - weight).std() < high
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_without_ttnn_the_error_says_where_it_runs():
    code = "import sys; sys.modules['ttnn'] = None; import ditlab; ditlab.tenstorrent.trace(print)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "x86-64 Linux with Python 3.10 or 3.12" in done.stderr
    assert "pip install ttnn" in done.stderr
