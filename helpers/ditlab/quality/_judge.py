"""Score pictures with an ImageNet ResNet, which shares no weights with any model that it judges."""

import functools
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

NETWORK = "resnet18.a1_in1k"


@functools.cache
def network() -> Any:
    return timm.create_model(NETWORK, pretrained=True).eval()


@torch.no_grad()
def features(pictures: Iterable[Image.Image]) -> torch.Tensor:
    """Return the network's pooled features, (n, 512), of pictures that all have one size."""
    model = network()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    rows = []
    for chunk in batched(pictures, 16):
        pixels = (torch.from_numpy(np.stack([np.asarray(one) for one in chunk])) / 255 - mean) / std
        maps = model.forward_features(pixels.permute(0, 3, 1, 2))
        rows.append(model.forward_head(maps, pre_logits=True))
    return torch.cat(rows)


def fit_classifier(known: torch.Tensor, labels: Sequence[Any]) -> Any:
    """Return a linear classifier on features."""
    steps = make_pipeline(StandardScaler(), LogisticRegression(alpha=10, max_iter=1000))
    return steps.fit(known.numpy(), list(labels))


def variety(found: torch.Tensor, labels: Sequence[int]) -> float:
    """Return the mean cosine distance between the features of two pictures of one class."""
    unit, classes = torch.nn.functional.normalize(found), torch.tensor(list(labels))
    pairs = torch.cat([torch.pdist(unit[classes == label]) for label in classes.unique()])
    return pairs.square().mean().item() / 2
