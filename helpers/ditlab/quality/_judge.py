"""Look at pictures through an ImageNet ResNet, which shares no weights with what it judges."""

import functools
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image

from ditlab.common._hub import explained
from ditlab.common._images import to_rgb

_NETWORK = "timm/resnet18.a1_in1k"

type Pictures = Iterable[Image.Image] | torch.Tensor  # or their features


@functools.cache
def _network() -> Any:
    with explained(_NETWORK), torch.random.fork_rng(devices=[], device_type="cpu"):
        return timm.create_model(f"hf-hub:{_NETWORK}", pretrained=True).eval()


@torch.no_grad()
def features(pictures: Pictures, size: tuple[int, int] | None = None) -> torch.Tensor:
    """Return ResNet-18's pooled features (n, 512). Every score takes these in place of pictures.

    The pictures are resized to `size`, a (width, height), or else to the size of the first.
    """
    if isinstance(pictures, torch.Tensor) and pictures.ndim == 2:
        return pictures
    pictures = list(pictures) if isinstance(pictures, Iterable) else []
    if not pictures or not all(isinstance(one, Image.Image) for one in pictures):
        raise ValueError("Pass a list of one or more PIL images. ditlab.decode makes them.")
    network, size, rows = _network(), size or pictures[0].size, []
    mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    for chunk in batched(pictures, 16):
        levels = np.stack([np.asarray(to_rgb(one).resize(size)) for one in chunk])  # (n, h, w, 3)
        maps = network.forward_features(((torch.tensor(levels) / 255 - mean) / std).movedim(-1, 1))
        rows.append(network.forward_head(maps, pre_logits=True))
    return torch.cat(rows)


class Judge:
    """Names pictures: by a linear classifier fitted on examples, or else as ImageNet's classes."""

    def __init__(self, examples: Pictures | None = None, labels: Sequence[Any] = ()) -> None:
        self._classifier = None
        if examples is not None:
            try:
                from sklearn import linear_model, pipeline, preprocessing
            except ImportError as error:
                raise ImportError('Fitting a Judge needs ditlab.require("quality").') from error
            regression = linear_model.LogisticRegression(alpha=10, max_iter=1000)
            steps = pipeline.make_pipeline(preprocessing.StandardScaler(), regression)
            self._classifier = steps.fit(features(examples).numpy(), np.asarray(labels))

    @torch.no_grad()
    def __call__(self, pictures: Pictures) -> np.ndarray:
        if self._classifier is None:
            return _network().get_classifier()(features(pictures)).argmax(1).numpy()
        return self._classifier.predict(features(pictures).numpy())

    def accuracy(self, pictures: Pictures, labels: Sequence[Any]) -> float:
        """Return the percentage of the pictures that it names as `labels` does."""
        if len(named := self(pictures)) != len(labels):
            raise ValueError(f"There are {len(named)} pictures but {len(labels)} labels.")
        return 100 * float(np.mean(named == np.asarray(labels)))


def variety(pictures: Pictures, labels: Sequence[Any]) -> float:
    """Return the mean cosine distance between the features of two pictures of one class."""
    unit, classes = torch.nn.functional.normalize(features(pictures)), np.asarray(labels)
    pairs = torch.cat([torch.pdist(unit[classes == label]) for label in np.unique(classes)])
    if not len(pairs):
        raise ValueError("variety needs at least two pictures of one class.")
    return pairs.square().mean().item() / 2
