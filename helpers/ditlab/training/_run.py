"""The state of a training run: everything that the next step depends on."""

import copy
from dataclasses import dataclass

import torch
from diffusers import DiTTransformer2DModel

from ditlab._checks import finite_number, seed_number, whole_number
from ditlab.training._muon import Muon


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


@dataclass(frozen=True)
class Run:
    model: DiTTransformer2DModel
    ema: DiTTransformer2DModel
    optimizers: list[torch.optim.Optimizer]
    generator: torch.Generator
    losses: list[float]


def start_run(model: DiTTransformer2DModel, recipe: Recipe) -> Run:
    # Eval mode, as all that train mode changes in a stock DiT is its faulty label dropout.
    model = copy.deepcopy(model).float().eval().requires_grad_(True)
    matrices: list[torch.nn.Parameter] = []
    others: list[torch.nn.Parameter] = []
    for name, parameter in model.named_parameters():
        in_block = ".attn1." in name or ".ff." in name
        (matrices if in_block and parameter.ndim == 2 else others).append(parameter)
    return Run(
        model=model,
        ema=copy.deepcopy(model),
        optimizers=[
            Muon(matrices, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0.0),
        ],
        generator=torch.Generator().manual_seed(recipe.seed),
        losses=[],
    )
