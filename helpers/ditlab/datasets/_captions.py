"""Read the caption that lies beside a picture, as LoRA trainers and captioning tools write it."""

import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

_SUFFIXES = (".txt", ".caption")
_NOTES = ("readme", "license", "licence", "notice")
_TABLES = ("metadata.jsonl", "metadata.csv")


def read_captions(pictures: Sequence[Path]) -> list[str | None]:
    """Return each picture's caption, from `a.txt` or `a.png.txt` for `a.png`, or else None."""
    beside = [file for one in {p.parent for p in pictures} for file in one.iterdir()]
    beside = sorted(file for file in beside if not file.name.startswith("."))
    owners: dict[tuple[Path, str], list[Path]] = {}
    for file in beside:
        if file.suffix.lower() in _SUFFIXES:
            owners.setdefault((file.parent, _plain(file.stem)), []).append(file)

    captions, used = [], set()
    for picture in pictures:
        keys = dict.fromkeys((picture.parent, _plain(n)) for n in (picture.stem, picture.name))
        files = [file for key in keys for file in owners.get(key, [])]
        if len(texts := {*map(_read, files)}) > 1:
            raise ValueError(
                f"{files[0]} and {files[1].name} both caption {picture.name}. Keep one."
            )
        captions.append(texts.pop() if texts else None)
        used.update(files)

    unread = [f for (_, stem), files in owners.items() for f in files if stem not in _NOTES]
    unread += [file for file in beside if file.name.lower() in _TABLES]
    if names := [file.name for file in unread if file not in used]:
        warnings.warn(
            f"Not read as captions: {', '.join(names[:10])}. A caption is a .txt file with its "
            "picture's name.",
            stacklevel=3,
        )
    return captions


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _read(file: Path) -> str:
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text or text.startswith("{\\rtf"):
        raise ValueError(f"{file} is not plain text in UTF-8. Save it again as that.")
    if not text.strip():
        raise ValueError(f"{file} is empty. Write the picture's caption in it, or remove it.")
    return " ".join(text.split())
