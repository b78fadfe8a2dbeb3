"""Which device and number type to use."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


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
