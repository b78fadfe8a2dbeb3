"""ttnn with no device: its golden functions, and its number formats on the host."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ditlab.common._files import data_path
from ditlab.tenstorrent._simulator import checked_settings
from ditlab.tenstorrent._ttnn import has_card, import_ttnn, is_op, quiet, simulator_library


def round_trip(tensor: torch.Tensor, dtype: Any) -> torch.Tensor:
    """Convert a tensor to tiles of a type such as `ttnn.bfloat8_b`, and back. Needs no card."""
    ttnn, library = import_ttnn(), simulator_library()
    # ttnn packs tiles for a particular chip, so without one it must be told what to assume.
    mock = {"TT_METAL_MOCK_CLUSTER_DESC_PATH": str(data_path("tenstorrent/n150.yaml"))}
    chip = {} if has_card() else checked_settings(library) if library else mock
    with quiet(**{name: os.environ.get(name, value) for name, value in chip.items()}):
        plain = tensor.detach().float().cpu().contiguous()
        tiles = ttnn.from_torch(torch.atleast_2d(plain), dtype=dtype, layout=ttnn.TILE_LAYOUT)
        return ttnn.to_torch(tiles).as_subclass(torch.Tensor).reshape(tensor.shape).to(tensor)


def put(tensor: torch.Tensor, dtype: str = "bfloat16", *, on_host: bool = False) -> torch.Tensor:
    plain = tensor.detach().cpu()
    if dtype != "bfloat16":
        # A convolution's weights become a matrix with a column for each output channel.
        matrix = round_trip(plain.flatten(1).T if on_host else plain, getattr(import_ttnn(), dtype))
        plain = matrix.T.reshape(plain.shape) if on_host else matrix
    return plain.to(torch.bfloat16, copy=True)


def get(tensor: torch.Tensor) -> torch.Tensor:
    return torch.Tensor.as_subclass(tensor, torch.Tensor).float()


class Ops:
    """A view of ttnn, or of one of its modules, whose ops are their golden functions."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if isinstance(found, ModuleType):
            return Ops(found)
        if not is_op(found):
            return found
        if not found.golden_function:
            raise ValueError(
                f"This ttnn has no golden function for {name}. If it is the simulator's older "
                "ttnn, unset TT_METAL_SIMULATOR and restart Python."
            )
        return functools.partial(_call, found)


def _call(op: Any, /, *args: Any, **options: Any) -> Any:
    tracer = import_ttnn().tracer
    tensors: list[torch.Tensor] = []
    _map(tensors.append, (args, options))
    is_narrow = any(tensor.dtype == torch.bfloat16 for tensor in tensors)

    def compute(*args: Any, **options: Any) -> Any:
        """Compute in float32 and store bfloat16, as the chip does. Many CPUs are slow otherwise."""
        args, options = _map(_widen, (args, options))
        result = op.golden_function(*args, **options)
        return _map(_narrow, result) if is_narrow else result

    if tracer.ENABLE_TRACER and tracer.TracedTorchTensor in map(type, tensors):
        # Be one node with the op's name, as on a device.
        return tracer.trace_ttnn_operation(op.python_fully_qualified_name, compute)(
            *args, **options
        )
    return compute(*args, **options)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return get(tensor) if tensor.dtype == torch.bfloat16 else tensor


def _narrow(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16() if tensor.dtype == torch.float32 else tensor


def _map(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Change each tensor. Lists become tuples, since the tracer does not follow a list."""
    if type(value) in (list, tuple):
        return tuple(_map(change, item) for item in value)
    if type(value) is dict:
        return {name: _map(change, item) for name, item in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value
