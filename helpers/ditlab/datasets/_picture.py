"""Read one picture, in any format that Pillow knows, as an upright sRGB square."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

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
            return ImageOps.fit(_upright(image), (size, size), Image.Resampling.LANCZOS)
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


def _upright(image: Image.Image) -> Image.Image:
    """Turn by the orientation tag alone. Pillow would rewrite all tags, and fail on an odd one."""
    image.load()
    picture = to_rgb(image)
    picture.info = {}
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # no viewer would turn it
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
        picture.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # a broken profile is no reason to lose the picture
            srgb = ImageCms.createProfile("sRGB")
            managed = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
            image = managed or image
    return image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey levels down. Pillow's `convert` would clip nearly all of them to white."""
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((top for top in ranges if levels.max() <= top), levels.max())
    grey = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(np.uint8(255) * (levels != image.info["transparency"])))
    return grey
