"""How far one set of pictures is from another."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from ditlab.quality._judge import Pictures, features


def kid(pictures: Pictures, references: Pictures) -> float:
    """Return the Kernel Inception Distance of two lists of PIL images, on ResNet-18's features.

    The estimate is unbiased: near 0, and perhaps negative, for two sets from one distribution.
    In lists of equal length, picture i and reference i may share a label, so they are not compared.
    All pictures are resized to the first reference's size.
    """
    references = list(references) if isinstance(references, Iterator) else references
    y = features(references).double()
    size = None if isinstance(references, torch.Tensor) else next(iter(references)).size
    x = features(pictures, size).double()
    if min(len(x), len(y)) < 2:
        raise ValueError("kid needs at least two pictures and two references, and better hundreds.")

    def mean_kernel(a: torch.Tensor, b: torch.Tensor) -> float:
        kernel = (a @ b.T / a.shape[1] + 1) ** 3
        pairs = kernel[~torch.eye(len(a), dtype=torch.bool)] if len(a) == len(b) else kernel
        return pairs.mean().item()

    return mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y)


def psnr(pictures: Sequence[Image.Image], references: Sequence[Image.Image]) -> float:
    """Return the peak signal-to-noise ratio over all pixels, in dB: infinite if they are equal."""
    one, other = (np.stack([np.asarray(p, float) for p in ps]) for ps in (pictures, references))
    if one.shape != other.shape:
        raise ValueError(f"psnr needs equal counts and sizes, not {one.shape} and {other.shape}.")
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(255**2 / np.mean((one - other) ** 2)))
