"""A bundle on disk: write one safely, and check one before use. See docs/bundles.md.

Every file's name holds its hash, and only the manifest has a fixed name. So a new bundle can be
moved in beside the old one, and takes over at the moment that the manifest is replaced.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ditlab.common._files import PARTIAL, atomic, lock_path, locked

FORMAT, VERSION = "ditlab-bundle", 2
MANIFEST, REQUIREMENTS = "manifest.json", "requirements.txt"

_OURS = re.compile(
    r"(weights|(clip|t5)_tokenizer|(embed|predict|step|decode)(_\d+x\d+)?(_stablehlo)?)"
    r"-[0-9a-f]{12}\.\w+|" + re.escape(PARTIAL) + r"\w+"
)
_AGAIN = "Copy the bundle again, or export it anew."


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(manifest: dict[str, Any]) -> str:
    """Return the hash of everything in a manifest but that hash itself."""
    rest = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


@contextmanager
def writing(folder: Path, manifest: dict[str, Any], requirements: str) -> Iterator[Path]:
    """Yield a scratch folder. The files made there become the bundle in `folder`."""
    is_new, real = not folder.exists(), folder.resolve()
    if not is_new:
        _check_replaceable(folder)
    try:
        with locked(real / MANIFEST), _tidied(real):
            with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=real) as scratch:
                yield Path(scratch)
                files = {one.stem: _move_in(one, real) for one in sorted(Path(scratch).iterdir())}
            whole = {"format": FORMAT, "version": VERSION, **manifest, "files": files}
            with atomic(real / REQUIREMENTS) as pins, atomic(real / MANIFEST) as draft:
                pins.write_text(requirements, encoding="utf-8")
                draft.write_text(json.dumps(whole | {"sha256": seal(whole)}, indent=1), "utf-8")
    except BlockingIOError:
        raise
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"Could not write the bundle in {folder} ({error}). Any earlier one there is still "
            "whole. Check the disk's free space and the folder's permissions, then export again."
        ) from error
    finally:
        if is_new:
            with suppress(OSError):
                real.rmdir()  # succeeds only if nothing was written


@contextmanager
def _tidied(folder: Path) -> Iterator[None]:
    _remove_unlisted(folder)  # first too, since what a kill left may be what fills the disk
    try:
        yield
    finally:
        _remove_unlisted(folder)


def _check_replaceable(folder: Path) -> None:
    lock = lock_path(folder / MANIFEST).name
    if folder.is_dir() and all(_OURS.fullmatch(e.name) or e.name == lock for e in folder.iterdir()):
        return  # empty, or the remains of a first export that was killed
    try:
        _read_manifest(folder)
    except (OSError, ValueError) as error:
        raise FileExistsError(
            f"{folder} is not a bundle that can be replaced, and was left untouched. Export to a "
            f"new or empty folder. ({error})"
        ) from None


def _move_in(file: Path, folder: Path) -> dict[str, Any]:
    digest = _file_hash(file)
    entry = {"path": f"{file.stem}-{digest[:12]}{file.suffix}", "bytes": file.stat().st_size}
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())
    file.replace(folder / str(entry["path"]))
    return entry | {"sha256": digest}


def _remove_unlisted(folder: Path) -> None:
    """Delete our own files that the manifest does not list. A user's files stay."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        has_manifest = (folder / MANIFEST).exists()
        files = _read_manifest(folder)["files"] if has_manifest else {}
        listed = {files[name]["path"] for name in files}
        for entry in folder.iterdir():
            if _OURS.fullmatch(entry.name) and entry.name not in listed:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Pass a folder that jaxport.export wrote.")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is cut off or damaged ({error}). {_AGAIN}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(
            f"{path} is not a ditlab manifest. Pass a folder that jaxport.export wrote."
        )
    if manifest.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has bundle format version {manifest.get('version')!r}, and this ditlab reads "
            f"up to version {VERSION}. Upgrade ditlab to read a newer format."
        )
    return manifest


def kind_of(folder: Path) -> str:
    return _read_manifest(folder).get("kind", "flux")  # version 1 has no other


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Path]]:
    """Return a bundle's manifest, and its files by role, once all of them have proved whole."""
    manifest, paths = _read_manifest(folder), {}
    altered = ValueError(f"{folder / MANIFEST} has been altered. {_AGAIN}")
    try:
        for role, entry in manifest["files"].items():
            paths[role] = folder / entry["path"]
            if paths[role].resolve().parent != folder.resolve():
                raise ValueError(
                    f"{MANIFEST} points outside {folder}, to {entry['path']}. {_AGAIN}"
                )
    except (LookupError, TypeError, AttributeError):
        raise altered from None
    if manifest.get("sha256") != seal(manifest):
        raise altered
    for role, path in paths.items():
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing. {_AGAIN}")
        if (size := path.stat().st_size) < (expected := manifest["files"][role]["bytes"]):
            raise ValueError(f"{path} is cut off, at {size:,} of {expected:,} bytes. {_AGAIN}")
        if _file_hash(path) != manifest["files"][role]["sha256"]:
            raise ValueError(f"{path} has been altered: its checksum differs. {_AGAIN}")
    return manifest, paths
