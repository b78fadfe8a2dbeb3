"""Find a model's files in a diffusers folder, which holds a pipeline or the model alone."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ditlab.common._weights import read_file, read_json

CONFIG = "config.json"
PIPELINE_INDEX = "model_index.json"
SCHEDULER_CONFIG = "scheduler/scheduler_config.json"


def weight_names(stems: Iterable[str] = ("diffusion_pytorch_model",)) -> list[str]:
    """Return the names of weight files, in order of preference. An index lists a model's shards."""
    endings = ["safetensors", "safetensors.index.json", "bin", "bin.index.json"]
    endings += ["fp16.safetensors", "bf16.safetensors", "fp16.bin"]
    return [f"{stem}.{ending}" for ending in endings for stem in stems]


def model_folder(root: Path, part: str) -> Path:
    """Return the folder with the config of a `part` such as "vae": its subfolder, or the root."""
    for folder in (root / part, root):
        if (folder / CONFIG).is_file():
            return folder
    loose = sorted(p.name for p in root.iterdir() if p.suffix in (".pt", ".pth", ".safetensors"))
    hint = f"If you meant a file in it, such as {loose[0]}, pass that file's path." if loose else ""
    raise FileNotFoundError(
        f"{root} is not a diffusers folder: it has neither {CONFIG} nor {part}/{CONFIG}. "
        + (hint or "Pass the folder that save_pretrained wrote.")
    )


def shard_names(index: Path) -> list[str]:
    shards = sorted(set(read_json(index).get("weight_map", {}).values()))
    if not shards or any(Path(shard).name != shard for shard in shards):
        raise ValueError(f"{index} must list files in its own folder. Download it again.")
    return shards


def weight_files(folder: Path) -> list[Path]:
    """Return the file with a model's weights, or all its shards."""
    names = weight_names(["diffusion_pytorch_model", "model", "pytorch_model"])
    first = next((folder / name for name in names if (folder / name).is_file()), None)
    if first is None:
        raise FileNotFoundError(
            f"{folder} has no weights, such as {names[0]}. Download or save the model again."
        )
    files = [folder / name for name in shard_names(first)] if first.suffix == ".json" else [first]
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"The shard {file} is missing. Download or save it again.")
    return files


def from_pretrained(kind: Any, folder: Path, dtype: Any) -> tuple[Any, dict[str, list[str]]]:
    """Load a diffusers or transformers model, and return the library's report on its keys too."""
    files = weight_files(folder)
    variant = next((one for one in ("fp16", "bf16") if f".{one}" in files[0].suffixes), None)
    options = {"use_safetensors": files[0].suffix == ".safetensors", "variant": variant}
    try:
        return kind.from_pretrained(folder, torch_dtype=dtype, output_loading_info=True, **options)
    except Exception as error:  # each library has its own kinds
        for file in files:
            read_file(file)  # whose errors name the cause
        raise OSError(f"Could not load {folder} ({error}). Download or save it again.") from error
