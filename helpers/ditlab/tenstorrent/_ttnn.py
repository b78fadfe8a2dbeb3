"""Import the right ttnn quietly, or explain why it is not there."""

import importlib
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

DRIVER = Path("/dev/tenstorrent")
# Beside the simulator's library, it holds the ttnn that suits it. Under any other name, ttnn would
# take itself for a source checkout, and look for its kernels elsewhere.
PACKAGES = "site-packages"


def has_card() -> bool:
    """Say whether Tenstorrent's kernel driver has found a card."""
    return any(DRIVER.glob("[0-9]*"))


def simulator_library() -> Path | None:
    """Return the simulator that TT_METAL_SIMULATOR names. A card comes before it."""
    named = os.environ.get("TT_METAL_SIMULATOR")
    return Path(named).expanduser().absolute() if named and not has_card() else None


@contextmanager
def quiet(**more: str | None) -> Iterator[None]:
    """Turn ttnn's logs off, unless the user has set them, and set `more`, for the block only.

    None unsets a variable.
    """
    logs = {"LOGURU_LEVEL": "ERROR", "TT_LOGGER_LEVEL": "off"}
    values = {name: os.environ.get(name, value) for name, value in logs.items()} | more
    before = {name: os.environ.get(name) for name in values}
    try:
        _set(values)
        yield
    finally:
        _set(before)


def _set(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def import_ttnn() -> Any:
    """Return the ttnn module, imported without its start-up logs.

    With TT_METAL_SIMULATOR set, it is the ttnn that `install_simulator` put beside that library.
    A process keeps the first one that it imports.
    """
    library, path = simulator_library(), sys.path[:]
    if library and "ttnn" not in sys.modules and (library.parent / PACKAGES / "ttnn").is_dir():
        sys.path.insert(0, str(library.parent / PACKAGES))
    try:
        with quiet():
            ttnn = importlib.import_module("ttnn")
            importlib.import_module("ttnn.tracer")
    except ImportError as error:
        raise ImportError(
            f"ttnn cannot be imported ({error}). Tenstorrent builds it for x86-64 Linux with "
            f"Python 3.10 or 3.12, and this is {platform.machine()} {platform.system()} with "
            f"Python {platform.python_version()}. On such a Linux with Python 3.12, run `make "
            "setup`, or `pip install ttnn pygraphviz`. On Colab, choose a runtime version with "
            "Python 3.12; on Windows, use WSL; on macOS, a Linux container. Only notebooks 05, "
            "06 and 11 need it."
        ) from error
    finally:
        sys.path[:] = path
    return ttnn


def is_op(value: Any) -> bool:
    decorators = import_ttnn().decorators
    return isinstance(value, decorators.Operation | decorators.FastOperation)
