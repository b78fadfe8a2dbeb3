"""Find a model's files in a diffusers folder, which holds a pipeline or the model alone."""

from pathlib import Path

from ditlab._weights import read_json

CONFIG = "config.json"
PIPELINE_INDEX = "model_index.json"
# In order of preference. An index lists the shards of a large model.
WEIGHT_FILES = (
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.fp16.safetensors",
    "diffusion_pytorch_model.bf16.safetensors",
    "diffusion_pytorch_model.fp16.bin",
)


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
    first = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if first is None:
        raise FileNotFoundError(
            f"{folder} has no weights, such as {WEIGHT_FILES[0]}. Download or save the model again."
        )
    files = [folder / name for name in shard_names(first)] if first.suffix == ".json" else [first]
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"The shard {file} is missing. Download or save it again.")
    return files
