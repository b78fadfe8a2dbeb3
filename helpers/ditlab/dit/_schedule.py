"""The official noise schedule, which training and sampling share."""

import torch

from ditlab.common._checks import whole_number

TRAIN_STEPS = 1000
BETA_START, BETA_END = 1e-4, 0.02


def alpha_bars() -> torch.Tensor:
    """Return the share of a latent's variance that is still signal at each timestep.

    Float64, shape (1000,), falling from almost 1 to almost 0.
    """
    betas = torch.linspace(BETA_START, BETA_END, TRAIN_STEPS, dtype=torch.float64, device="cpu")
    return torch.cumprod(1 - betas, dim=0)


def timesteps(steps: int) -> list[int]:
    """Return the timesteps that the official sampler visits, from 999 down to 0."""
    steps = whole_number("steps", steps, 2, TRAIN_STEPS)
    # A running sum, because i * stride rounds differently at 283 of the step counts.
    stride, position, visited = (TRAIN_STEPS - 1) / (steps - 1), 0.0, []
    for _ in range(steps):
        visited.append(round(position))
        position += stride
    return visited[::-1]
