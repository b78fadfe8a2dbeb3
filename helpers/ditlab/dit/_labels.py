"""A DiT's classes, by name and by number."""

import functools
from typing import Any

from diffusers import DiTTransformer2DModel

from ditlab.dit._inputs import label_numbers
from ditlab.dit._model import CLASS_NAMES_KEY

IMAGENET_CLASSES = 1000


def class_names(model: DiTTransformer2DModel) -> list[str]:
    """Return a DiT's class names, by class number. Commas separate a class's synonyms.

    A model that carries no names gets ImageNet's if it has 1000 classes, and otherwise numbers.
    """
    if names := model.config.get(CLASS_NAMES_KEY):
        return list(names)
    count = model.config.num_embeds_ada_norm
    if count != IMAGENET_CLASSES:
        return [str(number) for number in range(count)]
    return list(_imagenet_names())


@functools.cache
def _imagenet_names() -> list[str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return [info.index_to_description(number) for number in range(IMAGENET_CLASSES)]


def class_ids(model: DiTTransformer2DModel, labels: Any) -> list[int]:
    """Return class numbers for one label or a sequence, array or tensor of numbers and names."""
    return label_numbers(labels, class_names(model))
