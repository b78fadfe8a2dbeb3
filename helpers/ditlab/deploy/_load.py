"""Open a bundle of either kind, from a folder or a zip file."""

import errno
import tempfile
import zipfile
from pathlib import Path

from ditlab.common._files import PathLike
from ditlab.deploy import _bundle
from ditlab.deploy._dit import DiTModel
from ditlab.deploy._flux import Model


def load(folder: PathLike) -> Model | DiTModel:
    """Check and open a bundle: its folder, or a zip file of that folder."""
    path = Path(folder).expanduser()
    if not path.is_file():
        return _model(path)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with zipfile.ZipFile(path) as archive:
                archive.extractall(scratch)
        except Exception as error:  # each kind of compression has its own
            if getattr(error, "errno", None) in (errno.EACCES, errno.ENOSPC):
                raise
            raise ValueError(
                f"{path} is cut off, damaged, or not a zip file ({error}). Copy it again, or pass "
                "a bundle's folder."
            ) from None
        found = [manifest.parent for manifest in Path(scratch).rglob(_bundle.MANIFEST)]
        if len(found) != 1:
            raise ValueError(f"{path} holds {len(found)} bundles. Pass a zip file of exactly one.")
        return _model(found[0])


def _model(folder: Path) -> Model | DiTModel:
    return DiTModel(folder) if _bundle.kind_of(folder) == "dit" else Model(folder)
