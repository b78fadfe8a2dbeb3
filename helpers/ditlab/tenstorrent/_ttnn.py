"""Import ttnn quietly, or explain why it is not there."""

import importlib
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def quiet(**more: str) -> Iterator[None]:
    """Turn ttnn's logs off and set `more` variables, for the block only.

    A variable that is already set keeps its value.
    """
    values = {"LOGURU_LEVEL": "ERROR", "TT_LOGGER_LEVEL": "off", **more}
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def import_ttnn() -> Any:
    """Return the ttnn module, imported without its start-up logs."""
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
            "Python 3.12; on Windows, use WSL; on macOS, a Linux container. Only notebooks 05 "
            "and 06 need it."
        ) from error
    return ttnn
