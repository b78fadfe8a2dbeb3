"""The rules by which a faster way of sampling is judged against the official recipe."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

ACCURACY_POINTS = 2.0
LEAST_PSNR = 30.0


def kid(one: torch.Tensor, other: torch.Tensor) -> float:
    """Return the Kernel Inception Distance of two sets of features (n, d), with its cubic kernel.

    Row i of both sets has the same label. The estimate leaves out all pairs (i, i), and so is
    near 0, and may be negative, when the sets come from one distribution.
    """
    x, y = one.double(), other.double()
    xx, yy, xy = ((a @ b.T / x.shape[1] + 1) ** 3 for a, b in ((x, x), (y, y), (x, y)))
    return (xx + yy - 2 * xy).fill_diagonal_(0).sum().item() / (len(x) * (len(x) - 1))


def kid_spread(first: torch.Tensor, second: torch.Tensor) -> float:
    """Return two standard deviations of KID, as same-label pictures swap sets at random."""
    swaps = torch.rand(500, len(first), 1, generator=torch.Generator().manual_seed(0)) < 0.5
    return 2 * float(np.std([kid(first.where(s, second), second.where(s, first)) for s in swaps]))


def psnr(pictures: Sequence[Image.Image], references: Sequence[Image.Image]) -> float:
    """Return the peak signal-to-noise ratio over all pixels, in dB: infinite if they are equal."""
    one, other = (np.stack([np.asarray(p, float) for p in ps]) for ps in (pictures, references))
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(255**2 / np.mean((one - other) ** 2)))


@dataclass(frozen=True)
class Gate:
    """The bar that two sets of official samples set."""

    reference: torch.Tensor
    least_accuracy: float
    most_kid: float

    @classmethod
    def of(cls, first: torch.Tensor, second: torch.Tensor, accuracy: float) -> "Gate":
        most_kid = kid(second, first) + kid_spread(first, second)
        return cls(first, accuracy - ACCURACY_POINTS, most_kid)

    def faults(self, scores: dict[str, float]) -> list[str]:
        """Return which of the given scores, of "accuracy", "kid" and "psnr", fall short."""
        passes = {
            "accuracy": lambda value: value >= self.least_accuracy,
            "kid": lambda value: value <= self.most_kid,
            "psnr": lambda value: value >= LEAST_PSNR,
        }
        return [name for name, value in scores.items() if not passes[name](value)]
