"""Which size of model to use, and on which device."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

PROFILES = ("mini", "full")


def get_profile(choice: str | None = None) -> str:
    """Return "mini" or "full". With no choice, or "default", DITLAB_PROFILE decides."""
    origin, name = "profile", str(choice or "").strip().lower()
    if name in ("", "default"):
        origin = "DITLAB_PROFILE"
        name = os.environ.get(origin, "").strip().lower() or "mini"
    if name not in PROFILES:
        raise ValueError(
            f"Unknown profile {name!r}. Set {origin} to 'mini' (small models, any laptop) "
            "or 'full' (the real models, best on a GPU)."
        )
    return name


def pick_device(device: "str | torch.device | None" = None) -> "torch.device":
    """Return the device asked for, or else the first there is of CUDA, MPS and CPU."""
    import torch

    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if device is None:
        return torch.device(next((kind for kind in present if present[kind]), "cpu"))
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"Unknown device {device!r}. Use 'cuda', 'mps' or 'cpu'.") from error
    if not present.get(chosen.type, True):
        raise ValueError(
            f"This machine's torch has no {chosen.type} device. Leave `device` out, or pass 'cpu'."
        )
    return chosen


def pick_dtype(dtype: "torch.dtype | None") -> "torch.dtype":
    import torch

    if dtype is None:
        return torch.float32
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"dtype must be a torch float type such as torch.bfloat16, not {dtype!r}.")
    return dtype
