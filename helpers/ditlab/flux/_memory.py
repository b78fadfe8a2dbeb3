"""Decide, before any weights are read, in which type and where a Flux pipeline can live."""

from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch

from ditlab.common._kernels import has_bf16

_GB = 1e9
_HEADROOM = 4 * _GB  # on the GPU, for the activations of a 1024 px picture
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Plan(NamedTuple):
    dtype: torch.dtype
    offload: Literal["none", "model", "sequential"]


def host_memory() -> float:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(_CONTAINER_LIMIT.read_text()))
    return total


def plan(
    parameters: list[int], device: torch.device, dtype: torch.dtype | None, quantised_bytes: int = 0
) -> Plan:
    """Choose for models with these parameter counts, and perhaps a quantised one, or raise OSError.

    float16 is never chosen, since Flux overflows in it. A GPU without bfloat16, such as a T4,
    gets float32 if there is room, and otherwise bfloat16, which it emulates slowly.
    """
    is_cuda = device.type == "cuda"
    wants_bf16 = device.type == "mps" or (is_cuda and has_bf16(device))
    choices = (
        [dtype] if dtype else [torch.bfloat16] if wants_bf16 else [torch.float32, torch.bfloat16]
    )
    free = torch.cuda.mem_get_info(device)[0] - _HEADROOM if is_cuda else 0
    for choice in choices:
        sizes = [quantised_bytes, *(count * choice.itemsize for count in parameters)]
        total, largest = sum(sizes), max(sizes)
        if is_cuda and total <= free:
            return Plan(choice, "none")
        if total * 1.1 > host_memory():
            continue
        if not is_cuda or largest <= free:
            return Plan(choice, "model" if is_cuda else "none")
        if not quantised_bytes:  # quantised weights cannot be moved layer by layer
            return Plan(choice, "sequential")
    if total * 1.1 <= host_memory():
        raise OSError(
            f"With this quantised transformer, the GPU needs {(largest + _HEADROOM) / _GB:.1f} GB "
            f"free, and has {(free + _HEADROOM) / _GB:.1f}. Take a smaller file, such as Q4_K_S, "
            "or leave transformer out to run the plain one layer by layer."
        )
    raise OSError(
        f"This model needs {total * 1.1 / _GB:.0f} GB of RAM in {choice}, or a GPU with "
        f"{(total + _HEADROOM) / _GB:.0f} GB free, and this machine has {host_memory() / _GB:.0f} "
        "GB of RAM. No weights were downloaded. Use a larger machine, or load_flux('mini')."
    )
