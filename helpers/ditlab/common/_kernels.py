"""Linear layers in each number format. All of torch's CPU kernels for them are called from here."""

import functools
import itertools
import weakref

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ROWS = 512  # oneDNN lays the weights out for about this many tokens

# Inductor 2.12 takes no prepacked weight as an input, so a compiled block is given a number
# instead, and `_multiply` looks the weight up.
_packed: weakref.WeakValueDictionary[int, "_Prepacked"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@torch.library.custom_op("ditlab::prepacked", mutates_args=())
def _multiply(x: torch.Tensor, number: torch.Tensor, width: int) -> torch.Tensor:
    return _packed[int(number)].kernel(x)


@_multiply.register_fake
def _(x: torch.Tensor, number: torch.Tensor, width: int) -> torch.Tensor:
    return x.new_empty(
        *x.shape[:-1], width, dtype=x.dtype if x.is_floating_point() else torch.float
    )


class Plain(torch.nn.Module):
    """Torch's default kernel, on any device."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.weight = torch.nn.Buffer(weight.to(dtype, copy=True))
        self.bias = torch.nn.Buffer(bias.to(dtype, copy=True))

    def kernel(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.kernel(x.to(self.dtype))


class _Prepacked(torch.nn.Module):
    def __init__(self, bias: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.bias = torch.nn.Buffer(bias.to(torch.float32, copy=True))
        self.number = torch.nn.Buffer(torch.tensor(next(_numbers)))
        _packed[int(self.number)] = self

    def kernel(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def product(self, x: torch.Tensor) -> torch.Tensor:
        return _multiply(x.to(self.dtype), self.number, len(self.bias))


class Packed(_Prepacked):
    """oneDNN's float kernel, with the weight rearranged once and not at every call."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__(bias, dtype)
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype, copy=True), _ROWS)

    def kernel(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, None, "none", [], "")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.product(x) + self.bias).to(self.dtype)


class Int8(_Prepacked):
    """oneDNN's 8-bit kernel. Each output channel has its own scale, each token its own range."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, top: int | None = None) -> None:
        super().__init__(bias, torch.uint8)
        weight = weight.float()
        self.scale = weight.abs().amax(1).clamp(min=1e-20) / (top or _top_weight())
        levels = (weight / self.scale[:, None]).round_()
        self.sums = torch.nn.Buffer(levels.sum(1) * self.scale)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.packed = torch.ops.onednn.qlinear_prepack(levels.char(), [_ROWS, weight.shape[1]])

    def kernel(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.packed, self.scale, self.zeros, None
        return torch.ops.onednn.qlinear_pointwise(
            x, 1.0, 0, *weight, 1.0, 0, torch.float32, "none", [], ""
        )

    def forward(self, x: torch.Tensor, bounds: tuple[torch.Tensor, ...] = ()) -> torch.Tensor:
        low, high = bounds or (x.amin(-1, keepdim=True), x.amax(-1, keepdim=True))
        step = ((high - low) / 255).clamp(min=1e-20)
        # x is about low + step * levels, so its product falls into two terms.
        levels = ((x - low) * step.reciprocal()).round()
        return self.product(levels) * step + (low * self.sums + self.bias)


@functools.cache
def _top_weight() -> int:
    """Without VNNI, the kernel adds pairs of products in 16 bits, which 8-bit weights overflow."""
    layer = Int8(torch.ones(64, 64), torch.zeros(64), top=127)
    exact = (layer.kernel(torch.full((64, 64), 255, dtype=torch.uint8)) - 64 * 255).abs().max() < 1
    return 127 if exact else 63


def make(form: str, weight: torch.Tensor, bias: torch.Tensor) -> Plain | Packed | Int8:
    if form == "int8":
        return Int8(weight, bias)
    kind, _, packed = form.partition("-")
    return (Packed if packed else Plain)(weight, bias, DTYPES[kind])
