"""Work out which files of a folder are pictures, and which class each belongs to."""

import fnmatch
import re
from pathlib import Path

from ditlab.datasets._picture import is_picture

type Classes = dict[str, list[Path]]

# Captions, notes, and what operating systems and tools leave beside pictures.
_SIDE_FILES = """
    *.txt *.caption *.md *.json *.jsonl *.csv *.tsv *.xml *.xmp *.aae *.yaml *.yml *zone.identifier
    readme license licence thumbs.db desktop.ini icon? ._* .ds_store .git* .cache .trash* .localized
    .ipynb_checkpoints .thumbnails __macosx __pycache__ @eadir
""".split()  # noqa: SIM905
_SPLIT = r"train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev"


def find_classes(root: Path, as_is: bool) -> tuple[Classes, list[str]]:
    """Return each class's files, and what the user should be told."""
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder at {root.absolute()}. Check the path.")
    left_out: list[str] = []
    folders, loose = _entries(root, left_out)
    found = {one.name: _pictures_under(one, [root.resolve()], left_out) for one in folders}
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
    _check_no_picture_is_shared(classes)
    return (classes, notices) if as_is else _second_look(root, classes, notices)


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
        inner, more = find_classes(root / first, as_is=False)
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
        elif is_picture(entry):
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
    return pictures + [file for one in folders for file in _pictures_under(one, seen, left_out)]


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
