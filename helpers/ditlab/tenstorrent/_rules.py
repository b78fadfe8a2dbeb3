"""The one table from torch's ops to ttnn's, which `plan`, `to_ttnn` and `codegen` all read.

A rule takes `tt`, and then the op's first arguments, in the order of its schema. Any argument that
it does not take must have its default. It raises NotImplementedError for values it cannot handle.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ditlab.tenstorrent._device import TILE, attention_config
from ditlab.tenstorrent._program import Call, Frame, Program, Shape, Value

type Rule = Callable[..., Any]

# The keys are names in torch.ops.aten, such as "silu", or one overload, such as "min.other".
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return add


def need(condition: Any, otherwise: str) -> None:
    if not condition:
        raise NotImplementedError(otherwise)


def made_by(x: Any, *functions: str) -> bool:
    """Say whether `x` comes from one of these ttnn ops, and nothing else reads that result."""
    return isinstance(x, Value) and x.call.function in functions and not x.call.shared


def _is_linear(x: Any) -> bool:
    """Say whether `x` is from a linear layer that can still be changed."""
    operands = x.call.operands if made_by(x, "tt.linear") else ()
    return bool(operands) and all(part.call.constant for part in operands[1:] if part)


# Shapes


@rule("alias clone contiguous detach to _to_copy type_as")
def unchanged(tt: Program, x: Value, *_: Any) -> Value:
    return x


@rule("dropout feature_dropout")
def dropout(tt: Program, x: Value, p: float, train: bool) -> Value:
    need(not (train and p), "train=True")
    return x


@rule("view view_as reshape reshape_as _unsafe_view flatten unflatten squeeze unsqueeze")
def reshape(tt: Program, x: Value, *_: Any) -> Value:
    tt.used.append("tt.reshape")
    return x.reshape(*tt.out.shape)


def _reorder(name: str, tt: Program, x: Value, *args: Any) -> Value:
    tt.used.append("tt.permute")
    return dataclasses.replace(x, view=getattr(torch.ops.aten, name)(x.view, *args))


RULES |= {name: partial(_reorder, name) for name in ("permute", "transpose", "t")}


@rule("slice")
def cut(tt: Program, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    dim %= len(x.shape)
    kept = range(x.shape[dim])[start:end:step]
    if len(kept) == x.shape[dim]:
        return x
    cuts_columns = dim == len(x.shape) - 1 and x.shape[-1] == x.stored[-1]
    if _is_linear(x) and cuts_columns and x.view.is_contiguous():
        # Some outputs of a linear layer are a smaller layer, which saves the op that cuts them out.
        inputs, *pair = x.call.operands
        part = f"{{}}[{kept.start}:{kept.stop}:{step}]"
        pair = [v and tt.host(part, (len(kept), *v.shape[1:]), v) for v in pair]
        return linear(tt, inputs, *pair).reshape(*x.shape[:-1], -1)
    frame, shape = Frame(x, x.shape, lambda d: d == dim), [*x.shape]
    ends = [*frame.sizes(x.shape)]
    starts, steps = [0] * len(ends), [1] * len(ends)
    axis, shape[dim] = frame.axis(dim), len(kept)
    starts[axis], ends[axis], steps[axis] = kept.start, kept.stop, step
    return frame.give(tt, tt.slice(frame.take(x), starts, ends, steps), shape)


@rule("select")
def select(tt: Program, x: Value, dim: int, index: int) -> Value:
    return cut(tt, x, dim, index, index + 1 or None, 1).reshape(*tt.out.shape)


@rule("chunk split split_with_sizes")
def split(tt: Program, x: Value, _: Any, dim: int) -> list[Value]:
    edges = itertools.accumulate((part.shape[dim] for part in tt.out), initial=0)
    return [cut(tt, x, dim, start, end, 1) for start, end in itertools.pairwise(edges)]


@rule("unbind")
def unbind(tt: Program, x: Value, dim: int) -> list[Value]:
    return [cut(tt, x, dim, i, i + 1, 1).reshape(*part.shape) for i, part in enumerate(tt.out)]


@rule("cat")
def concat(tt: Program, parts: list[Value], dim: int) -> Value:
    if len(parts := [part for part in parts if part.view.numel()]) == 1:
        return parts[0]
    shape = [*parts[0].shape]
    dim, shape[dim] = dim % len(shape), sum(part.shape[dim] for part in parts)
    frame = Frame(_lead(parts), shape, lambda d: d == dim)
    return frame.give(tt, tt.concat([*map(frame.take, parts)], dim=frame.axis(dim)), shape)


@rule("stack")
def stack(tt: Program, parts: list[Value], dim: int) -> Value:
    return concat(tt, [part.reshape(*part.view.unsqueeze(dim).shape) for part in parts], dim)


@rule("pad")
def pad(tt: Program, x: Value, sides: list[int], mode: str, value: float | None) -> Value:
    need(mode == "constant" and min(sides) >= 0, f"mode={mode!r} with pad={sides}")
    for back, pair in enumerate(itertools.batched(sides, 2), start=1):
        shapes = [(*x.shape[:-back], size, *x.shape[-back:][1:]) for size in pair]
        before, after = (tt.host("torch.full({}, {})", s, s, float(value or 0)) for s in shapes)
        x = concat(tt, [before, x, after], -back)
    return x


RULES["constant_pad_nd"] = lambda tt, x, sides, value: pad(tt, x, sides, "constant", value)


@rule("expand expand_as")
def expand(tt: Program, x: Value, *_: Any) -> Value:
    return _broadcast(tt, x, tuple(tt.out.shape))


@rule("repeat")
def repeat(tt: Program, x: Value, times: Shape) -> Value:
    sizes = (1,) * (len(times) - len(x.shape)) + x.shape
    spaced = x.reshape(*(n for size in sizes for n in (1, size)))
    repeated = _broadcast(tt, spaced, [n for pair in zip(times, sizes, strict=True) for n in pair])
    return repeated.reshape(*tt.out.shape)


def _broadcast(tt: Program, x: Value, shape: Shape) -> Value:
    if x.view.numel() == math.prod(shape):
        return x.reshape(*shape)
    return each("add", tt, x, tt.host("torch.zeros({})", shape, (*shape,)))


# Element by element


def _lead(operands: Any) -> Value:
    """Return the operand that would cost the most to rearrange."""
    tensors = [x for x in operands if isinstance(x, Value)]
    return max(tensors, key=lambda x: (x.on_device, x.view.numel()))


def each(name: str, tt: Program, *operands: Any, **options: Any) -> Value:
    """Apply a ttnn op that works on each element, and broadcasts as torch does."""
    views = torch.broadcast_tensors(*(x.view for x in operands if isinstance(x, Value)))
    shape = tuple(views[0].shape)
    frame = Frame(_lead(operands), shape, lambda dim: [not view.stride(dim) for view in views])
    call = getattr(tt, name)(*map(frame.take, operands), **options)
    result = frame.give(tt, call, shape)
    call.operands = result.view, *operands
    return result


# ttnn's op has the name of torch's, and takes the same arguments.
_SAME = """
    abs cos erf exp log neg reciprocal rsqrt sigmoid silu sin sqrt square tanh hardswish hardsigmoid
    leaky_relu eq ne lt le gt ge minimum maximum
