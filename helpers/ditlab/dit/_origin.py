"""What a checkpoint's own arguments say about it. Its weights alone can look like any DiT's."""

import argparse
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ditlab.dit._inputs import BETA_END, BETA_START, TRAIN_STEPS

# Setting, as the official scripts, their forks or diffusers' schedulers name it: DiT's value.
_AS_IN_DIT = {
    "path_type": None,
    "prediction": "noise",
    "prediction_type": "epsilon",
    "predict_xstart": False,
    "noise_schedule": "linear",
    "beta_schedule": "linear",
    "beta_start": BETA_START,
    "beta_end": BETA_END,
    "diffusion_steps": TRAIN_STEPS,
    "num_train_timesteps": TRAIN_STEPS,
}


def arguments_in(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the command line or the recipe that a training checkpoint holds, if any."""
    found = [content.get(key) for key in ("args", "recipe")]
    found = [vars(one) if isinstance(one, argparse.Namespace) else one for one in found]
    return {k: v for one in found if isinstance(one, Mapping) for k, v in one.items()}


def check_objective(arguments: Mapping[str, Any], path: Path) -> None:
    """Refuse a model that does not predict noise on DiT's schedule, as the samplers assume."""
    given = {key: arguments[key] for key in _AS_IN_DIT if arguments.get(key) is not None}
    odd = [f"{key}={value!r}" for key, value in given.items() if not _same(value, _AS_IN_DIT[key])]
    if str(name := arguments.get("model")).lower().startswith("sit"):
        odd.insert(0, f"model={name!r}")
    if odd:
        raise ValueError(
            f"{path} says {', '.join(odd)}. ditlab samples models that predict noise on DiT's "
            "linear schedule, and would draw nonsense from this one. Use the code that trained it."
        )


def check_null_label(arguments: Mapping[str, Any], rows: int, path: Path) -> None:
    """`rows` is the length of the label table, whose last row is taken as the null label."""
    dropout = [arguments.get(key) for key in ("class_dropout_prob", "cfg_prob", "label_dropout")]
    classes = arguments.get("num_classes")
    if classes == rows or (classes is None and 0 in dropout[:2]):
        raise ValueError(
            f"{path} has no null label: by its own arguments, all {rows} rows of its label table "
            "are classes. To load it, add a row of zeros to y_embedder.embedding_table.weight, "
            "save the weights alone, and sample with cfg_scale=1."
        )
    if 0 in dropout:
        warnings.warn(
            f"{path.name} was trained without label dropout, so its null label means nothing. "
            "Sample it with cfg_scale=1.",
            stacklevel=4,
        )


def _same(value: Any, usual: Any) -> bool:
    are_floats = isinstance(value, float) and isinstance(usual, float)
    return math.isclose(value, usual, rel_tol=1e-6) if are_floats else value == usual
