"""The state of a training run: everything that the next step depends on."""

from dataclasses import dataclass
from typing import Any

import torch

from ditlab.common._checks import finite_number, seed_number, whole_number


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that decide a run's result.

    The learning rate rises over `warmup_steps`, holds, and falls towards zero over the last 40%
    of `steps`. `ema_decay` is how slowly the averaged weights follow the trained ones.
    """

    steps: int
    batch_size: int = 16
    learning_rate: float = 3e-3
    warmup_steps: int = 20
    ema_decay: float = 0.99
    label_dropout: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        # Stored as plain numbers, since a checkpoint with a NumPy scalar in it would not open.
        checked = {
            "steps": whole_number("steps", self.steps, 1),
            "batch_size": whole_number("batch_size", self.batch_size, 1),
            "learning_rate": finite_number("learning_rate", self.learning_rate, 0),
            "warmup_steps": whole_number("warmup_steps", self.warmup_steps, 0),
            "ema_decay": finite_number("ema_decay", self.ema_decay, 0, 1),
            "label_dropout": finite_number("label_dropout", self.label_dropout, 0, 1),
            "seed": seed_number(self.seed),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def rate(self, step: int) -> float:
        """Return the learning rate of a step, counting from 0."""
        rising = (step + 1) / max(self.warmup_steps, 1)
        falling = (self.steps - step) / (0.4 * self.steps)
        return self.learning_rate * min(rising, 1.0, falling)


@dataclass
class Run:
    """A run between two steps. `random_state` is the generator's, as the next step will find it."""

    recipe: Recipe
    model: Any
    ema: Any
    optimizers: list[torch.optim.Optimizer]
    random_state: torch.Tensor
    losses: list[float]
