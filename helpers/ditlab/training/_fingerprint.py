"""Recognise the weights and the data that a run started from.

A hash would change with the hardware's rounding. These summaries keep distances instead.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

_BUCKETS = 16
# As a share of the norm. Encoding in bfloat16, or on a GPU, moves a latent by up to about 2%.
_WEIGHT_TOLERANCE, _DATA_TOLERANCE = 1e-4, 0.05


def fingerprint(model: torch.nn.Module, data: Sequence[torch.Tensor]) -> dict[str, Any]:
    parameters = list(model.parameters())
    return {
        "weights": torch.cat([_sketch(one.reshape(1, -1)) for one in parameters]),
        "frozen": [not one.requires_grad for one in parameters],
        "data": sketches(data),
    }


def sketches(data: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.cat([*map(_sketch, one.split(1024))]) for one in data]


def same_data(old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> bool:
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(_near(*pair, _DATA_TOLERANCE) for pair in pairs)


def weights_as_data(model: torch.nn.Module) -> torch.Tensor:
    """Return the start of each matrix of a frozen model, which a loss reads as it reads data."""
    starts = [
        one.detach().flatten()[:256].float().cpu() for one in model.parameters() if one.ndim > 1
    ]
    return torch.nn.utils.rnn.pad_sequence(starts, batch_first=True)


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    agrees = {
        "it started from other weights": _near(saved["weights"], now["weights"], _WEIGHT_TOLERANCE),
        "other layers were frozen": saved["frozen"] == now["frozen"],
        "it was trained on other pictures or labels": same_data(saved["data"], now["data"]),
    }
    return [problem for problem, holds in agrees.items() if not holds]


def version_1_differences(saved: Mapping[str, Any], model: Any, data: Sequence[Any]) -> list[str]:
    """Format 1 kept only 64 of a DiT's weights, and each latent's label, means and spreads."""
    latents, labels = (one.cpu() for one in data)
    start = model.pos_embed.proj.weight.detach().flatten()[:64].cpu()
    summary = torch.cat([labels[:, None], latents.mean((2, 3)), latents.std((2, 3))], dim=1)
    agrees = {
        "it started from other weights": torch.allclose(saved["start"], start, atol=1e-4),
        "it was trained on other pictures or labels": saved["data"].shape == summary.shape
        and torch.allclose(saved["data"], summary, atol=0.05),
    }
    return [problem for problem, holds in agrees.items() if not holds]


def _sketch(rows: torch.Tensor) -> torch.Tensor:
    """A count sketch, (n, ...) -> (n, 16): each bucket sums some of a row, with random signs."""
    rows = rows.detach().cpu().reshape(len(rows), -1)
    rows = rows.float() if rows.is_floating_point() else rows.long()
    # NumPy's legacy generator, whose numbers are promised never to change.
    signs = 2 * np.random.RandomState(0).randint(2, size=rows.shape[1], dtype=np.int8) - 1
    signed = torch.nn.functional.pad(rows * torch.from_numpy(signs), (0, -len(signs) % _BUCKETS))
    return signed.view(len(rows), -1, _BUCKETS).sum(1)


def _near(old: torch.Tensor, new: torch.Tensor, tolerance: float) -> bool:
    if (old.shape, old.dtype) != (new.shape, new.dtype) or not old.is_floating_point():
        return torch.equal(old, new)
    return bool(((old - new).norm(dim=1) <= tolerance * old.norm(dim=1)).all())
