"""Helpers for the ditlab notebooks. docs/api.md lists them.

Each name is imported when first used, so `import ditlab` itself does not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ditlab import deploy as deploy
    from ditlab import fast as fast
    from ditlab import flux as flux
    from ditlab import jaxport as jaxport
    from ditlab import official as official
    from ditlab import tenstorrent as tenstorrent
    from ditlab import training as training
    from ditlab._controls import show_controls as show_controls
    from ditlab._grid import make_grid as make_grid
    from ditlab._grid import show_grid as show_grid
    from ditlab._install import require as require
    from ditlab._labels import class_ids as class_ids
    from ditlab._labels import class_names as class_names
    from ditlab._load import load_dit as load_dit
    from ditlab._model import official_state_dict as official_state_dict
    from ditlab._paths import data_path as data_path
    from ditlab._paths import output_path as output_path
    from ditlab._runtime import get_profile as get_profile
    from ditlab._sampling import sample_latents as sample_latents
    from ditlab._sampling import sample_steps as sample_steps
    from ditlab._schedule import alpha_bars as alpha_bars
    from ditlab._timing import Timing as Timing
    from ditlab._timing import measure as measure
    from ditlab._timing import measure_all as measure_all
    from ditlab._vae import decode as decode
    from ditlab._vae import encode as encode
    from ditlab._vae import load_vae as load_vae
    from ditlab.flux._load import load_flux as load_flux

_MODULES = ("deploy", "fast", "flux", "jaxport", "official", "tenstorrent", "training")
_HOMES = {
    "Timing": "_timing",
    "alpha_bars": "_schedule",
    "class_ids": "_labels",
    "class_names": "_labels",
    "data_path": "_paths",
    "decode": "_vae",
    "encode": "_vae",
    "get_profile": "_runtime",
    "load_dit": "_load",
    "load_flux": "flux._load",
    "load_vae": "_vae",
    "make_grid": "_grid",
    "measure": "_timing",
    "measure_all": "_timing",
    "official_state_dict": "_model",
    "output_path": "_paths",
    "require": "_install",
    "sample_latents": "_sampling",
    "sample_steps": "_sampling",
    "show_controls": "_controls",
    "show_grid": "_grid",
}
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"ditlab.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"ditlab.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ditlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES])
