"""Which device and number type to use. torch and JAX are imported only when asked about."""

import os
import re
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_VARIABLE = "DITLAB_DEVICE"


def _requested() -> str:
    name = os.environ.get(_VARIABLE, "").strip().lower()
    return "" if name == "auto" else name


def pick_device(device: "str | torch.device | None" = None) -> "torch.device":
    """Return the device asked for, or DITLAB_DEVICE's, or the first usable of CUDA, MPS and CPU."""
    import torch

    if device is not None:
        return _checked(device, "device")
    if _requested():
        return _checked(_requested(), _VARIABLE)
    if torch.cuda.is_available():
        if not (reason := _lacks_kernels(_own_gpu(torch.device("cuda")))):
            return torch.device("cuda")
        warnings.warn(f"Not using the GPU: {reason}", stacklevel=1)
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def _checked(name: Any, origin: str) -> "torch.device":
    import torch

    unknown = ValueError(
        f"Unknown device {name!r}. Set {origin} to 'cpu', 'cuda', 'cuda:1' or 'mps'."
    )
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise unknown from None
    if device.type == "cpu" or (origin != _VARIABLE and device.type not in ("cuda", "mps")):
        return device
    backend: Any = getattr(torch, device.type, None)
    if not hasattr(backend, "device_count"):
        raise unknown
    way_out = f"Leave {origin} out, or set it to 'cpu'."
    if not (torch.backends.mps if device.type == "mps" else backend).is_available():
        raise ValueError(f"This machine's torch has no {device.type} device. {way_out}")
    if device.index and device.index >= (count := backend.device_count()):
        raise ValueError(f"There is no {device}: this machine has {count}, from 0. {way_out}")
    if device.type == "cuda" and (reason := _lacks_kernels(_own_gpu(device))):
        raise ValueError(f"Cannot use {device}: {reason} {way_out}")
    return device


def _own_gpu(device: "torch.device") -> "torch.device":
    """Under torchrun, make a plain "cuda" mean this process's own GPU."""
    import torch

    rank, count = os.environ.get("LOCAL_RANK"), torch.cuda.device_count()
    if device.index is None and rank and count > 1:
        if int(rank) >= count:
            raise ValueError(
                f"This process has LOCAL_RANK={rank}, and the machine has {count} GPUs. Start "
                f"at most {count} processes on it."
            )
        torch.cuda.set_device(int(rank))
    return device


def _lacks_kernels(device: "torch.device") -> str:
    """`is_available` is true on a GPU that this torch was not built for, where every op fails."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own notice fills a screen
            major, minor = torch.cuda.get_device_capability(device)
        built = torch.cuda.get_arch_list()
    except (RuntimeError, AssertionError):
        return ""  # CUDA does not start, and its first use will say why
    here, targets = 10 * major + minor, re.findall(r"(sm|compute)_(\d+)", " ".join(built))
    # Machine code runs on later GPUs of its own generation, and PTX on all later ones.
    runs = [int(n) <= here and (kind == "compute" or int(n) // 10 == major) for kind, n in targets]
    if any(runs) or not targets:
        return ""
    return (
        f"it is sm_{here}, and torch {torch.__version__} has kernels only for {', '.join(built)}. "
        "Install a torch that was built for it."
    )


def jax_device() -> Any:
    """Return the JAX device that DITLAB_DEVICE names, or else JAX's first."""
    import jax

    found = re.fullmatch(r"(|cpu|mps|cuda|tpu)(?::(\d+))?", name := _requested())
    if not found:
        raise ValueError(f"Unknown device {name!r}. Set {_VARIABLE} to 'cpu', 'cuda' or 'cuda:1'.")
    backend = {"": None, "mps": "cpu"}.get(found[1], found[1])  # JAX has no MPS backend
    try:
        return jax.local_devices(backend=backend)[int(found[2] or 0)]
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"JAX has no device {name!r} ({error}). For an NVIDIA GPU, start with "
            f"`make lab DITLAB_JAX_GPU=1`. Or leave {_VARIABLE} out."
        ) from None


def jax_platform() -> str:
    """Return `jax_device`'s platform, as `jax.export` names it."""
    import jax.export

    return "cpu" if jax_device().platform == "cpu" else jax.export.default_export_platform()


def pick_dtype(dtype: "torch.dtype | None") -> "torch.dtype":
    import torch

    if dtype is None:
        return torch.float32
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"dtype must be a torch float type such as torch.bfloat16, not {dtype!r}.")
    return dtype
