"""Trace any torch function into a table and a picture."""

import dataclasses
import difflib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from ditlab.common._checks import whole_number
from ditlab.tenstorrent._ttnn import import_ttnn
from ditlab.tenstorrent.tracing._draw import calls_in, to_svg
from ditlab.tenstorrent.tracing._record import Op, Recorder


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What one call did.

    Attributes:
        output: the call's result, with plain tensors.
        ops: a row for each torch op, in the order they ran: `op`, `module`, `input_shapes`,
            `output_shapes` and `flops`. FLOPs are those of matmuls, convolutions and
            attention, with a multiply-add as 2.
        uncounted: the kernels that may be heavy, and whose FLOPs are not known and count as 0.
    """

    output: Any
    ops: pd.DataFrame
    _root: Any
    uncounted: tuple[str, ...] = ()

    def svg(self, max_depth: int = 2, *, module: str = "") -> str:
        """Return the graph as SVG text, with modules opened down to `max_depth` levels.

        `module` is a path from `ops`, and draws only the first call of that module.
        """
        calls = {call.module.path: call for call in reversed([*_all_calls(self._root)])}
        if module and module not in calls:
            near = difflib.get_close_matches(module, calls) or sorted(calls)[:5]
            raise ValueError(f"No module {module!r} was called. Try one of {near}.")
        return to_svg(
            calls[module] if module else self._root, whole_number("max_depth", max_depth, 1)
        )

    def __repr__(self) -> str:
        more = f", not counting {', '.join(self.uncounted)}" if self.uncounted else ""
        return f"<Trace of {len(self.ops):,} ops, {self.ops.flops.sum() / 1e9:,.1f} GFLOP{more}>"


def _all_calls(call: Any) -> Iterator[Any]:
    for inner in calls_in(call):
        yield inner
        yield from _all_calls(inner)


def trace(fn: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Trace:
    """Call a module or function once, without gradients, under ttnn's tracer.

    No card is needed, and the model may be on the meta device. Afterwards torch, ttnn and the model
    are as they were.
    """
    if not callable(fn):
        raise ValueError(f"Pass the function and its inputs, as trace(model, x), not a {type(fn)}.")
    recorder = Recorder(import_ttnn(), fn)
    output, root = recorder.run(*inputs, **keywords)
    columns = [field.name for field in dataclasses.fields(Op)]
    ops = pd.DataFrame([vars(op) for op in recorder.ops], columns=columns)
    if uncounted := tuple(sorted(recorder.uncounted)):
        warnings.warn(f"The FLOPs of {', '.join(uncounted)} were not counted.", stacklevel=2)
    return Trace(output, ops.astype({"flops": "int64"}), root, uncounted)
