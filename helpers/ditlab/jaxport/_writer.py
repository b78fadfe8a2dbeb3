"""Export pure functions and their weights into a bundle. docs/bundles.md has the format."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np
from safetensors.numpy import save_file

from ditlab.common._devices import jax_platform
from ditlab.deploy import _bundle
from ditlab.jaxport._bridge import Arrays

_RUNS_ON = ("flatbuffers", "jax", "jaxlib", "numpy", "pillow", "safetensors", "tokenizers")
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


class Writer:
    """Files made in `draft` become part of the bundle."""

    def __init__(self, draft: Path, weights: dict[str, Arrays], platforms: list[str]) -> None:
        self.draft, self._platforms = draft, platforms
        self._weights = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), weights)
        self.signatures: dict[str, Any] = {}

    def function(
        self, role: str, stage: Callable[..., Any], models: Sequence[str], **inputs: Any
    ) -> list[jax.ShapeDtypeStruct]:
        """Write `stage(weights, *inputs)`, as JAX's own format and as text. Return its results."""
        used = {model: self._weights[model] for model in models}
        exported: Any = jax.export.export(jax.jit(stage), platforms=self._platforms)(
            used, *inputs.values()
        )
        (self.draft / f"{role}.jaxexport").write_bytes(exported.serialize())
        (self.draft / f"{role}_stablehlo.mlir").write_text(exported.mlir_module(), "utf-8")
        # In JAX's order, which sorts a dict's keys. It leaves out what the function never reads.
        names = [
            {"weight": f"{model}/{key}"} for model in sorted(used) for key in sorted(used[model])
        ]
        for name, value in inputs.items():
            parts = [f"{name}.{n}" for n in range(len(value))] if type(value) is list else [name]
            names += [{"input": part} for part in parts]
        arguments = [names[n] | _type(exported.in_avals[n]) for n in exported.module_kept_var_idx]
        if len(self._platforms) > 1:
            arguments.insert(0, {"input": "platform_index", "shape": [], "dtype": "int32"})
        self.signatures[role] = {
            "arguments": arguments,
            "results": [*map(_type, exported.out_avals)],
        }
        return [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in exported.out_avals]


def _type(array: Any) -> dict[str, Any]:
    return {"shape": [*array.shape], "dtype": array.dtype.name}


@contextmanager
def writing(
    folder: Path, manifest: dict[str, Any], weights: dict[str, Arrays], platforms: Any
) -> Iterator[Writer]:
    if isinstance(platforms, str) or not set(platforms or ()) <= set(_PLATFORMS):
        raise ValueError(f"platforms must be a list of some of {_PLATFORMS}, not {platforms!r}.")
    platforms = list(platforms or [jax_platform()])
    manifest = manifest | {"jax": jax.__version__, "platforms": platforms}
    pins = "".join(f"{name}=={version(name)}\n" for name in _RUNS_ON)
    with _bundle.writing(folder, manifest, pins) as draft, _no_locations():
        yield (writer := Writer(draft, weights, platforms))
        manifest["functions"] = writer.signatures
        flat = {
            f"{model}/{name}": np.ascontiguousarray(array)
            for model, arrays in weights.items()
            for name, array in arrays.items()
        }
        save_file(flat, draft / "weights.safetensors")
        # safetensors makes it private to this user, and bundles are served by others.
        shutil.copymode(next(draft.glob("*.jaxexport")), draft / "weights.safetensors")


@contextmanager
def _no_locations() -> Iterator[None]:
    """Keep the paths of this machine's source files out of the exported code."""
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        yield
    finally:
        jax.config.update(setting, before)
