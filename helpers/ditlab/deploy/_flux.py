"""Turn prompts into pictures with a bundle's exported functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from ditlab.deploy._functions import Functions
from ditlab.deploy._noise import Noise, noise_levels
from ditlab.flux import _inputs
from ditlab.specs import Settings


class Model:
    """A loaded Flux bundle. `sizes` lists each (height, width) that it can draw."""

    def __init__(self, folder: Path) -> None:
        self._functions = Functions(folder, "flux")
        self._manifest, files = self._functions.manifest, self._functions.files
        self.sizes = [(height, width) for height, width in self._manifest["sizes"]]
        self._settings = Settings(**self._manifest["settings"])
        self._tokenizers = {
            name: Tokenizer.from_file(str(files[f"{name.lower()}_tokenizer"]))
            for name in ("CLIP", "T5")
        }

    def __call__(
        self,
        prompt: str | list[str],
        *,
        height: int | None = None,
        width: int | None = None,
        steps: int | None = None,
        seed: int | Sequence[int] = 0,
        guidance: float | None = None,
        noise: Any = None,
    ) -> list[Image.Image]:
        """Return a picture for each prompt. Arguments left out take the model's defaults.

        Args:
            seed: gives the noise that a torch CPU generator gives for it in float32. With a
                list, each picture has its own seed, and is what that seed gives alone.
            noise: start noise (prompts, channels, height / 8, width / 8), in place of the seed's.
        """
        prompts, (height, width) = _inputs.prompt_list(prompt), self._size(height, width)
        _, _, steps, guidance, _ = _inputs.resolve(
            self._settings, height=height, width=width, steps=steps, guidance=guidance
        )
        shape = (len(prompts), self._manifest["latent_channels"], height // 8, width // 8)
        noise = Noise(seed, shape).draw() if noise is None else np.asarray(noise)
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
