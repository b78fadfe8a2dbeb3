"""Find the path, such as "decoder.mid_block", of each module that a traced function calls."""

import functools
import inspect
from typing import Any

from torch.nn import Module


class Paths:
    """Names a module by way of its caller, so that a shared one is named for each place of use."""

    def __init__(self, fn: Any) -> None:
        self.roots = roots = _roots(fn)
        self._callers = [(root, name if len(roots) > 1 else "") for root, name in roots.items()]
        self._inside = functools.cache(lambda parent: {m: n for n, m in parent.named_modules()})

    def enter(self, module: Module) -> str:
        path = type(module).__name__
        for caller, prefix in reversed(self._callers):
            if module in self._inside(caller):
                path = ".".join(filter(None, (prefix, self._inside(caller)[module])))
                break
        self._callers.append((module, path))
        return path

    def leave(self) -> None:
        self._callers.pop()


def _roots(fn: Any) -> dict[Module, str]:
    """Return the modules that a callable is, is a method of, or refers to by name."""
    if isinstance(fn, functools.partial):
        known = {f"arg{i}": value for i, value in enumerate(fn.args)} | fn.keywords
        return _roots(fn.func) | {m: name for name, m in known.items() if isinstance(m, Module)}
    if isinstance(owner := getattr(fn, "__self__", fn), Module):
        return {owner: type(owner).__name__}
    if not inspect.isfunction(fn := inspect.unwrap(fn)):
        return {}
    variables = inspect.getclosurevars(fn)
    named = {**variables.globals, **variables.nonlocals}
    return {value: name for name, value in named.items() if isinstance(value, Module)}
