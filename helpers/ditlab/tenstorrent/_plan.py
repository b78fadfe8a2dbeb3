"""Turn a trace into a porting plan."""

import math
from operator import attrgetter
from typing import Any

import pandas as pd

from ditlab.tenstorrent._device import TILE
from ditlab.tenstorrent._ttnn import import_ttnn, is_op
from ditlab.tenstorrent.tracing._trace import Trace

# ttnn's name: torch's names. Any other op keeps its name, if ttnn has an op of that name.
_SAME_AS = {
    "transformer.scaled_dot_product_attention": "scaled_dot_product_attention",
    "upsample": "interpolate",
    "slice": "getitem narrow select",
    "concat": "cat",
    "split": "split_with_sizes unbind",
    "reshape": "view view_as reshape_as flatten unflatten",
    "permute": "movedim",
    "transpose": "t T mT swapaxes",
    "typecast": "to float double half bfloat16 type type_as",
    "matmul": "mm bmm rmatmul",
    "linear": "addmm",
    "add": "radd iadd",
    "subtract": "sub isub",
    "multiply": "mul rmul imul",
    "divide": "div truediv itruediv",
}
_IN_TTNN = {torch: ttnn for ttnn, names in _SAME_AS.items() for torch in names.split()}


def plan(trace: Trace) -> pd.DataFrame:
    """Return a row for each kind of op in a trace, the most work first.

    The columns are `op`, `calls`, `flops`, `ttnn` (its counterpart, or None) and `padding`: the
    share of its inputs that would be padding in 32x32 tiles. An `einsum` is a matmul if it
    multiplies matrices, and so may have two rows.
    """
    if not isinstance(trace, Trace):
        raise ValueError(f"Pass what tenstorrent.trace returned, not a {type(trace).__name__}.")
    rows: dict[tuple[str, str | None], list[Any]] = {}
    for call in trace.ops.itertuples():
        rows.setdefault((call.op, _counterpart(call)), []).append(call)
    table = [
        (op, len(calls), sum(call.flops for call in calls), counterpart, _padding(calls))
        for (op, counterpart), calls in rows.items()
    ]
    table.sort(key=lambda row: (-row[2], row[0]))
    frame = pd.DataFrame(table, columns=["op", "calls", "flops", "ttnn", "padding"], dtype=object)
    return frame.astype({"calls": "int64", "flops": "int64", "padding": "float64"})


def _counterpart(call: Any) -> str | None:
    name = call.op.removesuffix("_")  # in place
    name = _einsum(call) if name == "einsum" else _IN_TTNN.get(name, name)
    try:
        found = attrgetter(name)(import_ttnn())
    except AttributeError:
        return None
    return f"ttnn.{name}" if is_op(found) else None


def _einsum(call: Any) -> str:
    if len(call.input_shapes) > 1:
        return "matmul" if call.flops else "multiply"
    keeps_all = sorted(call.input_shapes[0]) == sorted(call.output_shapes[0])
    return "permute" if keeps_all else "sum"


def _padding(calls: list[Any]) -> float:
    shapes = [shape for call in calls for shape in _as_in_ttnn(call)]
    tiled = sum(map(_tiled_size, shapes))
    return 1 - sum(map(math.prod, shapes)) / tiled if tiled else 0.0


def _as_in_ttnn(call: Any) -> list[tuple[int, ...]]:
    """Return the shapes of an op's inputs, weights aside. An image has a row for each pixel."""
    if call.op in ("conv2d", "group_norm", "interpolate") and len(call.input_shapes[0]) > 2:
        count, channels, *pixels = call.input_shapes[0]
        return [(count * math.prod(pixels), channels)]
    return call.input_shapes[:1] if call.op == "linear" else call.input_shapes


def _tiled_size(shape: tuple[int, ...]) -> int:
    *batch, rows, columns = (1, 1, *shape)
    return math.prod(batch) * (rows + -rows % TILE) * (columns + -columns % TILE)