"""
RULES |= {name: partial(each, name) for name in _SAME.split()}
RULES |= {"min.other": partial(each, "minimum"), "max.other": partial(each, "maximum")}
RULES["sub"] = lambda tt, x, y: each("subtract", tt, x, y)
RULES["rsub"] = lambda tt, x, y: each("add", tt, each("neg", tt, x), y)


@rule("pow.Tensor_Scalar")
def power(tt: Program, x: Value, exponent: float) -> Value:
    return each("square", tt, x) if exponent == 2 else each("pow", tt, x, exponent)


@rule("div")
def divide(tt: Program, x: Value, y: Value | float) -> Value:
    if isinstance(y, Value):
        return each("divide", tt, x, y)
    return multiply(tt, x, 1 / y if y else math.inf)


@rule("mul")
def multiply(tt: Program, x: Value, y: Value | float) -> Value:
    return x if y == 1 else each("multiply", tt, x, y)


@rule("add")
def add(tt: Program, x: Value, y: Any) -> Value:
    if _is_linear(x) and not isinstance(y, Value) and (bias := x.call.operands[2]):
        call = linear(tt, *x.call.operands[:2], tt.host("({} + {})", bias.shape, bias, y)).call
        return dataclasses.replace(x, call=call)  # adaLN's 1 + scale costs no op
    for product, other in ((x, y), (y, x)):
        if made_by(product, "tt.multiply") and product.call.operands:
            view, a, b = product.call.operands
            if view is product.view and isinstance(b, Value) and isinstance(other, Value):
                return each("addcmul", tt, other, a, b)
    return each("add", tt, x, y)


@rule("glu")
def glu(tt: Program, x: Value, dim: int) -> Value:
    half = x.shape[dim] // 2
    gate = each("sigmoid", tt, cut(tt, x, dim, half, None, 1))
    return multiply(tt, cut(tt, x, dim, 0, half, 1), gate)


@rule("clamp hardtanh")
def clamp(tt: Program, x: Value, low: float | None, high: float | None) -> Value:
    need(not isinstance(low, Value) and not isinstance(high, Value), "tensors as limits")
    low, high = -3e38 if low is None else float(low), 3e38 if high is None else float(high)
    return each("clamp", tt, x, min=low, max=high)


@rule("where")
def where(tt: Program, *operands: Any) -> Value:
    filled = [
        x if isinstance(x, Value) else tt.host("torch.tensor({})", (), float(x)) for x in operands
    ]
    return each("where", tt, *(_broadcast(tt, x, tuple(tt.out.shape)) for x in filled))


RULES["masked_fill"] = lambda tt, x, mask, value: where(tt, mask, value, x)


@rule("relu")
def relu(tt: Program, x: Value) -> Value:
    if not made_by(x, "tt.conv2d", "tt.add") or "activations" in x.call.options:
        return each("relu", tt, x)
    fused = tt.UnaryWithParam(tt.UnaryOpType.RELU)
    if x.call.function == "tt.add":
        x.call.options["activations"] = [fused]
    else:
        x.call.options["conv_config"].options["activation"] = fused
    tt.used.append("tt.relu")
    return x


@rule("gelu")
def gelu(tt: Program, x: Value, approximate: str) -> Value:
    if approximate == "none":
        return each("gelu", tt, x)
    if not _is_linear(x):
        return each("gelu", tt, x, variant=tt.GeluVariant.Tanh)
    x.call.options["activation"], x.call.operands = "gelu_tanh", ()
    tt.used.append("tt.gelu")
    return x


# Reductions and norms


def _reduce(name: str, tt: Program, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    dims = {dim % len(x.shape) for dim in dims or range(len(x.shape))}
    frame = Frame(x, x.shape, lambda dim: [dim in dims])
    call = frame.take(x)
    for axis in sorted({frame.axis(dim) for dim in dims if x.shape[dim] > 1}):
        call = getattr(tt, name)(call, dim=axis, keepdim=True)
    kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return frame.give(tt, call, kept).reshape(*tt.out.shape)


RULES |= {"mean.dim": partial(_reduce, "mean"), "sum.dim_IntList": partial(_reduce, "sum")}
RULES |= {"amax": partial(_reduce, "max"), "amin": partial(_reduce, "min")}
RULES["mean.default"] = lambda tt, x: _reduce("mean", tt, x)
RULES["sum.default"] = lambda tt, x: _reduce("sum", tt, x)


def _rows(x: Value, width: int) -> tuple[int, ...]:
    """Return a shape for `x` with rows of this width: if it can be, the one that it has."""
    if x.on_device and x.view.is_contiguous() and x.stored[-1] == width:
        return x.stored
    rows = x.view.numel() // width
    if len(x.shape) == 2 and rows <= TILE // 2:  # a few vectors, as they broadcast over tokens
        return rows, 1, width
    return x.shape if x.shape[2:] == (width,) else (1, rows, width)


def _by_rows(tt: Program, op: Any, x: Value, width: int, **options: Any) -> Value:
    call = op(x.tiles(rows := _rows(x, width)), **options, compute_kernel_config=tt.exact)
    return tt.value(call, rows).reshape(*x.shape)


@rule("softmax")
def softmax(tt: Program, x: Value, dim: int) -> Value:
    order = [*range(len(x.shape))]
    order[dim], order[-1] = order[-1], order[dim]
    result = _by_rows(tt, tt.softmax, x.permute(*order), x.shape[dim], dim=-1, numeric_stable=True)
    return result.permute(*order)


RULES["_softmax"] = lambda tt, x, dim, half_to_float: softmax(tt, x, dim)


@rule("layer_norm")
def layer_norm(
    tt: Program, x: Value, over: Shape, weight: Any, bias: Any, eps: float, _: Any
) -> Value:
    width = math.prod(over)
    affine = {k: v.tiles((1, width)) for k, v in {"weight": weight, "bias": bias}.items() if v}
    return _by_rows(tt, tt.layer_norm, x, width, epsilon=eps, **affine)


@rule("rms_norm")
def rms_norm(tt: Program, x: Value, over: Shape, weight: Any, eps: float | None) -> Value:
    width, eps = math.prod(over), torch.finfo().eps if eps is None else eps
    affine = {"weight": weight.tiles((1, width))} if weight else {}
    return _by_rows(tt, tt.rms_norm, x, width, epsilon=eps, **affine)


@rule("group_norm")
def group_norm(
    tt: Program, x: Value, groups: int, weight: Any, bias: Any, eps: float, _: Any
) -> Value:
    """`ttnn.group_norm` wants masks and a grid to suit each shape. This works for any."""
    count, channels, *pixels = x.shape
    size, blocks = channels // groups, "torch.block_diag(*[torch.full({}, 1 / {})] * {})"
    average = tt.host(blocks, (channels, channels), (size, size), size, groups)

    def group_mean(values: Call) -> Call:
        """Average the pixels, and then, with a matmul, each group's channels."""
        means = tt.mean(values, dim=-2, keepdim=True)
        return tt.matmul(means, average, compute_kernel_config=tt.exact)

    stored = count, 1, math.prod(pixels), channels
    rows = _reorder("movedim", tt, x, 1, -1).tiles(stored)
    centred = tt.subtract(rows, group_mean(rows))
    factor = tt.rsqrt(tt.add(group_mean(tt.square(centred)), eps))
    factor = tt.multiply(factor, weight.tiles((1, channels))) if weight else factor
    result = tt.multiply(centred, factor)
    result = tt.add(result, bias.tiles((1, channels))) if bias else result
    return _reorder("movedim", tt, tt.value(result, stored).reshape(count, *pixels, -1), -1, 1)


