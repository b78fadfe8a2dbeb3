"""Give a trained DiT more classes, and keep a folder's labels on the classes that they name."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import DiTTransformer2DModel

from ditlab.datasets._folder import names_behind
from ditlab.dit._labels import CLASS_NAMES_KEY, Names, class_ids, class_names


def add_classes(model: DiTTransformer2DModel, names: str | Sequence[str]) -> DiTTransformer2DModel:
    """Return a copy of a DiT with these classes after its own.

    The old classes keep their numbers, and they and the null label compute exactly what they did.
    A new class starts as a copy of the null label, so it draws anything until it is trained.
    """
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    if not isinstance(model, DiTTransformer2DModel):
        raise ValueError(f"Pass a DiT from ditlab.load_dit, not a {type(model).__name__}.")
    new = [names] if isinstance(names, str) else names
    if not isinstance(new, Sequence) or not new or not all(_is_name(one) for one in new):
        raise ValueError(f"names must be a name or a list of names, not {names!r}.")
    known = class_names(model)
    for name in new:
        if taken := Names(known).matches(name):
            raise ValueError(
                f"{name!r} already names class {taken[0]}, {known[taken[0]]!r}. Train that class "
                "as it is, or choose another name."
            )
        known.append(name)

    model = copy.deepcopy(model)
    for embedder in {block.norm1.emb.class_embedder for block in model.transformer_blocks}:
        old = embedder.embedding_table.weight
        rows = torch.cat(
            [old, old[-1:].expand(len(new), -1)]
        ).detach()  # the last is the null label
        table = torch.nn.Embedding.from_pretrained(rows, freeze=not old.requires_grad)
        embedder.embedding_table, embedder.num_classes = table.train(model.training), len(known)
    model.register_to_config(num_embeds_ada_norm=len(known), **{CLASS_NAMES_KEY: known})
    return model


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def training_labels(model: DiTTransformer2DModel, labels: Any) -> list[int]:
    """Return class numbers. A folder numbers its classes from 0, whatever the model calls those."""
    own, folder = class_names(model), names_behind(labels)
    known = Names(own)
    if folder is not None:
        found = [known.matches(name) for name in folder]
        if all(len(one) == 1 for one in found):
            return [found[number][0] for number in labels.tolist()]
    numbers = class_ids(model, labels)
    used, given = sorted(set(numbers)), [labels] if isinstance(labels, str) else labels
    if known.are_positions:
        return numbers
    if folder is not None:
        clashes = [f"{folder[n]!r} on {own[n]!r}" for n in used if known.matches(folder[n]) != [n]]
        if clashes:
            warnings.warn(
                f"This trains the folder's {', '.join(clashes[:5])}, and replaces what the model "
                "knew by that name. To keep it, call training.add_classes first.",
                stacklevel=3,
            )
    elif used == [*range(len(used))] != [*range(len(own))] and not _has_names(given):
        warnings.warn(
            f"These labels train the model's {', '.join(map(repr, own[: len(used)][:5]))}. If they "
            "are a folder's numbers, pass class names instead, after training.add_classes.",
            stacklevel=3,
        )
    return numbers


def _has_names(labels: Any) -> bool:
    return hasattr(labels, "__len__") and any(isinstance(one, str) for one in labels)
