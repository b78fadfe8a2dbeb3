"""A Flux pipeline's files: in a folder, in the cache, or still on the Hub."""

import shutil
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from accelerate import init_empty_weights
from diffusers import AutoencoderKL, FluxTransformer2DModel
from transformers import AutoConfig, CLIPTextModel, T5EncoderModel

from ditlab.common import _model_folder
from ditlab.common._hub import explained, model_files
from ditlab.common._model_folder import CONFIG, PIPELINE_INDEX
from ditlab.common._weights import read_json

MODELS = ("transformer", "vae", "text_encoder", "text_encoder_2")
_PARTS = (*MODELS, "scheduler", "tokenizer", "tokenizer_2")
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


def weight_files(root: Path) -> list[Path]:
    """Return all weight files, or raise FileNotFoundError for the first that is missing."""
    return [file for name in MODELS for file in _model_folder.weight_files(root / name)]


def count_parameters(root: Path) -> list[int]:
    """Count each model's parameters from its config alone."""
    for name in MODELS:
        if not (root / name / CONFIG).is_file():
            raise FileNotFoundError(f"{root / name / CONFIG} is missing. {_AGAIN}")
    with init_empty_weights():
        models = [
            FluxTransformer2DModel.from_config(read_json(root / "transformer" / CONFIG)),
            AutoencoderKL.from_config(read_json(root / "vae" / CONFIG)),
            CLIPTextModel(AutoConfig.from_pretrained(root / "text_encoder")),
            T5EncoderModel(AutoConfig.from_pretrained(root / "text_encoder_2")),
        ]
    return [sum(parameter.numel() for parameter in model.parameters()) for model in models]


def from_hub(repo: str, before_weights: Callable[[Path], object]) -> Path:
    """Return a whole copy of a pipeline. `before_weights` sees its configs first, and may raise."""
    index = huggingface_hub.try_to_load_from_cache(repo, PIPELINE_INDEX)
    try:
        if isinstance(index, str) and weight_files(Path(index).parent):
            return Path(index).parent
    except FileNotFoundError:
        pass  # an interrupted download, which goes on below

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
