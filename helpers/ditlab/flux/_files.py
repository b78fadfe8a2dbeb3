"""A Flux pipeline's files: in a folder, in the cache, or still on the Hub."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, CLIPTextModel, T5EncoderModel

from ditlab.common import _weights
from ditlab.common._hub import explained, model_files
from ditlab.common._weights import CONFIG, PIPELINE_INDEX, read_json

MODELS = ("transformer", "vae", "text_encoder", "text_encoder_2")
_PARTS = (*MODELS, "scheduler", "tokenizer", "tokenizer_2")
_ENCODERS = {"text_encoder": CLIPTextModel, "text_encoder_2": T5EncoderModel}
# A file of a whole CLIP or T5 also holds these, which an encoder has no use for.
_OTHER_HALVES = (
    "vision_model.",
    "visual_projection.",
    "text_projection.",
    "logit_scale",
    "lm_head.",
)
_WEIGHTS = (".safetensors", ".bin")
_AGAIN = "Download or save the pipeline again."


def check_index(root: Path) -> None:
    if not (root / PIPELINE_INDEX).is_file():
        raise FileNotFoundError(
            f"{root} has no {PIPELINE_INDEX}. Pass the folder of a whole diffusers pipeline."
        )
    kind = read_json(root / PIPELINE_INDEX).get("_class_name")
    if kind != "FluxPipeline":
        raise ValueError(
            f"{root} holds a {kind}, not a FluxPipeline. Pass 'mini', 'dev' or 'schnell'."
        )


def weight_files(root: Path, models: Sequence[str]) -> list[Path]:
    """Return these models' weight files, or raise FileNotFoundError if one is missing."""
    return [file for name in models for file in _weights.weight_files(root / name)]


def count_parameters(root: Path) -> list[int]:
    """Count each model's parameters from its config alone, in the order of `MODELS`."""
    return [empty_model(root / name).num_parameters() for name in MODELS]


def empty_model(folder: Path) -> Any:
    with init_empty_weights():
        kind = _model_class(folder)
        if folder.name in _ENCODERS:
            return kind(AutoConfig.from_pretrained(folder))
        return kind.from_config(read_json(folder / CONFIG))


def load_model(folder: Path, dtype: torch.dtype) -> Any:
    """The libraries only log weights that they drop or make up. Here that is an error."""
    model, report = _weights.from_pretrained(_model_class(folder), folder, dtype)
    if extra := [key for key in report["unexpected_keys"] if not key.startswith(_OTHER_HALVES)]:
        raise misfit(folder, f"also has {min(extra)}")
    if report["missing_keys"]:
        raise misfit(folder, f"lacks {min(report['missing_keys'])}")
    return model


def misfit(path: Path, problem: str) -> ValueError:
    return ValueError(
        f"{path} does not fit this Flux model: it {problem}. For scaled fp8, take a GGUF or "
        "bfloat16 file instead. A LoRA goes to load_lora_weights; to save one into a pipeline, "
        "call fuse_lora and unload_lora_weights first. Otherwise, check dev against schnell."
    )


def _model_class(folder: Path) -> Any:
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder / CONFIG} is missing. {_AGAIN}")
    if folder.name in _ENCODERS:
        return _ENCODERS[folder.name]
    name = read_json(folder / CONFIG).get("_class_name")
    if name not in ("FluxTransformer2DModel", "AutoencoderKL", "AutoencoderTiny"):
        raise ValueError(f"{folder} holds a {name}, which is no part of Flux.")
    return getattr(diffusers, name)


def from_hub(repo: str, models: Sequence[str], before_weights: Callable[[Path], object]) -> Path:
    """Return a copy of a pipeline, with these models' weights.

    `before_weights` sees the configs first, and may raise.
    """
    index = huggingface_hub.try_to_load_from_cache(repo, PIPELINE_INDEX)
    with suppress(FileNotFoundError):  # an interrupted download goes on below
        if isinstance(index, str) and weight_files(Path(index).parent, models):
            return Path(index).parent

    sizes, download = model_files(repo)
    if PIPELINE_INDEX not in sizes:
        raise FileNotFoundError(f"{repo} on the Hub is not a diffusers pipeline. Check its name.")
    # Only the parts: FLUX.1's repositories hold the 24 GB transformer a second time.
    names = [name for name in sizes if name.count("/") == 1 and name.split("/")[0] in _PARTS]
    names = [name for name in names if not {"fp16", "bf16"} & {*name.replace("-", ".").split(".")}]
    safe = {name.split("/")[0] for name in names if name.endswith(".safetensors")}
    names = [name for name in names if ".bin" not in name or name.split("/")[0] not in safe]
    weights = [name for name in names if name.endswith(_WEIGHTS)]
    with explained(repo):
        root = download(PIPELINE_INDEX).parent
    check_index(root)
    with explained(repo):
        for name in sorted({*names} - {*weights}):
            download(name)
    before_weights(root)
    weights = [name for name in weights if name.split("/")[0] in models]
    needed = sum(sizes[name] for name in weights if not (root / name).exists())
    if needed > (free := shutil.disk_usage(root).free):
        raise OSError(
            f"{repo} needs {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB are free. "
            "Make room, or set HF_HOME to a larger disk."
        )
    with explained(repo):
        for name in weights:
            download(name)
    return root
