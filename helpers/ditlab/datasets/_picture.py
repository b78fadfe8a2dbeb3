"""Read one picture, in any format that Pillow knows, as an upright sRGB square."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image, ImageOps

from ditlab.common._images import upright

# The largest phone sensors have 200 million pixels, and pixel-shift cameras write 400 million.
MAX_PIXELS = 500_000_000
# Pillow would run Ghostscript on the first. The others it recognises, and cannot decode.
_NOT_READ = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
# Pictures that Pillow cannot read. They count as pictures, so that they stop the run.
_FOREIGN = {".heic", ".heif", ".jxl", ".svg", ".dng", ".cr2", ".cr3", ".nef", ".arw"}


def is_picture(path: Path) -> bool:
    """Say whether a file is a picture by its content, or is meant to be one by its suffix."""
    suffix = path.suffix.lower()
    if not path.is_file():
        return False
    if suffix in _FOREIGN or Image.registered_extensions().get(suffix) in _formats():
        return True
    with suppress(Exception), _opened(path):  # Pillow's parsers raise many kinds
        return True
    return False


def read_picture(path: Path, size: int) -> Image.Image:
    try:
        with _opened(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(
                    f"{image.width}x{image.height} is above the limit of {MAX_PIXELS:,} pixels"
                )
            image.draft(None, (2 * size, 2 * size))  # a JPEG decodes faster at a smaller scale
            return ImageOps.fit(upright(image), (size, size), Image.Resampling.LANCZOS)
    except Image.UnidentifiedImageError:
        raise ValueError("it is damaged, or in a format that Pillow does not read") from None


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_READ]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    # Pillow's own limit, which it takes only from this global, is below a phone camera's output.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(path, formats=_formats()) as image:
            yield image
    finally:
        Image.MAX_IMAGE_PIXELS = limit
