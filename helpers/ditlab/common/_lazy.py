"""Import a package's public names when they are first used.

The lazy-loader library does this, but `import ditlab` must work with nothing else installed: a
notebook imports it in order to install the rest, and a bundle's requirements are fixed for good.
"""

import ast
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any


def attach_stub(file: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return `__getattr__`, `__dir__` and `__all__` for the imports in a package's .pyi file."""
    stub = ast.parse(Path(file).with_suffix(".pyi").read_bytes())
    imports = [line for line in stub.body if isinstance(line, ast.ImportFrom)]
    homes = {alias.name: str(line.module) for line in imports for alias in line.names}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"{Path(file).parent.name} has no attribute {name!r}", name=name)
        if homes[name] == "ditlab":
            return importlib.import_module(f"ditlab.{name}")
        return getattr(importlib.import_module(homes[name]), name)

    return get, lambda: sorted(homes), [name for name in homes if homes[name] != "ditlab"]
