"""A bundle's exported functions, each with its weights on the device."""

import warnings
from pathlib import Path
from typing import Any

import jax
import jax.export
from safetensors.numpy import load_file

from ditlab.common._devices import jax_device, jax_platform
from ditlab.deploy import _bundle


class Functions:
    """`functions[role](*inputs)` calls one. `manifest` and `files` are the bundle's."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.manifest, self.files = _bundle.read(folder)
        if (found := _bundle.kind_of(folder)) != kind:
            raise ValueError(f"{folder} holds a {found} bundle. Open it with deploy.load.")
        device, platforms = jax_device(), self.manifest["platforms"]
        if (here := jax_platform()) not in platforms:
            problem = (
                f"{folder} was exported for the platform {', '.join(platforms)}, and JAX runs on "
                f"{here} here. Export it again with platforms=[{here!r}]."
            )
            if "cpu" not in platforms:
                raise ValueError(problem)
            warnings.warn(f"{problem} Until then it runs on the CPU.", stacklevel=5)
            device = jax.local_devices(backend="cpu")[0]
        self._functions = {
            role: self._function(path)
            for role, path in self.files.items()
            if path.suffix == ".jaxexport"
        }
        self._weights: dict[str, dict[str, jax.Array]] = {}
        arrays = load_file(self.files["weights"])
        for key in [*arrays]:
            model, _, name = key.partition("/")
            self._weights.setdefault(model, {})[name] = jax.device_put(arrays.pop(key), device)

    def __getitem__(self, role: str) -> Any:
        return self._functions[role]

    def _function(self, path: Path) -> Any:
        try:
            exported: Any = jax.export.deserialize(bytearray(path.read_bytes()))
        except Exception as error:
            raise self._unreadable(path.name, error) from error
        models, jitted = (
            [*exported.in_tree.unflatten(exported.in_avals)[0][0]],
            jax.jit(exported.call),
        )

        def call(*inputs: Any) -> Any:
            types = (aval.dtype for aval in exported.in_avals[-len(jax.tree.leaves(inputs)) :])
            cast = jax.tree.map(lambda array: array.astype(next(types)), inputs)
            try:
                return jitted({model: self._weights[model] for model in models}, *cast)
            except Exception as error:  # JAX reads the code itself only now
                if jax.__version__ == self.manifest["jax"]:
                    raise
                raise self._unreadable(path.name, error) from error

        return call

    def _unreadable(self, name: str, error: Exception) -> ValueError:
        return ValueError(
            f"JAX {jax.__version__} cannot run {name}, which JAX {self.manifest['jax']} wrote "
            f"({error}). Install the bundle's {_bundle.REQUIREMENTS}."
        )
