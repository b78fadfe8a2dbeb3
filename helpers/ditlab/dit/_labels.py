"""A DiT's classes, by name and by number. No torch here: bundles use it too."""

import difflib
import functools
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any

from ditlab.common._checks import whole_number

if TYPE_CHECKING:
    from diffusers import DiTTransformer2DModel

# diffusers saves config entries that start with "_", and loads them without a warning.
CLASS_NAMES_KEY = "_ditlab_class_names"
IMAGENET_CLASSES = 1000


def class_names(model: "DiTTransformer2DModel") -> list[str]:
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


def class_ids(model: "DiTTransformer2DModel", labels: Any) -> list[int]:
    """Return class numbers for one label or a sequence, array or tensor of numbers and names."""
    return label_numbers(labels, class_names(model))


def label_numbers(labels: Any, names: list[str]) -> list[int]:
    """Turn whatever a reader types as labels into positions in `names`."""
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
    count, known = len(names), Names(names if any(isinstance(x, str) for x in labels) else [])
    numbers = [known.number_of(label) if isinstance(label, str) else label for label in labels]
    numbers = [whole_number("A label for this model", one, 0, count - 1) for one in numbers]
    given = {one for one, label in zip(numbers, labels, strict=True) if not isinstance(label, str)}
    for number, name in enumerate(names):
        if name.isdecimal() and int(name) in given and int(name) != number:
            warnings.warn(
                f"The label {int(name)} is a position, and selects the class {names[int(name)]!r}. "
                f"For the class named {name}, pass the string {name!r}.",
                stacklevel=3,
            )
            break
    return numbers


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?\d+([.,]\d+)*\s*", text))


def _tidy(name: str) -> str:
    spaced = name if _is_number(name) else re.sub(r"[_-]", " ", name)
    return " ".join(unicodedata.normalize("NFC", spaced).casefold().split())


class Names:
    """A name is looked up as it is written, then among the tidied names and their synonyms."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.exact: dict[str, list[int]] = {}
        self.tidied: dict[str, list[int]] = {}
        for number, name in enumerate(names):
            self.exact.setdefault(name, []).append(number)
            synonyms = [] if _is_number(name) else name.split(",")
            for spelling in {*map(_tidy, [name, *synonyms])}:
                self.tidied.setdefault(spelling, []).append(number)
        self.are_positions = names == [str(number) for number in range(len(names))]
        self.some_are_numbers = not self.are_positions and any(map(_is_number, names))

    def matches(self, label: str) -> list[int]:
        return self.exact.get(label) or self.tidied.get(_tidy(label)) or []

    def number_of(self, label: str) -> int:
        found = self.matches(label)
        if len(found) == 1:
            return found[0]
        if found:
            choices = "; ".join(f"{number} ({self.names[number]})" for number in found)
            raise ValueError(f"The class name {label!r} is ambiguous: {choices}. Pass the number.")
        wanted = _tidy(label)
        if re.fullmatch(r"-?\d+", wanted) and not self.some_are_numbers:
            return int(wanted)
        if self.are_positions:
            raise ValueError(
                f"Unknown class name {label!r}: this model carries no names. "
                f"Pass a number from 0 to {len(self.names) - 1}."
            )
        known = sorted(self.tidied)
        near = [name for name in known if wanted in name.split() and "," not in name]
        near = list(dict.fromkeys(near + difflib.get_close_matches(wanted, known)))[:6]
        hint = f" Did you mean {', '.join(map(repr, near))}?" if near else ""
        raise ValueError(
            f"Unknown class name {label!r}.{hint} ditlab.class_names(model) lists all "
            f"{len(self.names)}, as does a bundle's class_names."
        )
