"""Start sampling from a picture: image to image (SDEdit), and inpainting."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ditlab.common._checks import finite_number
from ditlab.common._images import mask_levels

STRENGTH = 0.6
_PIXELS = 8  # along the side of one latent cell


class Edit(NamedTuple):
    start: torch.Tensor
    strength: float
    mask: torch.Tensor | None

    def remaining(self, visited: list[int]) -> list[int]:
        count = max(round(self.strength * len(visited)), self.strength > 0)
        return visited[len(visited) - count :]

    def first(self, noise: torch.Tensor, signal: float) -> torch.Tensor:
        noised = self._noised(noise, signal)
        return self.kept(noise, noise, signal) if self.strength == 1 else noised

    def kept(self, latents: torch.Tensor, noise: torch.Tensor, signal: float) -> torch.Tensor:
        """Put the start back outside the mask, as noisy as the rest is by now."""
        return (
            latents if self.mask is None else self._noised(noise, signal).lerp(latents, self.mask)
        )

    def _noised(self, noise: torch.Tensor, signal: float) -> torch.Tensor:
        return signal**0.5 * self.start + (1 - signal) ** 0.5 * noise


def checked_edit(start: Any, strength: Any, mask: Any, shape: tuple[int, ...]) -> Edit | None:
    strength = finite_number("strength", strength, 0, 1)
    if start is None:
        if mask is not None or strength != STRENGTH:
            raise ValueError("strength and mask need start, the latents of the picture to change.")
        return None
    if not isinstance(start, torch.Tensor | np.ndarray):
        raise ValueError(
            f"start must be latents, not a {type(start).__name__}. ditlab.encode makes them."
        )
    start = torch.as_tensor(start).detach().float().cpu()
    if start.shape not in (shape, shape[1:], (1, *shape[1:])):
        raise ValueError(
            f"start must have the shape {shape}, or be one such latent, not {tuple(start.shape)}. "
            f"Encode a picture of {_PIXELS * shape[-1]} by {_PIXELS * shape[-1]} pixels."
        )
    if not start.isfinite().all():
        raise ValueError("start holds NaN or infinity. Encode the picture in float32.")
    return Edit(start.expand(shape).clone(), strength, None if mask is None else _mask(mask, shape))


def _mask(given: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Return (1 or n, 1, side, side). A cell is repainted if any of its pixels is."""
    count, side = shape[0], shape[-1]
    if isinstance(given, Image.Image):
        given = np.asarray(mask_levels(given)) / 255
    if not isinstance(given, torch.Tensor | np.ndarray):
        raise ValueError(
            f"mask must be a PIL image, array or tensor, not a {type(given).__name__}."
        )
    mask = torch.as_tensor(given.copy() if isinstance(given, np.ndarray) else given)
    mask = mask.detach().float().cpu()
    leading = [(), (1,), (count,), (1, 1), (count, 1)]
    if mask.shape not in [(*one, n, n) for one in leading for n in (side, _PIXELS * side)]:
        raise ValueError(
            f"mask must be {side} by {side} like the latents, or {_PIXELS * side} by "
            f"{_PIXELS * side} like the picture, not {tuple(mask.shape)}."
        )
    if not ((mask >= 0) & (mask <= 1)).all():
        raise ValueError("mask must hold numbers from 0 to 1. Divide grey levels by 255.")
    mask = mask.reshape(-1, 1, *mask.shape[-2:])
    return torch.nn.functional.max_pool2d(mask, mask.shape[-1] // side)
