"""Turn whatever a reader types as labels into class numbers."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Set
from typing import Any

from diffusers import DiTTransformer2DModel

from ditlab.common._checks import whole_number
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
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return [info.index_to_description(number) for number in range(count)]


def class_ids(model: DiTTransformer2DModel, labels: Any) -> list[int]:
    """Return class numbers for one label or a sequence, array or tensor of numbers and names."""
    if hasattr(labels, "tolist"):
        labels = labels.tolist()
    if isinstance(labels, Set | Mapping):
        raise ValueError(f"labels must be in order: pass a list, not a {type(labels).__name__}.")
    if labels is None:
        labels = []
    is_many = isinstance(labels, Iterable) and not isinstance(labels, str | bytes)
    labels = list(labels) if is_many else [labels]
    if not labels:
        raise ValueError("No labels were given. Pass at least one class number or name.")
    names = class_names(model) if any(isinstance(label, str) for label in labels) else []
    last = model.config.num_embeds_ada_norm - 1
    numbers = [_look_up(label, names) if isinstance(label, str) else label for label in labels]
    return [whole_number("A label for this model", number, 0, last) for number in numbers]


def _tidy(name: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", unicodedata.normalize("NFC", name)).casefold().split())


def _look_up(label: str, names: list[str]) -> int:
    wanted = _tidy(label)
    spellings = [{_tidy(part) for part in (name, *name.split(","))} for name in names]
    if re.fullmatch(r"\s*-\d+\s*", label) and label not in names:
        return int(label)
    found = [number for number, known in enumerate(spellings) if wanted in known]
    if len(found) == 1:
        return found[0]
    if found:
        choices = "; ".join(f"{number} ({names[number]})" for number in found)
        raise ValueError(f"The class name {label!r} is ambiguous: {choices}. Pass the number.")
    if wanted.isdecimal():
        return int(wanted)
    if all(name.isdecimal() for name in names) and names[0] == "0":
        raise ValueError(
            f"Unknown class name {label!r}: this model carries no names. "
            f"Pass a number from 0 to {len(names) - 1}."
        )
    everything = sorted(set().union(*spellings))
    near = [name for name in everything if wanted in name.split() and "," not in name]
    near += difflib.get_close_matches(wanted, everything)
    hint = f" Did you mean {', '.join(map(repr, list(dict.fromkeys(near))[:6]))}?" if near else ""
    raise ValueError(
        f"Unknown class name {label!r}.{hint} ditlab.class_names(model) lists all {len(names)}."
    )
