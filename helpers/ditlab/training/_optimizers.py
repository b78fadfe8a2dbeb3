"""Muon for a transformer's matrices, and AdamW for the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ditlab.common._kernels import has_bf16


def _is_block_matrix(name: str) -> bool:
    return "transformer_blocks." in name and ".norm" not in name  # not adaLN or the embedders


def default_optimizers(
    model: torch.nn.Module, for_muon: Callable[[str], bool] = _is_block_matrix
) -> list[torch.optim.Optimizer]:
    """Return Muon for the matrices whose names `for_muon` accepts, and AdamW for all the rest."""
    matrices: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for name, parameter in model.named_parameters():
        (matrices if parameter.ndim == 2 and for_muon(name) else others).append(parameter)
    return [
        Muon([{"params": matrices}], weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": others}], betas=(0.9, 0.99), weight_decay=0.0),
    ]


class Muon(torch.optim.Muon):
    """Torch's own runs its matmuls in bfloat16, which takes most of a step where it is emulated."""

    def step(self, closure: Any = None) -> Any:
        is_on_cpu = all(weight.is_cpu for weight in self.param_groups[0]["params"])
        if not is_on_cpu or has_bf16(torch.device("cpu")):
            return super().step(closure)
        with _KeepFloat32():
            return super().step(closure)


class _KeepFloat32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is torch.Tensor.bfloat16 else func(*args, **kwargs or {})
