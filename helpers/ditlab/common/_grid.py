"""Lay pictures out in a captioned grid."""

import base64
import io
import math
from collections.abc import Iterable
from pathlib import Path

import matplotlib
from IPython.core.getipython import get_ipython
from IPython.display import display
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ditlab.common._checks import whole_number

_GAP = 4
_CAPTION_HEIGHT = 20


def make_grid(
    images: Iterable[Image.Image] | Image.Image,
    captions: Iterable[object] | str | None = None,
    *,
    columns: int = 4,
    size: int | None = None,
) -> Image.Image:
    """Return PIL images as one picture, row by row. `size` scales each to that many pixels."""
    tiles = [images] if isinstance(images, Image.Image) else list(images)
    if not tiles or not all(isinstance(tile, Image.Image) for tile in tiles):
        raise ValueError("A grid needs one or more PIL images. Make them with ditlab.decode.")
    texts = _texts(captions, len(tiles))
    columns = min(whole_number("columns", columns, 1), len(tiles))
    if size is not None:
        tiles = [ImageOps.contain(tile, (whole_number("size", size, 1),) * 2) for tile in tiles]

    width, height = max(tile.width for tile in tiles), max(tile.height for tile in tiles)
    across, down = width + _GAP, height + _GAP + (_CAPTION_HEIGHT if any(texts) else 0)
    rows = math.ceil(len(tiles) / columns)
    grid = Image.new("RGB", (columns * across + _GAP, rows * down + _GAP), "white")
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 12)
    draw = ImageDraw.Draw(grid)
    for index, (tile, text) in enumerate(zip(tiles, texts, strict=True)):
        left, top = _GAP + index % columns * across, _GAP + index // columns * down
        tile = tile.convert("RGBA")
        grid.paste(
            tile, (left + (width - tile.width) // 2, top + (height - tile.height) // 2), tile
        )
        while len(text) > 1 and font.getlength(text) > width:
            text = text[:-2] + "…"
        draw.text((left + width / 2, top + height + 3), text, "black", font, anchor="ma")
    return grid


def show_grid(
    images: Iterable[Image.Image] | Image.Image,
    captions: Iterable[object] | str | None = None,
    *,
    columns: int = 4,
    size: int | None = None,
) -> None:
    """Show `make_grid`'s picture: inline in a notebook, and otherwise in the system's viewer."""
    grid = make_grid(images, captions, columns=columns, size=size)
    if not hasattr(get_ipython(), "kernel"):
        grid.show()
        return
    # JPEG, since a saved notebook full of PNGs is five times as large.
    buffer = io.BytesIO()
    grid.save(buffer, "JPEG", quality=90, subsampling=0)
    jpeg = base64.b64encode(buffer.getvalue()).decode()
    display({"image/jpeg": jpeg, "text/plain": f"<grid, {grid.width}x{grid.height} px>"}, raw=True)


def _texts(captions: Iterable[object] | str | None, count: int) -> list[str]:
    if captions is None:
        return [""] * count
    captions = captions.tolist() if hasattr(captions, "tolist") else captions
    is_many = isinstance(captions, Iterable) and not isinstance(captions, str)
    texts = [" ".join(str(text).split()) for text in (captions if is_many else [captions])]
    if len(texts) != count:
        raise ValueError(f"There are {count} images but {len(texts)} captions. Give one for each.")
    return texts
