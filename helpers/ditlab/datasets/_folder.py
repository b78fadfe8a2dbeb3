"""Read a folder of pictures as people really keep them."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from ditlab.common._checks import whole_number
from ditlab.common._files import PathLike
from ditlab.common._output import progress_bar
from ditlab.datasets._captions import read_captions
from ditlab.datasets._classes import find_classes
from ditlab.datasets._picture import read_picture

_NAMES = "_ditlab_class_names"


class Pictures(NamedTuple):
    """Square RGB pictures with, for each, its class number and its file."""

    images: list[Image.Image]
    labels: torch.Tensor
    class_names: list[str]
    paths: list[Path]

    @property
    def captions(self) -> list[str | None]:
        """The text of the .txt file beside each picture, or None where there is none."""
        return read_captions(self.paths)


def names_behind(labels: Any) -> list[str] | None:
    """Return the folder's class names, if these are `read_folder`'s labels or a slice of them."""
    return getattr(labels, _NAMES, None) or getattr(getattr(labels, "_base", None), _NAMES, None)


def read_folder(
    folder: PathLike, size: int = 128, *, as_is: bool = False, progress: bool = True
) -> Pictures:
    """Read a folder with a subfolder for each class, or with no subfolders for a single class.

    Each picture is turned upright, converted to sRGB on white, and cropped to its central square
    at `size` pixels. A warning names whatever is left out, other than side files such as captions.

    Args:
        as_is: take each subfolder as a class, even one that looks like a split such as train/, or
            like the wrapper that unzipping makes.
    """
    size = whole_number("size", size, 16)
    if size % 16:
        raise ValueError(f"size must be a multiple of 16, such as {size // 16 * 16}, not {size}.")
    classes, notices = find_classes(Path(folder).expanduser(), as_is)
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    paths = [path for files in classes.values() for path in files]
    images, problems = [], []
    with progress_bar("Reading", len(paths), progress) as bar:
        for path in paths:
            try:
                images.append(read_picture(path, size))
            except Exception as error:  # Pillow's decoders raise many kinds
                problems.append(f"\n  {path}: {error}")
            bar.update()
    if problems:
        raise ValueError(
            f"{len(problems)} of {len(paths)} pictures cannot be read. Remove them, or save them "
            f"again as JPEG or PNG:{''.join(problems[:20])}"
        )
    labels = torch.tensor([number for number, files in enumerate(classes.values()) for _ in files])
    setattr(labels, _NAMES, list(classes))  # so that training can match them to a model's by name
    return Pictures(images, labels, list(classes), paths)
