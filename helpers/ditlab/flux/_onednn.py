"""Float32 matrix products through oneDNN, which is faster than torch's default MKL on AMD CPUs."""

import copy
from typing import Any

import torch


# An op of our own, because Inductor 2.12 accepts oneDNN's only with frozen weights.
@torch.library.custom_op("ditlab::linear", mutates_args=())
def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@_linear.register_fake
def _(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # For a single row, the call would cost more than it saves.
        return super().forward(input) if input.ndim < 3 else _linear(input, self.weight, self.bias)


def with_onednn(model: Any) -> Any:
    """Return a copy that shares the model's weights, or the model itself where this cannot help."""
    is_x86 = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    if not is_x86 or model.device.type != "cpu" or model.dtype != torch.float32:
        return model
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            layer.__class__ = _Linear
    return model
