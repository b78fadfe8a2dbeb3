import subprocess
import sys

import pytest
import torch

import ditlab
from ditlab.common._devices import pick_device


def test_import_is_light():
    code = "import sys, ditlab; print({'torch', 'jax', 'ttnn', 'diffusers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_resolves():
    assert all(getattr(ditlab, name) for name in dir(ditlab))
    assert not hasattr(ditlab, "no_such_name")


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_device_order(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert pick_device().type == expected


def test_an_absent_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="no cuda device"):
        pick_device("cuda:0")


def test_profile(monkeypatch):
    monkeypatch.delenv("DITLAB_PROFILE", raising=False)
    assert ditlab.get_profile() == "mini"
    monkeypatch.setenv("DITLAB_PROFILE", " Full ")
    assert (ditlab.get_profile("default"), ditlab.get_profile("mini")) == ("full", "mini")
    monkeypatch.setenv("DITLAB_PROFILE", "big")
    with pytest.raises(ValueError, match=r"'big'.*DITLAB_PROFILE to 'mini'.*'full'"):
        ditlab.get_profile()
