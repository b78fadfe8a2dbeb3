"""The DiT's three samplers in NumPy. The tests hold them to the torch ones."""

import itertools
from collections.abc import Callable

import numpy as np

from ditlab.deploy._noise import Noise
from ditlab.dit._inputs import BETA_END, BETA_START, TRAIN_STEPS, timesteps

_SIGNAL = np.cumprod(1 - np.linspace(BETA_START, BETA_END, TRAIN_STEPS)).tolist()


def visited_by(sampler: str, steps: int) -> list[int]:
    visited = timesteps(steps)
    if sampler != "dpm++" or len(visited) == TRAIN_STEPS:
        return visited
    even = np.linspace(0, TRAIN_STEPS - 1, len(visited) + 1).round().astype(int)
    return even[1:][::-1].tolist()


def denoise(
    predict: Callable[[np.ndarray, int], np.ndarray], sampler: str, visited: list[int], noise: Noise
) -> np.ndarray:
    """`predict` takes latents and a timestep, and returns the noise and any variance channels."""
    latents, earlier = noise.draw(), None
    signals = itertools.pairwise([*(_SIGNAL[t] for t in visited), 1.0])
    for t, (now, after) in zip(visited, signals, strict=True):
        predicted, blend = np.split(predict(latents, t), [latents.shape[1]], axis=1)
        clean = (latents - (1 - now) ** 0.5 * predicted) / now**0.5
        if after == 1:
            break
        if sampler == "ddpm":
            beta = 1 - now / after
            smallest, share = beta * (1 - after) / (1 - now), (blend + 1) / 2 if blend.size else 1
            mean = (latents - beta / (1 - now) ** 0.5 * predicted) / (1 - beta) ** 0.5
            latents = mean + (beta**share * smallest ** (1 - share)) ** 0.5 * noise.draw()
            noise.draw()  # the official code draws for a doubled batch
            continue
        aim, span = clean, _log_ratio(after) - _log_ratio(now)
        if sampler == "dpm++" and earlier:
            aim = clean + (clean - earlier[0]) * span / (2 * earlier[1])
        rest = (latents - now**0.5 * aim) / (1 - now) ** 0.5
        latents, earlier = after**0.5 * aim + (1 - after) ** 0.5 * rest, (clean, span)
    return clean


def _log_ratio(signal: float) -> float:
    return float(np.log(signal / (1 - signal)) / 2)
