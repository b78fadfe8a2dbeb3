"""Turn labels into pictures with a bundle's exported functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ditlab import diffusion
from ditlab.deploy._functions import Functions
from ditlab.deploy._noise import Noise
from ditlab.dit._labels import label_numbers
from ditlab.flux._inputs import to_pictures


class DiTModel:
    """A loaded DiT bundle. `class_names` lists its classes, and `sizes` its one size."""

    def __init__(self, folder: Path) -> None:
        self._functions = Functions(folder, "dit")
        manifest = self._functions.manifest
        self.class_names: list[str] = manifest["class_names"]
        self.sizes = [(height, width) for height, width in manifest["sizes"]]
        self._latent_shape = manifest["latent_shape"]

    def __call__(
        self,
        labels: Any,
        *,
        sampler: str = "ddim",
        steps: int = 50,
        cfg_scale: float = 4.0,
        seed: int | Sequence[int] = 0,
        guided_channels: int = 3,
        guidance_interval: tuple[int, int] | None = None,
    ) -> list[Image.Image]:
        """Return a picture for each label. The arguments are those of `ditlab.sample_latents`."""
        wanted = np.array(label_numbers(labels, self.class_names))
        channels, levels = self._latent_shape[0], diffusion.schedule("noise", sampler, steps)
        scales = diffusion.channel_scales(cfg_scale, guided_channels, channels)
        guided = diffusion.guided_levels(levels, cfg_scale, guidance_interval)
        noise = Noise(seed, (len(wanted), *self._latent_shape))

        def predict(latents: np.ndarray, level: diffusion.Level) -> np.ndarray:
            now = scales if level in guided else np.ones(channels)
            outputs = [
                self._functions["predict"](x, np.array([level.time]), label, now)
                for x, label in zip(latents[:, None], wanted[:, None], strict=True)
            ]
            return np.concatenate(outputs)

        def draw_noise() -> np.ndarray:  # the official code draws for a doubled batch
            return [noise.draw(), noise.draw()][0]

        *_, (_, latents, _) = diffusion.sample(
            predict,
            noise.draw(),
            levels,
            prediction="noise",
            sampler=sampler,
            draw_noise=draw_noise,
        )
        return to_pictures(np.concatenate([*map(self._functions["decode"], latents[:, None])]))
