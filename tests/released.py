"""Describe the public interface as plain data, so that a release's can be kept and compared."""

import dataclasses
import inspect
from collections.abc import Mapping


def _text(default):
    return default.__name__ if inspect.isfunction(default) else repr(default)


def parameters(function):
    """Return [name, kind, default] for each parameter. A required one has the default None."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else _text(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def describe(value):
    if not callable(value):
        return {"value": repr(dict(value) if isinstance(value, Mapping) else value)}
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    members = {
        name: parameters(member) if inspect.isfunction(member) else []
        for name, member in inspect.getmembers(value)
        if not name.startswith("_") or (name == "__call__" and inspect.isfunction(member))
    }
    if dataclasses.is_dataclass(value):
        members |= {one.name: [] for one in dataclasses.fields(value) if one.name[0] != "_"}
    return {"parameters": parameters(value), "members": members}
