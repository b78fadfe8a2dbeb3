"""Torch's Muon optimiser, made usable on CPUs without bfloat16."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ditlab._hardware import has_bf16


class Muon(torch.optim.Muon):
    """Its matrix products are in bfloat16, which takes most of a step where it is emulated."""

    def step(self, closure: Any = None) -> Any:
        device = self.param_groups[0]["params"][0].device
        if device.type != "cpu" or has_bf16(device):
            return super().step(closure)
        with _KeepFloat32():
            return super().step(closure)


class _KeepFloat32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is torch.Tensor.bfloat16 else func(*args, **kwargs or {})
