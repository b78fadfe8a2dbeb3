"""Turn prompts into pictures with a bundle's exported functions."""

import errno
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np
from PIL import Image
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from ditlab.common._checks import seed_number
from ditlab.common._devices import jax_device, jax_platform
from ditlab.common._files import PathLike
from ditlab.deploy import _bundle
from ditlab.deploy._noise import noise_levels, start_noise
from ditlab.flux import _inputs
from ditlab.specs import Settings


def load(folder: PathLike) -> "Model":
    """Check and open a bundle: its folder, or a zip file of that folder."""
    path = Path(folder).expanduser()
    if not path.is_file():
        return Model(path)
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
        return Model(found[0])


class Model:
    """A loaded bundle. `sizes` lists each (height, width) that it can draw."""

    def __init__(self, folder: Path) -> None:
        self._manifest, files = _bundle.read(folder)
        self.sizes = [(height, width) for height, width in self._manifest["sizes"]]
        self._settings = Settings(**self._manifest["settings"])
        device, platforms = jax_device(), self._manifest["platforms"]
        if (here := jax_platform()) not in platforms:
            problem = (
                f"{folder} was exported for the platform {', '.join(platforms)}, and JAX runs on "
                f"{here} here. Export it again with platforms=[{here!r}]."
            )
            if "cpu" not in platforms:
                raise ValueError(problem)
            warnings.warn(f"{problem} Until then it runs on the CPU.", stacklevel=3)
            device = jax.local_devices(backend="cpu")[0]
        self._tokenizers = {
            name: Tokenizer.from_file(str(files[f"{name.lower()}_tokenizer"]))
            for name in ("CLIP", "T5")
        }
        self._functions = {
            role: self._function(path)
            for role, path in files.items()
            if path.suffix == ".jaxexport"
        }
        self._weights: dict[str, dict[str, jax.Array]] = {}
        arrays = load_file(files["weights"])
        for key in [*arrays]:
            model, _, name = key.partition("/")
            self._weights.setdefault(model, {})[name] = jax.device_put(arrays.pop(key), device)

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
                if jax.__version__ == self._manifest["jax"]:
                    raise
                raise self._unreadable(path.name, error) from error

        return call

    def _unreadable(self, name: str, error: Exception) -> ValueError:
        return ValueError(
            f"JAX {jax.__version__} cannot run {name}, which JAX {self._manifest['jax']} wrote "
            f"({error}). Install the bundle's {_bundle.REQUIREMENTS}."
        )

    def __call__(
        self,
        prompt: str | list[str],
        *,
        height: int | None = None,
        width: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        guidance: float | None = None,
        noise: Any = None,
    ) -> list[Image.Image]:
        """Return a picture for each prompt. Arguments left out take the model's defaults.

        Args:
            seed: gives the noise that a torch CPU generator gives for it in float32.
            noise: start noise (prompts, channels, height / 8, width / 8), in place of the seed's.
        """
        prompts, (height, width) = _inputs.prompt_list(prompt), self._size(height, width)
        _, _, steps, guidance, _ = _inputs.resolve(
            self._settings, height=height, width=width, steps=steps, guidance=guidance
        )
        shape = (len(prompts), self._manifest["latent_channels"], height // 8, width // 8)
        noise = start_noise(seed_number(seed), shape) if noise is None else np.asarray(noise)
        if noise.shape != shape:
            raise ValueError(f"noise must have the shape {shape}, not {noise.shape}.")
        levels = noise_levels(self._manifest["schedule"], height * width // _inputs.STEP**2, steps)
        step, decode = (self._functions[f"{role}_{height}x{width}"] for role in ("step", "decode"))

        pictures = []
        for text, latents in zip(prompts, _inputs.pack(noise)[:, None], strict=True):
            embedded = self._functions["embed"](*self._token_ids(text))
            for i in range(steps):
                latents = step(latents, embedded, levels[i : i + 2], np.float32(guidance))
            pictures += _inputs.to_pictures(np.asarray(decode(latents)))
        return pictures

    def _size(self, height: int | None, width: int | None) -> tuple[int, int]:
        for size in self.sizes:
            if height in (None, size[0]) and width in (None, size[1]):
                return size
        raise ValueError(
            f"height={height}, width={width} was not exported. This bundle draws these (height, "
            f"width): {self.sizes}. Choose one, or export again with more sizes."
        )

    def _token_ids(self, prompt: str) -> list[np.ndarray]:
        _inputs.notice_words(self._settings, prompt)
        ids = []
        for name, tokenizer in self._tokenizers.items():
            found = tokenizer.encode(prompt)
            cut = sum(part.special_tokens_mask.count(0) for part in found.overflowing)
            _inputs.notice_length(name, len(found.ids) + cut, len(found.ids))
            ids.append(np.array([found.ids]))
        return ids
