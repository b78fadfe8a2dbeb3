"""What the ported models are made of. Tensors are bfloat16 tiles, and stay on the device."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.nn.functional import pad

from ditlab.tenstorrent._device import TILE, Session

# A tensor of at most so many numbers a core is kept in L1. Several are alive at once, and each
# kernel needs room there too.
_L1_NUMBERS_PER_CORE = 48 * 1024
_MOST_SHARDED_ROWS = 16  # each takes a whole row of tiles
_MOST_ATTENTION_NUMBERS = 256 * 96  # in one chunk of keys, so that the kernel's buffers fit in L1


@dataclass(frozen=True)
class Target:
    """Where a model goes, and in what precision."""

    session: Session
    weights: str
    fidelity: str

    def arithmetic(self) -> Any:
        """Sums are kept in float32: in bfloat16, a long dot product is five times as far off."""
        tt = self.session.ops
        return tt.WormholeComputeKernelConfig(  # Blackhole takes the same class
            math_fidelity=getattr(tt.MathFidelity, self.fidelity),
            math_approx_mode=False,
            fp32_dest_acc_en=True,
            packer_l1_acc=True,
        )


def refuse(what: str, way_out: str = "") -> NoReturn:
    raise ValueError(f"to_ttnn has no port of {what}. {way_out}".strip())


class Layer:
    """Not a torch module, since ttnn's tracer takes whatever one returns for a torch tensor."""

    def __init__(self, target: Target) -> None:
        self.target, self.session, self.tt = target, target.session, target.session.ops

    def memory_for(self, x: Any, width: int | None = None) -> Any:
        """Choose L1 or DRAM for a result with the rows of `x`."""
        *rows, columns = x.shape
        numbers, (across, down) = math.prod(rows) * (width or columns), self.session.grid
        fits = numbers <= _L1_NUMBERS_PER_CORE * across * down
        return self.tt.L1_MEMORY_CONFIG if fits else self.tt.DRAM_MEMORY_CONFIG

    def add_product(self, x: Any, a: Any, b: Any) -> Any:
        """Return x + a * b, in one op."""
        return self.tt.addcmul(x, a, b, memory_config=self.memory_for(a))

    def modulate(self, x: Any, shift: Any, scale: Any, eps: float) -> Any:
        """adaLN. `scale` comes from a `Modulation`, and so has its 1 added."""
        normed = self.tt.layer_norm(x, epsilon=eps, memory_config=self.memory_for(x))
        return self.add_product(shift, normed, scale)


