"""Read pictures' captions: from a file beside each, or from a table, as the Hub's sets have."""

import csv
import io
import json
import os
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

_SUFFIXES = (".txt", ".caption")
_NOTES = ("readme", "license", "licence", "notice")
_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_COLUMNS = ("text", "caption", "prompt")


def read_captions(pictures: Sequence[Path]) -> list[str | None]:
    """Return the caption of each picture, `a.png`: in `a.txt`, `a.png.txt`, a table, or None."""
    unread: list[str] = []
    captions = _from_files(pictures, unread)
    places = {_place(picture): number for number, picture in enumerate(pictures)}
    parents = {Path(os.path.normpath(picture.absolute())).parent for picture in pictures}
    folders = {above for parent in parents for above in (parent, *parent.parents)}
    tables = [folder / name for folder in sorted(folders, reverse=True) for name in _TABLES]
    for table in filter(Path.is_file, tables):  # the nearest first
        try:
            rows = _rows(table)
        except (ValueError, OSError, csv.Error) as error:
            unread.append(f"{table} ({error})")
            continue
        for name, text in rows:
            if (number := places.get(_place(table.parent / name))) is None:
                unread += [] if (table.parent / name).exists() else [f"{name} in {table.name}"]
            elif text and captions[number] in (None, text):
                captions[number] = text
            else:  # empty, or the second for its picture
                unread.append(f"{name} in {table.name}")
    if unread:
        warnings.warn(
            f"Not read as captions: {', '.join(unread[:10])}. A picture has one caption: in a .txt "
            'file with its name, or else in metadata.jsonl, as {"file_name": ..., "text": ...}.',
            stacklevel=3,
        )
    return captions


def _from_files(pictures: Sequence[Path], unread: list[str]) -> list[str | None]:
    owners: dict[tuple[Path, str], list[Path]] = {}
    for file in sorted(f for folder in {p.parent for p in pictures} for f in folder.iterdir()):
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith("."):
            owners.setdefault((file.parent, _plain(file.stem)), []).append(file)
    captions, used = [], set()
    for picture in pictures:
        keys = dict.fromkeys((picture.parent, _plain(n)) for n in (picture.stem, picture.name))
        files = [file for key in keys for file in owners.get(key, [])]
        if len(texts := {" ".join(_text(file).split()) for file in files}) > 1:
            raise ValueError(
                f"{files[0]} and {files[1].name} both caption {picture.name}. Keep one."
            )
        captions.append(texts.pop() if texts else None)
        used.update(files)
    others = [file for (_, stem), files in owners.items() for file in files if stem not in _NOTES]
    unread += [file.name for file in others if file not in used]
    return captions


def _rows(table: Path) -> list[tuple[str, str]]:
    """Return each row's path, from the table's folder, and its caption."""
    if table.suffix == ".parquet":
        raise ValueError("save it as metadata.jsonl")
    lines = io.StringIO(_text(table))
    is_csv = table.suffix == ".csv"
    rows = list(csv.DictReader(lines) if is_csv else map(json.loads, filter(str.strip, lines)))
    if not all(isinstance(row, dict) and isinstance(row.get("file_name"), str) for row in rows):
        raise ValueError("a row has no file_name")
    if not (column := next((c for c in _COLUMNS if any(c in row for row in rows)), None)):
        raise ValueError(f"it has none of the columns {', '.join(_COLUMNS)}")
    texts = [" ".join(row[column].split()) if type(row.get(column)) is str else "" for row in rows]
    return list(zip((row["file_name"].replace("\\", "/") for row in rows), texts, strict=True))


def _place(path: Path) -> str:
    """Not `resolve`: in the Hub's cache, equal pictures are links to one file."""
    return _plain(os.path.normpath(path.absolute()))


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _text(file: Path) -> str:
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text or text.startswith("{\\rtf"):
        raise ValueError(f"{file} is not plain text in UTF-8. Save it again as that.")
    if not text.strip():
        raise ValueError(f"{file} is empty. Write the picture's caption in it, or remove it.")
    return text
