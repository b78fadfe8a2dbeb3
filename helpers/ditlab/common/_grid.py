"""Lay pictures out in a captioned grid."""

import base64
import functools
import io
import math
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import matplotlib
from IPython.core.getipython import get_ipython
from IPython.display import display
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ditlab.common._checks import whole_number

USUAL_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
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
    draw = ImageDraw.Draw(grid)
    undrawn: dict[str, str] = {}
    for index, (tile, text) in enumerate(zip(tiles, texts, strict=True)):
        left, top = _GAP + index % columns * across, _GAP + index // columns * down
        tile = tile.convert("RGBA")
        grid.paste(
            tile, (left + (width - tile.width) // 2, top + (height - tile.height) // 2), tile
        )
        if not (font := _font_for(text)):
            text = undrawn.setdefault(text, f"({len(undrawn) + 1})")
            font = _font(USUAL_FONT)
        while len(text) > 1 and font.getlength(text) > width:
            text = text[:-2] + "…"
        draw.text((left + width / 2, top + height + 3), text, "black", font, anchor="ma")
    if undrawn:
        key = ", ".join(f"{number} {text}" for text, number in undrawn.items())
        notice = f"No font here has these captions' letters, so they are numbered: {key}. "
        warnings.warn(notice + "Install one, such as Debian's fonts-noto.", stacklevel=2)
    return grid


@functools.cache
def _font(path: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, 12)


def _font_for(text: str) -> ImageFont.FreeTypeFont | None:
    """Return matplotlib's usual font, or else the first on this machine with all these letters."""

    def candidates() -> Iterator[str]:
        yield USUAL_FONT
        yield from sorted(font_manager.findSystemFonts(), key=lambda one: "Regular" not in one)

    letters = {ord(one) for one in text if unicodedata.category(one) != "Cf"}
    for path in candidates():
        with suppress(OSError, RuntimeError):  # not a font, or one of fixed sizes
            if "lastresort" not in path.lower() and all(map(FT2Font(path).get_char_index, letters)):
                return _font(path)
    return None


def show_grid(
    images: Iterable[Image.Image] | Image.Image,
    captions: Iterable[object] | str | None = None,
    *,
    columns: int = 4,
    size: int | None = None,
) -> None:
    """Show `make_grid`'s picture: inline in a notebook, and otherwise in the system's viewer."""
    captions = list(captions) if isinstance(captions, Iterator) else captions
    images = [images] if isinstance(images, Image.Image) else list(images)
    grid = make_grid(images, captions, columns=columns, size=size)
    if not hasattr(get_ipython(), "kernel"):
        grid.show()
        return
    # JPEG, since a saved notebook full of PNGs is five times as large.
    buffer = io.BytesIO()
    grid.save(buffer, "JPEG", quality=90, subsampling=0)
    jpeg = base64.b64encode(buffer.getvalue()).decode()
    named = "; ".join(filter(None, dict.fromkeys(_texts(captions, len(images)))))
    alt = f"{len(images)} picture{'s' * (len(images) > 1)}" + (f": {named}" if named else "")
    output = {"image/jpeg": jpeg, "text/plain": f"<grid, {grid.width}x{grid.height} px>"}
    display(output, raw=True, metadata={"image/jpeg": {"alt": alt}})


def _texts(captions: Iterable[object] | str | None, count: int) -> list[str]:
    if captions is None:
        return [""] * count
    captions = captions.tolist() if hasattr(captions, "tolist") else captions
    is_many = isinstance(captions, Iterable) and not isinstance(captions, str)
    texts = [
        unicodedata.normalize("NFC", " ".join(str(text).split()))
        for text in (captions if is_many else [captions])
    ]
    if len(texts) != count:
        raise ValueError(f"There are {count} images but {len(texts)} captions. Give one for each.")
    return texts