@rule("batch_norm")
def batch_norm(
    tt: Program, x: Value, weight: Any, bias: Any, mean: Any, var: Any, *more: Any
) -> Value:
    training, _, eps, _ = more
    need(not training, "the batch's own statistics")
    need(all(v.call.constant for v in (weight, bias, mean, var) if v), "weights that are computed")
    scale = tt.host("({} / ({} + {}).sqrt())", var.shape, weight or 1, var, eps)
    shift = tt.host("({} - {} * {})", var.shape, bias or 0, mean, scale)
    column = (-1, *[1] * (len(x.shape) - 2))
    return each("add", tt, each("multiply", tt, x, scale.reshape(*column)), shift.reshape(*column))


RULES["_native_batch_norm_legit_no_training"] = lambda tt, *args: [
    batch_norm(tt, *args[:5], False, *args[5:], None)
]


# Matmuls


@rule("linear ditlab.linear")
def linear(tt: Program, x: Value, weight: Value, bias: Value | None) -> Value:
    need(len(weight.shape) == 2, "a vector as weight")
    outputs, inputs = weight.shape
    dtype = [tt.weights] * weight.call.constant
    call = tt.linear(
        x.tiles(rows := _rows(x, inputs)),
        weight.permute(1, 0).tiles(None, *dtype),
        bias=bias and bias.tiles((1, outputs)),
        core_grid=tt.grid,  # without it, ttnn uses fewer cores, and fuses no activation
        compute_kernel_config=tt.arithmetic,
    )
    call.operands = x, weight, bias
    return tt.value(call, (*rows[:-1], outputs)).reshape(*x.shape[:-1], outputs)