def weight_and_bias(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return float32 copies on the CPU. A layer without a bias gets zeros."""
    if type(layer) is not torch.nn.Linear and not isinstance(layer, torch.nn.Conv2d):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        refuse(f"a {kind}", "Merge any LoRA into the weights, and load them without quantisation.")
    if layer.weight.is_meta:
        refuse("weights on the meta device", "Load the model with its weights, and no offloading.")
    weight = layer.weight.detach().to("cpu", torch.float32, copy=True)
    if layer.bias is None:
        return weight, torch.zeros(len(weight))
    return weight, layer.bias.detach().to("cpu", torch.float32, copy=True)


def host_copy(embedder: Any) -> Any:
    return copy.deepcopy(embedder).to("cpu", torch.float32).eval()


class Linear(Layer):
    """`weight` is (outputs, inputs), as in torch. The activation runs inside the matmul."""

    def __init__(
        self,
        target: Target,
        weight: torch.Tensor,
        bias: torch.Tensor,
        activation: str | None = None,
    ) -> None:
        super().__init__(target)
        self.weight = self.session.put(weight.T, target.weights)
        self.bias, self.activation = self.session.put(bias[None]), activation

    def __call__(self, x: Any) -> Any:
        across, down = self.session.grid
        return self.tt.linear(
            x,
            self.weight,
            bias=self.bias,
            activation=self.activation,
            # Without a grid, ttnn uses fewer cores, and runs the activation as a second op.
            core_grid=self.tt.CoreGrid(x=across, y=down),
            compute_kernel_config=self.target.arithmetic(),
            memory_config=self.memory_for(x, self.weight.shape[-1]),
        )


class FeedForward:
    def __init__(self, target: Target, source: Any) -> None:
        first, _, last = source.net
        if type(first).__name__ != "GELU" or first.approximate != "tanh":
            refuse(f"a feed-forward layer with this {type(first).__name__}", "It knows tanh GELU.")
        self.up = Linear(target, *weight_and_bias(first.proj), activation="gelu_tanh")
        self.down = Linear(target, *weight_and_bias(last))

    def __call__(self, x: Any) -> Any:
        return self.down(self.up(x))


class Modulation(Layer):
    """adaLN's linear layer: (n, 1, width) -> a dict of such shifts, scales and gates."""

    def __init__(self, target: Target, layer: Any, parts: Sequence[str]) -> None:
        super().__init__(target)
        weight, bias = weight_and_bias(layer)
        for name, values in zip(parts, bias.chunk(len(parts)), strict=True):
            if name.startswith("scale"):
                values += 1  # so that no op has to compute 1 + scale
        self.linear, self.parts = Linear(target, weight, bias), parts

    def __call__(self, condition: Any) -> dict[str, Any]:
        tt, (count, _, width) = self.tt, condition.shape
        if width % TILE or count > _MOST_SHARDED_ROWS:
            pieces = tt.chunk(self.linear(condition), len(self.parts), dim=2)
            return dict(zip(self.parts, pieces, strict=True))
        # Each core keeps its own columns of the result in L1, and each part has whole cores.
        # A part is then a view, which costs nothing, where `chunk` runs a kernel for each.
        whole = tt.linear(
            condition,
            self.linear.weight,
            bias=self.linear.bias,
            program_config=self._by_columns(count, width // TILE),
            compute_kernel_config=self.target.arithmetic(),
            memory_config=tt.L1_WIDTH_SHARDED_MEMORY_CONFIG,
        )
        views = {name: tt.narrow(whole, 2, i * width, width) for i, name in enumerate(self.parts)}
        return views | {"owner of the memory": whole}

    def _by_columns(self, count: int, tiles: int) -> Any:
        cores_per_part = math.prod(self.session.grid) // len(self.parts)
        divisors = [number for number in range(1, tiles + 1) if tiles % number == 0]
        return self.tt.MatmulMultiCoreReuseMultiCast1DProgramConfig(
            compute_with_storage_grid_size=self.tt.CoreCoord(*self.session.grid),
            in0_block_w=max(number for number in divisors if number <= 4),
            out_subblock_h=1,
            out_subblock_w=1,
            per_core_M=count,
            per_core_N=min(number for number in divisors if tiles // number <= cores_per_part),
            fuse_batch=True,
            fused_activation=None,
            mcast_in0=True,
        )


ADALN_ZERO = ("shift", "scale", "gate", "shift_mlp", "scale_mlp", "gate_mlp")


def pad_heads(values: torch.Tensor, heads: int) -> torch.Tensor:
    """(heads * size, ...) -> (heads * padded size, ...). ttnn's attention needs whole tiles."""
    split = values.reshape(heads, len(values) // heads, -1)
    return pad(split, (0, 0, 0, -split.shape[1] % TILE)).reshape(-1, *values.shape[1:])


class ToHeads(Layer):
    """(n, tokens, width) -> queries, keys and values of (n, heads, tokens, padded head size)."""

    def __init__(self, target: Target, layers: Sequence[Any], heads: int) -> None:
        super().__init__(target)
        weights, biases = zip(*map(weight_and_bias, layers), strict=True)
        weight, bias = (pad_heads(torch.cat(parts), 3 * heads) for parts in (weights, biases))
        self.linear, self.heads = Linear(target, weight, bias), heads

    def __call__(self, x: Any) -> Any:
        joined = self.linear(x)
        return self.tt.transformer.split_query_key_value_and_split_heads(
            joined, num_heads=self.heads, transpose_key=False, memory_config=self.memory_for(joined)
        )


def from_heads(target: Target, weight: torch.Tensor, bias: torch.Tensor, heads: int) -> Linear:
    """Return the layer after attention, whose input has padded heads."""
    return Linear(target, pad_heads(weight.T, heads).T, bias)


class Attend(Layer):
    """Queries, keys and values -> (n, tokens, heads * padded head size)."""

    def __init__(self, target: Target, head_size: int) -> None:
        super().__init__(target)
        self.scale = head_size**-0.5  # ttnn's default would come from the padded size

    def __call__(self, q: Any, k: Any, v: Any) -> Any:
        tt, (*_, tokens, size) = self.tt, k.shape
        chunk = TILE  # each chunk of keys costs a pass of softmax, so take few
        while chunk < tokens and 2 * chunk * size <= _MOST_ATTENTION_NUMBERS:
            chunk *= 2
        heads = tt.transformer.scaled_dot_product_attention(
            q,
            k,
            v,
            is_causal=False,
            scale=self.scale,
            program_config=tt.SDPAProgramConfig(
                compute_with_storage_grid_size=tt.CoreCoord(*self.session.grid),
                q_chunk_size=TILE,
                k_chunk_size=chunk,
                exp_approx_mode=False,
            ),
            compute_kernel_config=self.target.arithmetic(),
            memory_config=self.memory_for(q),
        )
        return tt.transformer.concatenate_heads(heads, memory_config=self.memory_for(q))


class SelfAttention(Layer):
    def __init__(self, target: Target, source: Any) -> None:
        super().__init__(target)
        self.to_heads = ToHeads(target, (source.to_q, source.to_k, source.to_v), source.heads)
        self.attend = Attend(target, source.inner_dim // source.heads)
        self.out = from_heads(target, *weight_and_bias(source.to_out[0]), source.heads)

    def __call__(self, x: Any) -> Any:
        return self.out(self.attend(*self.to_heads(x)))


class Model(Layer):
    """A whole model. Like the original, it takes and returns torch tensors."""

    device, dtype, training = torch.device("cpu"), torch.float32, False

    def __init__(self, target: Target, source: Any) -> None:
        super().__init__(target)
        self.config = source.config

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in ttnn, with {self.target.weights} weights>"

    def _stay(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "A ttnn model lives in its session, and cannot be moved, copied or saved. Do that "
            "with the original, and call to_ttnn again."
        )

    to = cuda = half = bfloat16 = state_dict = save_pretrained = __reduce_ex__ = _stay
