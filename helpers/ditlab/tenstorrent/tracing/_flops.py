"""Count the floating-point operations in matmuls, convolutions and attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from ditlab.common._kernels import TorchDispatchMode, decomposition

aten = torch.ops.aten

# What torch 2.12's own formulas leave out. A multiply-add counts as 2.
_FORMULAS: dict[Any, Callable[..., int]] = {
    **flop_registry,
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: (
        2 * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    ),
    aten.dot: lambda a, *_, **__: 2 * a.numel(),
    aten.mv: lambda a, *_, **__: 2 * a.numel(),
    aten.addmv: lambda _, a, *__, **___: 2 * a.numel(),
    aten.mkldnn_rnn_layer: lambda x, w_in, w_hidden, *_, **__: (
        2 * x.shape[:-1].numel() * (w_in.numel() + w_hidden.numel())
    ),
}


class FlopCount(TorchDispatchMode):
    """Adds up, in `total`, the work of the kernels that run inside its block."""

    total = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, `linear` and its like arrive whole.
        if simpler := decomposition(func):
            with self:
                return simpler(*args, **kwargs)
        result = func(*args, **kwargs)
        if formula := _FORMULAS.get(func.overloadpacket):
            self.total += formula(*args, **kwargs, out_val=result)
        return result
