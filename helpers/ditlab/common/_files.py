"""Where ditlab's files live, and how to write one without ever leaving half of it."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

type PathLike = str | os.PathLike[str]

PARTIAL = ".partial-"  # starts the name of unfinished work


def data_path(name: str = "") -> Path:
    """Return the path of a file that ships with ditlab, such as "mini_dit/model.safetensors"."""
    package = Path(__file__).resolve().parent
    in_wheel = package / "data"
    return (in_wheel if in_wheel.is_dir() else package.parents[1] / "data") / name


def cache_path(name: str) -> Path:
    """Return a place in the cache: DITLAB_CACHE, or else ditlab/ in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("DITLAB_CACHE") or user_cache / "ditlab").expanduser() / name


def output_path(name: str) -> Path:
    """Return a place for a notebook's result: in DITLAB_OUTPUT, or else in ./outputs."""
    folder = Path(os.environ.get("DITLAB_OUTPUT") or "outputs").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a scratch path; the file or new folder made there becomes `target` in one rename."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, because a rename is atomic only within one file system.
    scratch = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=target.parent))
    try:
        draft = scratch / target.name
        yield draft
        if draft.is_file():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        try:
            draft.replace(target)
        except OSError:
            # Another process may have finished the same folder first.
            if not (draft.is_dir() and target.is_dir()):
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
