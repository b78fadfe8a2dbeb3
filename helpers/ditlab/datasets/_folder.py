"""Read a folder of pictures as people really keep them."""

import io
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps

from ditlab.common._checks import whole_number
from ditlab.common._files import PathLike
from ditlab.common._output import progress_bar

# The largest phone sensors have 200 million pixels, and pixel-shift cameras write 400 million.
MAX_PIXELS = 500_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "TGA")
# Pictures that Pillow cannot read. They count as pictures, so that none is dropped in silence.
_FOREIGN = {".heic", ".heif", ".jxl", ".svg", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
_CLUTTER = {"__macosx", "__pycache__", "@eadir"}


class Pictures(NamedTuple):
    """Square RGB pictures with, for each, its class number and its file."""

    images: list[Image.Image]
    labels: torch.Tensor
    class_names: list[str]
    paths: list[Path]


def read_folder(folder: PathLike, size: int = 128, *, progress: bool = True) -> Pictures:
    """Read a folder with a subfolder for each class, or with no subfolders for a single class.

    Each picture is turned upright, converted to sRGB on white, and cropped to its central square
    at `size` pixels. Hidden files, and files that are not pictures, are passed over.
    """
    size = whole_number("size", size, 16)
    if size % 16:
        raise ValueError(f"size must be a multiple of 16, such as {size // 16 * 16}, not {size}.")
    classes = _find_classes(Path(folder).expanduser())
    paths = [path for files in classes.values() for path in files]
    images, problems = [], []
    with progress_bar("Reading", len(paths), progress) as bar:
        for path in paths:
            try:
                images.append(_read_picture(path, size))
            except Exception as error:  # Pillow's decoders raise many kinds
                problems.append(f"\n  {path}: {error}")
            bar.update()
    if problems:
        raise ValueError(
            f"{len(problems)} of {len(paths)} pictures cannot be read. Remove them, or save them "
            f"again as JPEG or PNG:{''.join(problems[:20])}"
        )
    labels = [number for number, files in enumerate(classes.values()) for _ in files]
    return Pictures(images, torch.tensor(labels), list(classes), paths)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _CLUTTER


def _pictures_under(folder: Path, suffixes: set[str]) -> list[Path]:
    found, seen = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_raise):
        seen.add(Path(parent).resolve())
        folders[:] = [
            name
            for name in sorted(folders)
            if not _is_clutter(name) and Path(parent, name).resolve() not in seen
        ]
        paths = (Path(parent, name) for name in sorted(files) if not _is_clutter(name))
        found += [path for path in paths if path.suffix.lower() in suffixes]
    return found


def _raise(error: OSError) -> None:
    raise error


def _find_classes(root: Path) -> dict[str, list[Path]]:
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder at {root.absolute()}. Check the path.")
    known = Image.registered_extensions()
    suffixes = _FOREIGN | {suffix for suffix in known if known[suffix] in _FORMATS}
    loose, classes = [], {}
    for entry in sorted(root.iterdir(), key=lambda path: path.name):
        if _is_clutter(entry.name):
            continue
        if entry.is_dir():
            classes[entry.name] = _pictures_under(entry, suffixes)
        elif entry.suffix.lower() in suffixes:
            loose.append(entry)
    filled = {name: files for name, files in classes.items() if files}
    if loose and filled:
        raise ValueError(
            f"{root} has class folders, such as {next(iter(filled))}, and also pictures outside "
            f"them, such as {loose[0].name}. Move each of those into its class's folder."
        )
    if not loose and not filled:
        raise ValueError(f"{root} holds no pictures. Add JPEG, PNG or WebP files.")
    if filled and (empty := sorted(classes.keys() - filled.keys())):
        warnings.warn(f"Left out folders with no pictures: {', '.join(empty)}", stacklevel=3)
    return filled or {root.resolve().name: loose}


def _read_picture(path: Path, size: int) -> Image.Image:
    # Pillow's own limit, which it takes only from this global, is below a phone camera's output.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        Image.init()
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(
                    f"{image.width}x{image.height} is above the limit of {MAX_PIXELS:,} pixels"
                )
            image.draft(None, (2 * size, 2 * size))  # a JPEG decodes faster at a smaller scale
            upright = ImageOps.exif_transpose(image)
        return ImageOps.fit(to_rgb(upright), (size, size), Image.Resampling.LANCZOS)
    except Image.UnidentifiedImageError:
        raise ValueError("it is damaged, or in a format that Pillow does not read") from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit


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
