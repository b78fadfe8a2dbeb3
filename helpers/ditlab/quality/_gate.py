"""The rules by which a faster way of sampling is judged against the official recipe."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ditlab.quality._judge import Judge, Pictures, features
from ditlab.quality._scores import kid

_ACCURACY_POINTS = 2.0


class Gate:
    """The bar that two sets of reference samples set. Both have these labels, from other seeds.

    Attributes:
        least_accuracy: the two sets' mean accuracy less 2 points, in percent.
        most_kid: their KID, plus two standard deviations as pictures swap sets at random.
        least_psnr: for a change that should keep the same pictures, in dB.
    """

    least_psnr = 30.0

    def __init__(
        self, first: Pictures, second: Pictures, labels: Sequence[Any], judge: Judge
    ) -> None:
        a, b = features(first), features(second)
        self._reference, self._labels, self._judge = a, labels, judge
        accuracy = (judge.accuracy(a, labels) + judge.accuracy(b, labels)) / 2
        self.least_accuracy = accuracy - _ACCURACY_POINTS
        swaps = torch.rand(500, len(a), 1, generator=torch.Generator().manual_seed(0)) < 0.5
        spread = float(np.std([kid(a.where(swap, b), b.where(swap, a)) for swap in swaps]))
        self.most_kid = kid(b, a) + 2 * spread

    def scores(self, pictures: Pictures) -> dict[str, float]:
        """Return the "accuracy" and the "kid" of a set with the gate's labels."""
        found = features(pictures)
        accuracy = self._judge.accuracy(found, self._labels)
        return {"accuracy": accuracy, "kid": kid(found, self._reference)}

    def faults(self, scores: Mapping[str, float]) -> list[str]:
        """Return which of the given scores, of "accuracy", "kid" and "psnr", fall short."""
        passes = {
            "accuracy": lambda value: value >= self.least_accuracy,
            "kid": lambda value: value <= self.most_kid,
            "psnr": lambda value: value >= self.least_psnr,
        }
        return [name for name, value in scores.items() if not passes[name](value)]
