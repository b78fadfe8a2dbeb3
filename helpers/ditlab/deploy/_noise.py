"""What a bundle's functions are fed, made with NumPy alone: start noise and noise levels."""

import math
from typing import Any

import numpy as np

from ditlab.common._checks import seed_numbers


class Noise:
    """The float32 noise that torch's CPU generators give: one for a batch, or one a picture.

    Both use the Mersenne Twister. torch takes 24 bits of each draw, and applies the Box-Muller
    transform to blocks of 16, of which a latent always has a whole number.
    """

    def __init__(self, seed: Any, shape: tuple[int, ...]) -> None:
        self._streams = [np.random.RandomState(n % 2**32) for n in seed_numbers(seed, shape[0])]
        self._shape = shape

    def draw(self) -> np.ndarray:
        count = math.prod(self._shape) // len(self._streams)
        draws = np.concatenate([one.randint(0, 2**32, count, np.uint32) for one in self._streams])
        # (blocks, 2 halves, 8) -> two of (blocks, 8)
        first, second = ((draws % 2**24) / 2**24).reshape(-1, 2, 8).transpose(1, 0, 2)
        radius, angle = np.sqrt(-2 * np.log1p(-first)), 2 * np.pi * second
        noise = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
        return noise.reshape(self._shape).astype(np.float32)


def noise_levels(schedule: dict[str, Any], tokens: int, steps: int) -> np.ndarray:
    """Return Flux's `steps + 1` noise levels, from 1 down to 0, for a picture of `tokens`."""
    shift = schedule["shift"]
    if schedule["use_dynamic_shifting"]:
        few, many = schedule["base_image_seq_len"], schedule["max_image_seq_len"]
        rise = (schedule["max_shift"] - schedule["base_shift"]) / (many - few)
        shift = math.exp(schedule["base_shift"] + rise * (tokens - few))
    even = np.linspace(1, 0, steps + 1)
    return (shift * even / (1 + (shift - 1) * even)).astype(np.float32)
