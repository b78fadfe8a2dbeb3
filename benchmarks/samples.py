"""Sets of DiT samples for the quality benchmarks, kept in the cache since they are slow to make."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, AutoencoderTiny
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoModel

import ditlab
from ditlab.datasets.emoji import CLASS_NAMES, MINI_PER_CLASS, draw

type VAE = AutoencoderKL | AutoencoderTiny

DINO = "facebook/dinov2-small"


def latent_set(
    model: torch.nn.Module, labels: Sequence[int], tag: str, **options: Any
) -> torch.Tensor:
    """Sample. `tag` must name the weights, and any way in which they were changed."""

    def make() -> np.ndarray:
        return ditlab.sample_latents(model, labels, batch_size=32, **options).numpy()

    return torch.from_numpy(_kept((tag, list(labels), sorted(options.items())), make))


def picture_set(vae: VAE, latents: torch.Tensor, tag: str) -> list[Image.Image]:
    """Decode. `tag` must name the VAE's precision."""

    def make() -> np.ndarray:
        return np.array(ditlab.decode(vae, latents))

    return [Image.fromarray(levels) for levels in _kept((tag, latents.numpy().tobytes()), make)]


def _kept(key: tuple, make: Callable[[], np.ndarray]) -> np.ndarray:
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


def training_set(per_class: int = MINI_PER_CLASS) -> tuple[list[Image.Image], list[int]]:
    """Return the distinct pictures that the mini DiT last trained on, and their labels."""
    every = itertools.product(enumerate(CLASS_NAMES), range(per_class))
    drawn = [(draw(name, index, upright=True), label) for (label, name), index in every]
    distinct = {picture.tobytes(): (picture, label) for picture, label in drawn}.values()
    return [picture for picture, _ in distinct], [label for _, label in distinct]


def as_decoded(vae: VAE, pictures: list[Image.Image]) -> list[Image.Image]:
    """Give real pictures a tiny decoder's softness, which a judge would hold against samples."""
    if isinstance(vae, AutoencoderTiny):
        return picture_set(vae, ditlab.encode(vae, pictures), weights_tag(vae))
    return pictures


def emoji_judge(vae: VAE, per_class: int) -> ditlab.quality.Judge:
    """Return a judge of the mini's classes, for pictures from this VAE."""
    pictures, labels = training_set(per_class)
    return ditlab.quality.Judge(as_decoded(vae, pictures), labels)


@torch.no_grad()
def dino_features(pictures: Sequence[Image.Image], dtype: torch.dtype) -> torch.Tensor:
    """Return DINOv2's class token at 224 px. It sees shape more keenly than a ResNet does."""
    levels = np.array(pictures)

    def make() -> np.ndarray:
        device, rows = ditlab.pick_device(), []
        network = AutoModel.from_pretrained(DINO, dtype=dtype).to(device)
        for chunk in itertools.batched(pictures, 8):
            pixels = torch.stack([to_tensor(picture.resize((224, 224))) for picture in chunk])
            pixels = normalize(pixels, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
            rows.append(network(pixels.to(device, dtype)).pooler_output.float().cpu())
        return torch.cat(rows).numpy()

    return torch.from_numpy(_kept((DINO, dtype, hashlib.sha256(levels.data).digest()), make))
