"""What a bundle's functions are fed, made with NumPy alone: start noise and noise levels."""

import math
from typing import Any

import numpy as np


def start_noise(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return the float32 noise that torch's CPU generator gives for this seed.

    Both use the Mersenne Twister. torch takes 24 bits of each draw, and applies the Box-Muller
    transform to blocks of 16, of which a latent always has a whole number.
    """
    draws = np.random.RandomState(seed % 2**32).randint(0, 2**32, math.prod(shape), np.uint32)
    # (blocks, 2 halves, 8) -> two of (blocks, 8)
    first, second = ((draws % 2**24) / 2**24).reshape(-1, 2, 8).transpose(1, 0, 2)
    radius, angle = np.sqrt(-2 * np.log1p(-first)), 2 * np.pi * second
    noise = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return noise.reshape(shape).astype(np.float32)


def noise_levels(schedule: dict[str, Any], tokens: int, steps: int) -> np.ndarray:
    """Return Flux's `steps + 1` noise levels, from 1 down to 0, for a picture of `tokens`."""
    shift = schedule["shift"]
    if schedule["use_dynamic_shifting"]:
        few, many = schedule["base_image_seq_len"], schedule["max_image_seq_len"]
        rise = (schedule["max_shift"] - schedule["base_shift"]) / (many - few)
        shift = math.exp(schedule["base_shift"] + rise * (tokens - few))
    even = np.linspace(1, 0, steps + 1)
    return (shift * even / (1 + (shift - 1) * even)).astype(np.float32)
