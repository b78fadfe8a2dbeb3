"""Sets of DiT samples for the quality benchmarks, kept in the cache since they are slow to make."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

import ditlab
from ditlab.datasets.emoji import CLASS_NAMES, MINI_PER_CLASS, draw
from ditlab.quality import features


def latent_set(model: Any, labels: Sequence[int], tag: str, **options: Any) -> torch.Tensor:
    """Sample. `tag` must name the weights, and any way in which they were changed."""

    def make() -> np.ndarray:
        return ditlab.sample_latents(model, labels, batch_size=16, **options).numpy()

    return torch.from_numpy(_kept((tag, list(labels), sorted(options.items())), make))


def picture_set(vae: Any, latents: torch.Tensor, tag: str) -> list[Image.Image]:
    """Decode. `tag` must name the VAE's precision."""

    def make() -> np.ndarray:
        return np.stack([np.asarray(one) for one in ditlab.decode(vae, latents)])

    return [Image.fromarray(levels) for levels in _kept((tag, latents.numpy().tobytes()), make)]


def _kept(key: Any, make: Callable[[], np.ndarray]) -> np.ndarray:
    path = ditlab.cache_path(f"samples/{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.npy")
    if not path.exists():
        with ditlab.atomic(path) as draft:
            np.save(draft, make())
    return np.load(path)


def weights_tag(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def training_set() -> tuple[list[Image.Image], list[int], Any]:
    """Return the mini DiT's training pictures, their labels and their features."""
    pictures = [draw(name, index) for name in CLASS_NAMES for index in range(MINI_PER_CLASS)]
    labels = [number for number in range(len(CLASS_NAMES)) for _ in range(MINI_PER_CLASS)]
    return pictures, labels, features(pictures)