@rule("matmul mm bmm")
def matmul(tt: Program, a: Value, b: Value) -> Value:
    return _product(tt, a, b).reshape(*tt.out.shape)


@rule("addmm baddbmm")
def add_matmul(tt: Program, x: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    product = multiply(tt, _product(tt, a, b), alpha)
    return each("add", tt, product, multiply(tt, x, beta)) if beta else product


def _product(tt: Program, a: Value, b: Value) -> Value:
    a, b = a if a.shape[1:] else a.reshape(1, -1), b if b.shape[1:] else b.reshape(-1, 1)
    if len(b.shape) == 2 and b.call.constant:
        return linear(tt, a, b.permute(1, 0), None)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    front = (1, math.prod(batch))
    pair = [_broadcast(tt, x, (*batch, *x.shape[-2:])).tiles(front + x.shape[-2:]) for x in (a, b)]
    call, sides = tt.matmul(*pair, compute_kernel_config=tt.arithmetic), (a.shape[-2], b.shape[-1])
    return tt.value(call, front + sides).reshape(*batch, *sides)


@rule("scaled_dot_product_attention")
def attention(
    tt: Program, q: Value, k: Value, v: Value, mask: Any, dropout: float, causal: bool, scale: Any
) -> Value:
    need(not dropout, f"dropout_p={dropout}")
    (*batch, tokens, size), keys = q.shape, k.shape[-2]
    scale = size**-0.5 if scale is None else scale
    is_plain = len(batch) == 2 and k.shape == v.shape and q.shape[:2] == k.shape[:2]
    if is_plain and not (mask or causal or size % TILE):  # ttnn's own takes only whole tiles
        heads = tt.transformer.scaled_dot_product_attention(
            *_heads(tt, q, k, v),
            is_causal=False,
            scale=scale,
            program_config=attention_config(tt, tt.cores, keys, size),
            compute_kernel_config=tt.arithmetic,
        )
        stored = batch[0], tokens, batch[1] * size
        joined = tt.value(tt.transformer.concatenate_heads(heads), stored)
        return joined.reshape(batch[0], tokens, batch[1], size).permute(0, 2, 1, 3)
    scores = multiply(tt, _product(tt, q, _reorder("transpose", tt, k, -1, -2)), scale)
    if causal:
        mask = tt.host("torch.full({}, -1e9).triu(1)", (tokens, keys), (tokens, keys))
    elif mask and mask.view.dtype == torch.bool:
        mask = multiply(tt, each("subtract", tt, mask, 1.0), 1e9)
    elif mask:
        mask = clamp(tt, mask, -1e9, None)  # float32's least is not finite in bfloat16
    return _product(tt, softmax(tt, each("add", tt, scores, mask) if mask else scores, -1), v)


def _heads(tt: Program, *qkv: Value) -> list[Any]:
    """Where three linear layers make the heads from one input, join them into one."""
    count, heads, tokens, size = qkv[0].shape
    stored = count, tokens, heads * size
    if not all(
        _is_linear(x)
        and x.call.args[0] is qkv[0].call.args[0]
        and (x.shape, x.stored[-1]) == (qkv[0].shape, heads * size)
        and x.view.transpose(1, 2).is_contiguous()
        for x in qkv
    ):
        return [*qkv]
    inputs, weights, biases = zip(*(x.call.operands for x in qkv), strict=True)
    zeros, width = tt.host("torch.zeros({})", stored[2:], stored[2]), 3 * stored[2]
    weight = tt.host("torch.cat([{}, {}, {}])", (width, weights[0].shape[1]), *weights)
    bias = tt.host("torch.cat([{}, {}, {}])", (width,), *(bias or zeros for bias in biases))
    joined = linear(tt, inputs[0], weight, bias).tiles((count, tokens, width))
    split = tt.transformer.split_query_key_value_and_split_heads
    parts = split(joined, num_heads=heads, transpose_key=False)
    return [tt.emit("{}[{}]", parts, index, inline=True) for index in range(3)]


# Pictures. ttnn takes and returns them as (1, 1, pictures * height * width, channels).


def _pixels(x: Value) -> Call:
    need(len(x.shape) == 4, "a picture without a batch")
    return x.permute(0, 2, 3, 1).tiles((1, 1, x.view.numel() // x.shape[1], x.shape[1]))


def _picture(tt: Program, call: Call) -> Value:
    count, channels, height, width = tt.out.shape
    rows = tt.value(call, (1, 1, count * height * width, channels))
    return rows.reshape(count, height, width, channels).permute(0, 3, 1, 2)


def _pair(sizes: Shape) -> tuple[int, int]:
    return sizes[0], sizes[-1]


@rule("conv2d")
def conv2d(tt: Program, x: Value, weight: Value, bias: Any, *geometry: Any) -> Value:
    (stride, padding, dilation, groups), (outputs, _, *kernel) = geometry, weight.shape
    need(len(x.shape) == 4, "a picture without a batch")
    need(all(v.call.constant for v in (weight, bias) if v), "weights that are computed")
    if isinstance(padding, str):
        need(padding == "valid" or all(k % 2 for k in kernel), "padding='same' with an even kernel")
        reach = [d * (k // 2) for d, k in zip(_pair(dilation), kernel, strict=True)]
        padding = reach if padding == "same" else [0]
    (count, channels, height, width), (rows, columns) = x.shape, tt.out.shape[2:]
    is_plain = (groups, max(padding), max(dilation), _pair(stride)) == (1, 0, 1, (*kernel,))
    is_whole = (rows * kernel[0], columns * kernel[1]) == (height, width)
    if is_plain and is_whole and (kernel == [1, 1] or not x.on_device):  # a matmul of patches
        patches = x.reshape(count, channels, rows, kernel[0], columns, kernel[1])
        patches = patches.permute(0, 2, 4, 1, 3, 5).reshape(count, rows * columns, -1)
        result = linear(tt, patches, weight.reshape(outputs, -1), bias)
        return result.reshape(count, rows, columns, outputs).permute(0, 3, 1, 2)
    bias = bias or tt.host("torch.zeros({})", (outputs,), outputs)
    # In L1, the small tables that a convolution needs would pile up with each new shape.
    config = tt.Conv2dConfig(weights_dtype=getattr(tt, tt.weights), config_tensors_in_dram=True)
    call = tt.conv2d(
        input_tensor=_pixels(x),
        # ttnn lays these out to suit the input, so each convolution keeps a pair of its own.
        weight_tensor=tt.emit("put", weight.arranged(weight.shape), tt.weights, on_host=True),
        bias_tensor=tt.emit("put", bias.arranged((1, 1, 1, outputs)), on_host=True),
        device=tt.device,
        in_channels=channels,
        out_channels=outputs,
        batch_size=count,
        input_height=height,
        input_width=width,
        kernel_size=tuple(kernel),
        stride=_pair(stride),
        padding=_pair(padding),
        dilation=_pair(dilation),
        groups=groups,
        conv_config=config,
        compute_config=tt.arithmetic,
        return_weights_and_bias=True,
    )
    return _picture(tt, call)


def _pool(name: str, tt: Program, x: Value, kernel: Shape, stride: Shape, padding: Shape) -> Value:
    rows = tt.to_layout(_pixels(x), tt.ROW_MAJOR_LAYOUT)
    count, channels, height, width = x.shape
    window = _pair(kernel), _pair(stride or kernel), _pair(padding)
    options = {"dilation": (1, 1)} if name == "max_pool2d" else {}
    pooled = getattr(tt, name)(rows, count, height, width, channels, *window, **options)
    in_dram = tt.to_memory_config(pooled, tt.DRAM_MEMORY_CONFIG)  # it comes spread over the cores
    return _picture(tt, tt.to_layout(in_dram, tt.TILE_LAYOUT))


RULES |= {name: partial(_pool, name) for name in ("max_pool2d", "avg_pool2d")}


@rule("adaptive_avg_pool2d _adaptive_avg_pool2d")
def adaptive_avg_pool2d(tt: Program, x: Value, size: Shape) -> Value:
    if [*size] == [1, 1]:
        return _reduce("mean", tt, x, (-2, -1))
    window, left = zip(*map(divmod, x.shape[-2:], size), strict=True)
    need(not any(left), "windows of unequal sizes")
    return _pool("avg_pool2d", tt, x, window, window, (0, 0))


@rule("upsample_nearest2d")
def upsample(tt: Program, x: Value, size: Any, *scales: Any) -> Value:
    count, channels, height, width = x.shape
    zoom, left = zip(*map(divmod, tt.out.shape[2:], (height, width)), strict=True)
    scales = (*scales[0],) if isinstance(scales[0], list) else scales
    need(not any(left) and not any(scale % 1 for scale in scales if scale), "a fractional scale")
    rows = tt.to_layout(_pixels(x), tt.ROW_MAJOR_LAYOUT)
    larger = tt.upsample(tt.reshape(rows, (count, height, width, channels)), zoom)
    rows = tt.reshape(larger, (1, 1, tt.out.numel() // channels, channels))
    return _picture(tt, tt.to_layout(rows, tt.TILE_LAYOUT))
