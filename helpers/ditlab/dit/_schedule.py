"""The official noise schedule, which training and sampling share."""

import torch

from ditlab.dit._inputs import BETA_END, BETA_START, TRAIN_STEPS


def alpha_bars() -> torch.Tensor:
    """Return the share of a latent's variance that is still signal at each timestep.

    Float64, shape (1000,), falling from almost 1 to almost 0.
    """
    betas = torch.linspace(BETA_START, BETA_END, TRAIN_STEPS, dtype=torch.float64, device="cpu")
    return torch.cumprod(1 - betas, dim=0)
