"""Render a graph, and show it in a notebook with pictures beside it."""

import base64
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from IPython.display import display
from PIL import Image

from ditlab.common._output import USUAL_FONT, make_grid

_WIDEST = 780  # pixels, which a notebook's column holds


def import_graphviz() -> Any:
    try:
        import pygraphviz
    except ImportError as error:
        raise ImportError("Drawing a trace needs `pip install 'pygraphviz>=2'`.") from error
    return pygraphviz


def dot_to_svg(dot: str) -> str:
    """Lay out a graph in Graphviz's DOT language with pygraphviz, which needs no `dot` program."""
    graph, stderr = import_graphviz().AGraph(string=dot), os.dup(2)
    try:
        # The wheel's own fontconfig complains, from C, about newer systems' font settings.
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            return graph.draw(format="svg", prog="dot").decode()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def show_svg(svg: str, beside: Sequence[Image.Image] = ()) -> None:
    """Show Graphviz's SVG text inline. `beside` are pictures for a column at its right."""
    found = re.search(r'<svg width="([\d.]+)pt" height="([\d.]+)pt"', svg)
    if not found:
        raise ValueError("show_svg takes SVG text from Graphviz, such as Trace.svg() returns.")
    width, height = (round(float(points) * 4 / 3) for points in found.groups())
    body = re.sub(r"<!--.*?-->\n?", "", svg[found.start() :], flags=re.DOTALL)
    if beside:
        column, png = make_grid(beside, columns=1, size=192), io.BytesIO()
        column.save(png, "PNG")
        body += (
            f'<image x="{width + 16}" width="{column.width}" height="{column.height}" '
            f'href="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"/>'
        )
        width, height = width + 16 + column.width, max(height, column.height)
    scale = min(1, _WIDEST / width)
    page = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width * scale:.0f}" '
        f'height="{height * scale:.0f}" '
        f'viewBox="0 0 {width} {height}">{body}</svg>'
    )
    # JupyterLab shows no SVG until a notebook is trusted, and then takes the PNG.
    output = {"image/svg+xml": page, "image/png": _to_png(page), "text/plain": "<graph>"}
    size = {"width": round(width * scale), "height": round(height * scale)}
    display(output, raw=True, metadata={"image/png": size})


def _to_png(svg: str) -> str:
    try:
        import resvg_py
    except ImportError as error:
        raise ImportError("Showing a graph needs `pip install resvg-py`.") from error
    serif = str(Path(USUAL_FONT).with_name("STIXGeneral.ttf"))  # as narrow as Graphviz's Times
    drawn = resvg_py.svg_to_bytes(
        svg,
        background="white",
        zoom=1.5,
        dpi=96,
        skip_system_fonts=True,
        font_files=[USUAL_FONT, serif],
        serif_family="STIXGeneral",
    )
    png = io.BytesIO()
    Image.open(io.BytesIO(bytes(drawn))).convert("RGB").quantize().save(png, "PNG", optimize=True)
    return base64.b64encode(png.getvalue()).decode()
