"""What a DiT is asked for: labels, timesteps and guidance. No torch here: bundles use it too."""

import difflib
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from ditlab.common._checks import whole_number

TRAIN_STEPS = 1000
BETA_START, BETA_END = 1e-4, 0.02
SAMPLERS = ("ddpm", "ddim", "dpm++")


def sampler_name(given: Any) -> str:
    if (name := str(given).strip().lower()) not in SAMPLERS:
        raise ValueError(f"Unknown sampler {given!r}. Choose 'ddpm', 'ddim' or 'dpm++'.")
    return name


def timesteps(steps: int) -> list[int]:
    """Return the timesteps that the official sampler visits, from 999 down to 0."""
    steps = whole_number("steps", steps, 2, TRAIN_STEPS)
    # A running sum, because i * stride rounds differently at 283 of the step counts.
    stride, position, visited = (TRAIN_STEPS - 1) / (steps - 1), 0.0, []
    for _ in range(steps):
        visited.append(round(position))
        position += stride
    return visited[::-1]


def guided_timesteps(visited: list[int], scale: float, interval: Any) -> set[int]:
    """Return those of the visited timesteps at which there is guidance."""
    low, high = _interval(interval)
    guided = {t for t in visited if scale != 1 and low <= t <= high}
    if scale != 1 and visited and (high <= 1 or not guided):
        warnings.warn(
            f"guidance_interval={interval} leaves guidance off: it is in timesteps, and this run "
            f"visits {', '.join(map(str, visited[:2]))}, ... {visited[-1]}.",
            stacklevel=3,
        )
    return guided


def _interval(interval: Any) -> tuple[int, int]:
    if interval is None:
        return 0, TRAIN_STEPS - 1
    try:
        low, high = interval
    except (TypeError, ValueError):
        raise ValueError(f"guidance_interval must be (low, high), not {interval!r}.") from None
    if isinstance(high, float | np.floating) and 0 < high <= 1:
        raise ValueError(
            f"guidance_interval takes timesteps from 0 to 999, not fractions such as {interval!r}. "
            "To guide the middle, pass (200, 800)."
        )
    low = whole_number("The low end of guidance_interval", low, 0, TRAIN_STEPS - 1)
    return low, whole_number("The high end of guidance_interval", high, low, TRAIN_STEPS - 1)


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
