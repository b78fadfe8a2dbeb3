"""Read a folder of pictures as people really keep them."""

import fnmatch
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageOps

from ditlab.common._checks import whole_number
from ditlab.common._files import PathLike
from ditlab.common._images import upright
from ditlab.common._output import progress_bar
from ditlab.datasets._captions import read_captions
from ditlab.dit._labels import CLASS_NAMES_KEY, FOLDERS_IN_USE

type Classes = dict[str, list[Path]]

# Captions, notes, and what operating systems and tools leave beside pictures.
_SIDE_FILES = """
    *.txt *.caption *.md *.json *.jsonl *.csv *.tsv *.xml *.xmp *.aae *.yaml *.yml *zone.identifier
    readme license licence thumbs.db desktop.ini icon? ._* .ds_store .git* .cache .trash* .localized
    .ipynb_checkpoints .thumbnails __macosx __pycache__ @eadir
""".split()  # noqa: SIM905
_SPLIT = r"train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev"
# Where kohya's scripts and DreamBooth keep pictures of everything but the subject.
_REGULARISATION = r"reg(ulari[sz]ation)?([-_ ]?(images?|img|data))?|class[-_]images"
# The largest phone sensors have 200 million pixels, and pixel-shift cameras write 400 million.
MAX_PIXELS = 500_000_000
# Pillow would run Ghostscript on the first. The others it recognises, and cannot decode.
_NOT_READ = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
# Pictures that Pillow cannot read. They count as pictures, so that they stop the run.
_FOREIGN = {".heic", ".heif", ".jxl", ".svg", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
# Tensor operations that choose, reorder or copy values, and never change one.
_KEEP_VALUES = """
    __getitem__ __deepcopy__ clone detach contiguous to cpu cuda pin_memory type long int float
    cat concat concatenate hstack stack split tensor_split chunk unbind narrow select index_select
    masked_select gather take sort unique flip roll repeat repeat_interleave tile expand view
    reshape flatten ravel squeeze unsqueeze
""".split()  # noqa: SIM905


class Pictures(NamedTuple):
    """Square RGB pictures with, for each, its class number and its file."""

    images: list[Image.Image]
    labels: torch.Tensor
    class_names: list[str]
    paths: list[Path]

    @property
    def captions(self) -> list[str | None]:
        """Each picture's, from the .txt file beside it or from metadata.jsonl, or else None."""
        return read_captions(self.paths)


def read_folder(
    folder: PathLike, size: int = 128, *, as_is: bool = False, progress: bool = True
) -> Pictures:
    """Read a folder with a subfolder for each class, or with no subfolders for a single class.

    Each picture is turned upright, converted to sRGB on white, and cropped to its central square
    at `size` pixels. A warning names whatever is left out, other than side files such as captions.

    Args:
        as_is: take each subfolder as a class, even one that looks like a split such as train/, like
            kohya's reg/, or like the wrapper that unzipping makes.
    """
    size = whole_number("size", size, 1)
    if size % 16 and size > 64:  # a smaller one is for a pixel DiT, and meets no VAE
        raise ValueError(f"size must be a multiple of 16, such as {size // 16 * 16}, not {size}.")
    classes, notices = _find_classes(Path(folder).expanduser(), as_is)
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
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
    numbers = [number for number, files in enumerate(classes.values()) for _ in files]
    labels = _named(torch.tensor(numbers), list(classes))
    FOLDERS_IN_USE[id(labels), tuple(classes)] = labels
    return Pictures(images, labels, list(classes), paths)


class FolderLabels(torch.Tensor):
    """Class numbers that keep their folder's class names as they are filtered, shuffled or joined.

    Any other operation, such as arithmetic, gives a plain tensor of bare numbers.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = func.__name__, args[0] if args else None
        parts: Sequence[Any] = first if isinstance(first, list | tuple) else [first]
        folders = [getattr(part, CLASS_NAMES_KEY, None) or [] for part in parts]
        classes = folders[0] if folders and all(folders) else None
        is_in_place = re.fullmatch(r"__setitem__|__i(add|sub|mul)__|[a-z][a-z_]*_", name)
        if classes and name in _KEEP_VALUES and any(other != classes for other in folders):
            classes = [*dict.fromkeys(c for folder in folders for c in folder)]
            args = ([_renumbered(part, classes) for part in parts], *args[1:])
        elif name in ("__reduce_ex__", "__deepcopy__", "__repr__", "__format__"):
            args = (_named(first, classes, torch.Tensor), *args[1:])  # so that torch.load opens it
        elif classes and is_in_place and getattr(args[-1], CLASS_NAMES_KEY, None) != classes:
            setattr(first, CLASS_NAMES_KEY, None)
        result = torch.Tensor.__torch_function__(func, (), args, kwargs)
        if not classes or name not in _KEEP_VALUES:
            return result
        if isinstance(result, tuple):  # after the values of sort and unique come their indices
            count = 1 if name in ("sort", "unique") else len(result)
            return type(result)([*(_named(x, classes) for x in result[:count]), *result[count:]])
        return _named(result, classes) if type(result) is torch.Tensor else result


def _named(numbers: Any, classes: list[str] | None, kind: type = FolderLabels) -> torch.Tensor:
    labels: torch.Tensor = numbers.as_subclass(kind)
    setattr(labels, CLASS_NAMES_KEY, classes)
    return labels


def _renumbered(labels: torch.Tensor, classes: list[str]) -> torch.Tensor:
    numbers = [classes.index(name) for name in getattr(labels, CLASS_NAMES_KEY)]
    return torch.tensor(numbers).to(labels)[labels.long()]


def _find_classes(root: Path, as_is: bool) -> tuple[Classes, list[str]]:
    """Return each class's files, and what the user should be told."""
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder at {root.absolute()}. Check the path.")
    left_out: list[str] = []
    folders, loose = _entries(root, left_out)
    found = {sub.name: _pictures_under(sub, [root.resolve()], left_out) for sub in folders}
    classes = {name: files for name, files in found.items() if files}
    if loose and classes:
        raise ValueError(
            f"{root} has class folders, such as {next(iter(classes))}, and also pictures outside "
            f"them, such as {loose[0].name}. Move each of those into its class's folder."
        )
    notices = [f"Left out: {_some(left_out)}"] if left_out else []
    if not loose and not classes:
        raise ValueError(" ".join([f"{root} holds no pictures. Add JPEG or PNG files.", *notices]))
    if classes and (empty := sorted(found.keys() - classes.keys())):
        notices.append(f"Left out folders with no pictures: {_some(empty)}")
    if loose:
        return {root.resolve().name: loose}, notices
    classes = classes if as_is else _without_regularisation(root, classes, notices)
    _check_no_picture_is_shared(classes)
    return (classes, notices) if as_is else _second_look(root, classes, notices)


def _without_regularisation(root: Path, classes: Classes, notices: list[str]) -> Classes:
    folders = {file.parent.relative_to(root) for files in classes.values() for file in files}
    folders |= {above for folder in folders for above in folder.parents}
    found = {root / f for f in folders if re.fullmatch(_REGULARISATION, f.name.casefold())}
    kept = {name: [f for f in classes[name] if found.isdisjoint(f.parents)] for name in classes}
    if not found or not any(kept.values()):
        return classes
    notices.append(
        f"Left out {_some(sorted(map(str, found)))}: regularisation pictures show what the subject "
        "is not. Training's keep does their job. If they are a class, pass as_is=True."
    )
    return {name: files for name, files in kept.items() if files}


def _second_look(root: Path, classes: Classes, notices: list[str]) -> tuple[Classes, list[str]]:
    """The subfolders may be splits, or one wrapper, with the real classes a level further down."""
    # Each subfolder's own subfolders with pictures. "" stands for pictures directly in it.
    below = {
        name: {"".join(file.relative_to(root / name).parts[:-1][:1]) for file in files}
        for name, files in classes.items()
    }
    nested = [name for name in classes if "" not in below[name]]
    if splits := _splits(below):
        train = next((name for name in splits if "train" in name.casefold()), splits[0])
        raise ValueError(
            f"{root} holds the splits {', '.join(splits)}, not classes. Pass one of them, such as "
            f"{root / train}. If they are classes, pass as_is=True."
        )
    first, *others = classes
    if not others and nested:
        inner, more = _find_classes(root / first, as_is=False)
        notice = (
            f"{root} holds only the folder {first}, so the classes are taken from inside it: "
            f"{_some([*inner])}. To make {first} the one class, pass as_is=True."
        )
        return inner, [*dict.fromkeys([*notices, notice, *more])]
    alike = len(nested) == len(classes) and all(below[name] == below[first] for name in others)
    if len(inside := sorted(below[first] - {""})) > 1 and (alike or not others):
        notices.append(
            f"{root} is read as the classes {_some([*classes])}. If {_some(inside)} are the "
            f"classes, pass a folder such as {root / first}. If not, pass as_is=True."
        )
    return classes, notices


def _splits(below: dict[str, set[str]]) -> list[str]:
    """A class may be called "train" or "test tube", so one such name is not enough."""
    exact = [name for name in below if re.fullmatch(rf"({_SPLIT})\d*", name.casefold())]
    partly = [name for name in below if re.search(rf"(\b|_)({_SPLIT})(\b|_|\d)", name.casefold())]
    holds_classes = any(len(below[name]) > 1 and "" not in below[name] for name in exact)
    if len(exact) > 1 or (holds_classes and len(below) > 1):
        return exact
    are_all_nested = not any("" in inside for inside in below.values())
    return partly if len(partly) > 1 and are_all_nested else []


def _entries(folder: Path, left_out: list[str]) -> tuple[list[Path], list[Path]]:
    """Return a folder's subfolders and its pictures, and note the rest in `left_out`."""
    folders, pictures = [], []
    for entry in sorted(folder.iterdir(), key=lambda path: path.name):
        name, is_hidden = entry.name.casefold(), entry.name.startswith(".")
        is_clutter = entry.is_file() or name[0] in "._@"  # a class may be called "icons"
        if is_clutter and any(fnmatch.fnmatchcase(name, pattern) for pattern in _SIDE_FILES):
            continue
        if is_hidden:
            left_out.append(f"{entry} (hidden)")
        elif not entry.exists():
            raise FileNotFoundError(
                f"{entry} is a link to {entry.readlink()}, which is not there. Mend or remove it."
            )
        elif entry.is_dir():
            folders.append(entry)
        elif _is_picture(entry):
            pictures.append(entry)
        else:
            left_out.append(f"{entry} (not a picture that Pillow reads)")
    return folders, pictures


def _pictures_under(folder: Path, seen: list[Path], left_out: list[str]) -> list[Path]:
    """`seen` starts with the root, and gains each folder, so that a class reads none twice."""
    if seen[0].is_relative_to(real := folder.resolve()):
        left_out.append(f"{folder} (a link that leads back to all the classes)")
        return []
    if real in seen:
        return []
    seen.append(real)
    folders, pictures = _entries(folder, left_out)
    return pictures + [file for sub in folders for file in _pictures_under(sub, seen, left_out)]


def _check_no_picture_is_shared(classes: Classes) -> None:
    owners: dict[Path, tuple[str, Path]] = {}
    for name, files in classes.items():
        for file in files:
            owner, other = owners.setdefault(file.resolve(), (name, file))
            if owner != name:
                raise ValueError(
                    f"Through a link, {file} and {other} are one picture, in the two classes "
                    f"{name} and {owner}. Remove the link."
                )


def _some(names: list[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _is_picture(path: Path) -> bool:
    """Say whether a file is a picture by its content, or is meant to be one by its suffix."""
    suffix = path.suffix.lower()
    if not path.is_file():
        return False
    if suffix in _FOREIGN or Image.registered_extensions().get(suffix) in _formats():
        return True
    with suppress(Exception), _opened(path):  # Pillow's parsers raise many kinds
        return True
    return False


def _read_picture(path: Path, size: int) -> Image.Image:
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
