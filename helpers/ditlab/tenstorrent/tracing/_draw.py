"""Draw a part of ttnn's graph so that a person can read it: no weights, and one line a box."""

import html
import itertools
from collections.abc import Iterator
from typing import Any

from ditlab.tenstorrent.tracing._record import Call, Op
from ditlab.tenstorrent.tracing._show import dot_to_svg, import_graphviz

_STYLE = {"fontname": "DejaVu Sans,Verdana,sans-serif", "fontsize": 10}
_BUSY, _MODULE, _OP = "#ffd9a0", "#d7e7f7", "#f1f1f1"


def calls_in(call: Any) -> Iterator[Any]:
    """Yield ttnn's TorchModule operations directly inside one, in the order they ran."""
    operations = (call.graph.nodes[node]["operation"] for node in sorted(call.graph))
    return (one for one in operations if isinstance(getattr(one, "module", None), Call))


def _flops(operation: Any) -> int:
    if isinstance(getattr(operation, "module", None), Call):
        return sum(_flops(inner) for _, inner in operation.graph.nodes(data="operation"))
    return getattr(getattr(operation, "function", None), "flops", 0)


def _text(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return html.escape(printable).replace("\\", "\\\\")


def _label(title: str, shapes: Any, flops: int = 0) -> str:
    shown = ["\N{MULTIPLICATION SIGN}".join(map(str, shape)) or "scalar" for shape in shapes]
    note = ", ".join(shown[:2]) + (", …" if len(shown) > 2 else "")
    if flops:
        unit, size = ("G", 1e9) if flops >= 1e9 else ("M", 1e6)
        note += f" · {flops / size:,.1f} {unit}FLOP"
    return f'<{_text(title)} <font color="#555555"> {note} </font>>'


def to_svg(root: Any, max_depth: int) -> str:
    """Draw the inside of a TorchModule operation, opening modules down to `max_depth` levels."""
    picture = import_graphviz().AGraph(
        directed=True, ranksep=0.2, nodesep=0.2, labeljust="l", **_STYLE
    )
    picture.node_attr.update(shape="box", style="filled,rounded", height=0.25, **_STYLE)
    picture.node_attr.update(color="#999999", margin="0.1,0.03")
    picture.edge_attr.update(color="#777777", arrowsize=0.6)
    numbers = itertools.count()

    def box(frame: Any, label: str, colour: str, sources: list[str | None]) -> str:
        frame.add_node(name := f"n{next(numbers)}", label=label, fillcolor=colour)
        picture.add_edges_from((source, name) for source in sources if source)
        return name

    def inside(call: Any, frame: Any, given: list[str | None], depth: int) -> list[str | None]:
        """Draw a module's nodes. Return the box that each of its outputs comes from."""
        made = {(one.node, 0): source for one, source in zip(call.inputs, given, strict=True)}
        for node in sorted(call.graph):
            operation, shapes = (call.graph.nodes[node][key] for key in ("operation", "shapes"))
            edges = sorted(call.graph.in_edges(node, data=True), key=_input_number)
            sources = [made.get((start, edge["source_output_index"])) for start, _, edge in edges]
            flops = _flops(operation)
            if isinstance(op := getattr(operation, "function", None), Op):
                label = _label(op.op, op.output_shapes, flops)
                outputs = [box(frame, label, _BUSY if flops else _OP, sources)] * len(shapes)
            elif isinstance(module := getattr(operation, "module", None), Call):
                name = module.path.removeprefix(call.module.path + ".")
                title = f"{name}: {module.kind}" if name not in ("", module.kind) else module.kind
                if depth < max_depth and any(calls_in(operation)):
                    cluster = frame.add_subgraph(
                        name=f"cluster{next(numbers)}", label=f"<{_text(title)}>", color="#7aa5cf"
                    )
                    outputs = inside(operation, cluster, sources, depth + 1)  # type: ignore[assignment]
                else:
                    label = _label(title, shapes, flops)
                    outputs = [box(frame, label, _BUSY if flops else _MODULE, sources)] * len(
                        shapes
                    )
            else:
                continue
            made.update({(node, index): source for index, source in enumerate(outputs)})
        return [made.get((one.node, one.output_index)) for one in call.outputs]

    starts = [box(picture, _label("input", [one.shape]), "white", []) for one in root.inputs]
    ends = inside(root, picture, [*starts], 1)
    box(picture, _label("output", [one.shape for one in root.outputs]), "white", ends)
    return dot_to_svg(picture.string())


def _input_number(edge: Any) -> int:
    return edge[2]["sink_input_index"]
