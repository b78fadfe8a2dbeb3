"""Turn labels into pictures with a bundle's exported functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ditlab.common._checks import finite_number, whole_number
from ditlab.deploy._functions import Functions
from ditlab.deploy._noise import Noise
from ditlab.deploy._solvers import denoise, visited_by
from ditlab.dit._inputs import guided_timesteps, label_numbers, sampler_name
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
        sampler, channels = sampler_name(sampler), self._latent_shape[0]
        scale = finite_number("cfg_scale, the guidance scale,", cfg_scale)
        guided = whole_number("guided_channels", guided_channels, 0, channels)
        scales = np.where(np.arange(channels) < guided, scale, 1.0)
        visited = visited_by(sampler, steps)
        with_guidance = guided_timesteps(visited, scale, guidance_interval)

        def predict(latents: np.ndarray, t: int) -> np.ndarray:
            now = scales if t in with_guidance else np.ones(channels)
            outputs = [
                self._functions["predict"](one, np.array([t]), label, now)
                for one, label in zip(latents[:, None], wanted[:, None], strict=True)
            ]
            return np.concatenate(outputs)

        latents = denoise(
            predict, sampler, visited, Noise(seed, (len(wanted), *self._latent_shape))
        )
        if not np.isfinite(latents).all():
            raise ValueError("The latents turned to NaN or infinity. Lower cfg_scale.")
        return to_pictures(np.concatenate([*map(self._functions["decode"], latents[:, None])]))
