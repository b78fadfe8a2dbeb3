"""Load a DiT from any of the formats in which people keep one, and save one."""

import argparse
import functools
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import DiTTransformer2DModel
from safetensors.torch import save

from ditlab.common._checks import one_of, whole_number
from ditlab.common._devices import pick_device, pick_dtype
from ditlab.common._files import PathLike, atomic
from ditlab.common._hub import hub_model, locate
from ditlab.common._weights import (
    CONFIG,
    FORMAT_KEY,
    PIPELINE_INDEX,
    SCHEDULER_CONFIG,
    WEIGHT_NAMES,
    model_folder,
    read_file,
    read_json,
    weight_files,
)
from ditlab.diffusion import BETA_END, BETA_START, PREDICTIONS, TRAIN_STEPS
from ditlab.dit._labels import CLASS_NAMES_KEY
from ditlab.dit._model import (
    PIXELS_KEY,
    PREDICTION_KEY,
    Weights,
    count_blocks,
    empty_dit,
    fill,
    notes_on,
    official_spelling,
    official_state_dict,
    prediction_of,
    to_diffusers,
    unwrapped,
)
from ditlab.specs import DIT_HEADS_BY_WIDTH, SOURCES, DiTSizes

# Settings, as the training scripts, their forks or diffusers' schedulers name them.
_AS_IN_SIT = {"path_type": "Linear", "prediction": "velocity"}
_AS_IN_DIT = {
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


@dataclass(frozen=True)
class _Stored:
    """Weights in diffusers' layout, and what their source says beyond their shapes."""

    weights: Weights
    latent_size: int
    num_heads: int | None
    class_names: Mapping[str, str] | list[str] | None
    positions: torch.Tensor | None
    prediction: str | None
    pixels: bool
    spell: Callable[[str], str] = str  # a key of `weights`, as the source writes it


def load_dit(
    source: PathLike = "mini",
    *,
    num_heads: int | None = None,
    prediction: str | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> DiTTransformer2DModel:
    """Return a diffusers DiT, in eval mode, that computes what the official model computes.

    Args:
        source: "mini", "fashion", "xl-256", "xl-512", a Hub id, a diffusers folder or a file.
        num_heads: needed only where the source does not say, and the width is not a standard one.
        prediction: "noise" or "velocity". By default what the source says, and else "noise".
            SiT's bare weights need "velocity".
        device: by default `pick_device`'s.
        dtype: by default float32, whatever the file holds.
    """
    device, dtype = pick_device(device), pick_dtype(dtype)
    path = locate(source, SOURCES["dit"], lambda repo: hub_model(repo, "transformer"))
    is_in_folder = path.name in WEIGHT_NAMES and path.with_name(CONFIG).is_file()
    if path.is_dir():
        folder = model_folder(path, "transformer")
        stored = _read_diffusers(folder, weight_files(folder))
    elif is_in_folder and path.name.startswith("diffusion_") and path.suffix != ".json":
        stored = _read_diffusers(path.parent, [path])
    else:
        stored = _read_checkpoint(path)
    sizes = _sizes(stored, num_heads, path)
    names = _names(stored.class_names, sizes.num_classes)
    model = empty_dit(sizes, names, _prediction(prediction, stored.prediction, path), stored.pixels)
    _check_fit(model, stored, path)
    _use_positions(model, stored.positions, path)
    return fill(model, stored.weights, device, dtype)


def save_dit(
    model: DiTTransformer2DModel, path: PathLike, dtype: torch.dtype | None = None
) -> None:
    """Write one .safetensors file with the official keys, and what `load_dit` needs besides."""
    weights = official_state_dict(model)
    # The position table stays exact, because the official code reads it from the file.
    weights |= {key: value.to(dtype) for key, value in weights.items() if key != "pos_embed"}
    # A release that knows only noise models refuses format 3, and still opens the others.
    notes = {FORMAT_KEY: 3 if prediction_of(model) == "velocity" else 1, **notes_on(model)}
    with atomic(path) as draft:
        draft.write_bytes(save(weights, {"format": "pt", "ditlab": json.dumps(notes)}))


def _not_a_dit(path: Path, reason: str) -> ValueError:
    return ValueError(
        f"{path} does not hold a class-conditional DiT: {reason}. Pass a DiT checkpoint or "
        "diffusers folder, or one of 'mini', 'xl-256' and 'xl-512'."
    )


def _tensors(content: Any, path: Path) -> Weights:
    """Pick the weights out of a file's content, preferring a training run's average."""
    if not isinstance(content, Mapping):
        raise _not_a_dit(path, f"it holds a {type(content).__name__}, not a state dict")
    for key in ("ema", "model", "state_dict"):
        if isinstance(content.get(key), Mapping):
            return _tensors(content[key], path)
    return {str(key): value for key, value in content.items() if isinstance(value, torch.Tensor)}


def _read_checkpoint(path: Path) -> _Stored:
    content = read_file(path)
    as_written = _tensors(content, path)
    weights = {unwrapped(key): tensor for key, tensor in as_written.items()}
    prediction = _stated_prediction(arguments := _arguments_in(content), path)
    if "pos_embed.proj.weight" in weights and "proj_out_1.weight" in weights:
        raise ValueError(
            f"{path} holds diffusers weights, which do not reveal the picture size. "
            f"Pass the folder that save_pretrained wrote, with its {CONFIG}."
        )
    positions, patches = weights.pop("pos_embed", None), weights.get("x_embedder.proj.weight")
    if positions is None or patches is None or positions.ndim != 3 or patches.ndim != 4:
        raise _not_a_dit(path, f"it lacks pos_embed or x_embedder, and has {list(weights)[:3]}")
    if (table := weights.get("y_embedder.embedding_table.weight")) is not None and table.ndim:
        _check_null_label(arguments, len(table), path)
    return _Stored(
        weights=to_diffusers(weights),
        latent_size=math.isqrt(positions.shape[1]) * patches.shape[-1],
        num_heads=content.get("num_heads"),
        class_names=content.get("class_names"),
        positions=positions,
        prediction=content.get("prediction", prediction),
        pixels=content.get("pixels", False),
        spell=functools.partial(official_spelling, file_keys=[*as_written]),
    )


def _read_diffusers(folder: Path, files: list[Path]) -> _Stored:
    config = read_json(folder / CONFIG)
    kind = config.get("_class_name")
    is_legacy = kind == "Transformer2DModel" and config.get("norm_type") == "ada_norm_zero"
    if kind != "DiTTransformer2DModel" and not is_legacy:
        raise _not_a_dit(folder, f"its config describes a {kind or config.get('model_type')}")
    if config.get("activation_fn", "gelu-approximate") != "gelu-approximate":
        raise _not_a_dit(folder, f"its activation is {config['activation_fn']}, not tanh GELU")
    names, index = config.get(CLASS_NAMES_KEY), folder.absolute().parent / PIPELINE_INDEX
    if folder.absolute().name == "transformer" and index.is_file():
        names = read_json(index).get("id2label") or names
        if (schedule := index.parent / SCHEDULER_CONFIG).is_file():
            _stated_prediction(read_json(schedule), schedule)
    weights: Weights = {}
    for file in files:
        weights |= {unwrapped(k): v for k, v in _tensors(read_file(file), file).items()}
    return _Stored(
        weights=weights,
        latent_size=config.get("sample_size", 32),  # the defaults are diffusers' own
        num_heads=config.get("num_attention_heads", 16),
        class_names=names,
        positions=weights.pop("pos_embed.pos_embed", None),
        prediction=config.get(PREDICTION_KEY),
        pixels=config.get(PIXELS_KEY, False),
    )


def _sizes(stored: _Stored, num_heads: int | None, path: Path) -> DiTSizes:
    def rows(key: str) -> int:
        if key not in stored.weights or stored.weights[key].ndim < 2:
            raise _not_a_dit(path, f"it lacks {stored.spell(key)}")
        return len(stored.weights[key])

    width = rows("pos_embed.proj.weight")
    patches = stored.weights["pos_embed.proj.weight"].shape
    block = "transformer_blocks.0."
    return DiTSizes(
        width=width,
        depth=count_blocks(stored.weights),
        mlp_width=rows(block + "ff.net.0.proj.weight"),
        latent_size=stored.latent_size,
        patch_size=patches[-1],
        in_channels=patches[1],
        out_channels=rows("proj_out_2.weight") // patches[-1] ** 2,
        # The table's last row stands for "no class".
        num_classes=rows(block + "norm1.emb.class_embedder.embedding_table.weight") - 1,
        num_heads=_heads(width, num_heads, stored.num_heads, path),
    )


def _heads(width: int, asked: int | None, stated: int | None, path: Path) -> int:
    if asked is not None:
        asked = whole_number("num_heads", asked, 1)
        if stated not in (None, asked) and width % asked == 0:
            raise ValueError(f"{path} has {stated} heads, not {asked}. Leave num_heads out.")
    heads = asked or stated or DIT_HEADS_BY_WIDTH.get(width)
    if heads is None:
        raise ValueError(
            f"{path} does not record its head count, and its width, {width}, is not a standard "
            "one. Pass the count it was trained with: load_dit(..., num_heads=...)."
        )
    return heads


def _prediction(asked: str | None, stated: str | None, path: Path) -> str:
    if asked is not None:
        asked = one_of("prediction", asked, PREDICTIONS)
        if stated not in (None, asked):
            raise ValueError(f"{path} predicts {stated}, not {asked}. Leave prediction out.")
    elif stated is None and re.search(r"(?<![A-Za-z])(?i:sit)(?![a-z])", path.name):
        warnings.warn(
            f"{path.name} is named like SiT's weights, and does not say what it predicts. It is "
            'taken to predict noise. If it is a SiT, pass prediction="velocity".',
            stacklevel=3,
        )
    return asked or stated or "noise"


def _names(names: Mapping[str, str] | list[str] | None, count: int) -> list[str] | None:
    if isinstance(names, Mapping):
        return [names.get(str(number), str(number)) for number in range(count)]
    if names is not None and len(names) != count:
        warnings.warn(f"Left out {len(names)} class names, for {count} classes.", stacklevel=3)
        return None
    return names


def _check_fit(model: DiTTransformer2DModel, stored: _Stored, path: Path) -> None:
    weights = stored.weights
    expected = {name: parameter.shape for name, parameter in model.named_parameters()}
    found = {name: tensor.shape for name, tensor in weights.items()}
    problems = {
        "lacks": expected.keys() - found.keys(),
        "also has": found.keys() - expected.keys(),
        "has the wrong shape for": {k for k in expected.keys() & found if expected[k] != found[k]},
        "has no floats in": {k for k, v in weights.items() if not v.is_floating_point()},
    }
    for problem, keys in problems.items():
        if spelt := {*map(stored.spell, keys)}:
            raise _not_a_dit(path, f"it {problem} {min(spelt)} ({len(spelt)} such in all)")


def _use_positions(model: DiTTransformer2DModel, table: torch.Tensor | None, path: Path) -> None:
    """Follow the official code in using the file's table, if it is not the usual one."""
    usual = model.pos_embed.pos_embed
    if table is None:
        return
    if table.shape != usual.shape:
        raise _not_a_dit(path, f"its pos_embed is {tuple(table.shape)}, not {tuple(usual.shape)}")
    if (table.float() - usual).abs().max() > 0.005:  # more than rounding to bfloat16
        usual.copy_(table)
        model.pos_embed.register_buffer("pos_embed", usual)  # now save_pretrained keeps it


def _arguments_in(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the command line or the recipe that a training checkpoint holds, if any."""
    found = [content.get(key) for key in ("args", "recipe")]
    found = [vars(part) if isinstance(part, argparse.Namespace) else part for part in found]
    return {k: v for part in found if isinstance(part, Mapping) for k, v in part.items()}


def _stated_prediction(arguments: Mapping[str, Any], path: Path) -> str | None:
    """Return what a source's own arguments say that it predicts. Refuse any other schedule."""
    given = {key: value for key, value in arguments.items() if value is not None}
    is_sit = "path_type" in given or str(given.get("model")).lower().startswith("sit")
    usual = _AS_IN_SIT if is_sit else _AS_IN_DIT
    if odd := [f"{k}={v!r}" for k, v in given.items() if k in usual and not _same(v, usual[k])]:
        raise ValueError(
            f"{path} says {', '.join(odd)}. ditlab samples models that predict noise on DiT's "
            "schedule, or velocity on SiT's linear path, and would draw nonsense from this one. "
            "Use the code that trained it."
        )
    return "velocity" if is_sit else "noise" if given.keys() & {"model", *usual} else None


def _check_null_label(arguments: Mapping[str, Any], rows: int, path: Path) -> None:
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
