"""A transformer from elsewhere than the pipeline's folder: an object, a folder or a single file."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import FluxTransformer2DModel
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers
from diffusers.models.model_loading_utils import load_gguf_checkpoint

from ditlab.common._weights import read_file
from ditlab.flux._files import empty_model, misfit

_PREFIX = "model.diffusion_model."  # in ComfyUI's files
_JOINED = (
    "attn.to_q",
    "attn.to_k",
    "attn.to_v",
    "proj_mlp",
)  # the rows of a single block's linear1
_REAL_WIDTH = 3072


def quantised_bytes(transformer: Any) -> int:
    """Return the size of a quantised transformer or its file, which no dtype changes, or else 0."""
    if isinstance(transformer, Path):
        return transformer.stat().st_size if _is_gguf(transformer) else 0
    if getattr(transformer, "hf_quantizer", None) is None:
        return 0
    return sum(parameter.nbytes for parameter in transformer.parameters())


def check_interface(transformer: Any, folder: Path) -> None:
    """Raise unless a transformer takes the inputs that the config in `folder` names."""
    own = empty_model(folder).config
    for key in ("in_channels", "joint_attention_dim", "pooled_projection_dim"):
        if transformer.config.get(key) != own[key]:
            raise ValueError(
                f"This transformer's {key} is {transformer.config.get(key)}, and the pipeline "
                f"needs {own[key]}. Pass the source that it was made for."
            )


def from_file(path: Path, folder: Path, dtype: torch.dtype) -> FluxTransformer2DModel:
    """Load a .safetensors or GGUF file into the model whose config is in `folder`."""
    is_gguf, empty = _is_gguf(path), empty_model(folder)
    weights = _read_gguf(path) if is_gguf else read_file(path)
    if not isinstance(weights, Mapping):
        raise misfit(path, "holds no state dict")
    if ours := {k.removeprefix(_PREFIX): v for k, v in weights.items() if k.startswith(_PREFIX)}:
        if others := sorted({key.split(".")[0] for key in weights if not key.startswith(_PREFIX)}):
            notice = f"Only the transformer is taken from {path.name}, not its {', '.join(others)}."
            warnings.warn(notice, stacklevel=4)
        weights = ours
    if any(key.startswith("double_blocks.") for key in weights):
        weights = _from_bfl_layout(dict(weights), empty.inner_dim, path)
    expected = empty.state_dict()
    if extra := weights.keys() - expected.keys():
        raise misfit(path, f"also has {min(extra)}")
    for key, wanted in expected.items():
        if key not in weights:
            raise misfit(path, f"lacks the counterpart of {key}")
        if getattr(weights[key], "quant_shape", weights[key].shape) != wanted.shape:
            raise misfit(path, f"has the wrong shape for the counterpart of {key}")
        if not is_gguf and not weights[key].is_floating_point():
            raise misfit(path, f"has no floats in the counterpart of {key}")
    quantisation = diffusers.GGUFQuantizationConfig(compute_dtype=dtype) if is_gguf else None
    return FluxTransformer2DModel.from_single_file(
        weights, config=str(folder), torch_dtype=dtype, quantization_config=quantisation
    )


def _is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _read_gguf(path: Path) -> dict[str, torch.Tensor]:
    if not diffusers.utils.is_gguf_available():
        raise ImportError(f"Reading {path.name} needs `pip install gguf`, and then a restart.")
    try:
        return load_gguf_checkpoint(str(path))
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(
            f"{path} is cut off, damaged, or in a type that diffusers lacks ({error}). "
            "Download it again, or choose another, such as Q4_K_S or Q8_0."
        ) from error


def _from_bfl_layout(weights: dict[str, Any], width: int, path: Path) -> dict[str, Any]:
    """diffusers' converter drops what it does not know, such as fp8 scales. Here that stays in."""
    # diffusers 0.43 cuts linear1 at FLUX.1's width whatever the config says, so it gets a dummy.
    joined = {key: weights[key] for key in weights if key.split(".")[2:3] == ["linear1"]}
    joined = {key: value for key, value in joined.items() if key.endswith((".weight", ".bias"))}
    weights |= {key: torch.empty(7 * _REAL_WIDTH, 0) for key in joined}
    try:
        converted = convert_flux_transformer_checkpoint_to_diffusers(weights)
    except (KeyError, IndexError, ValueError) as error:
        lora = min((key for key in weights if "lora" in key), default="")
        raise misfit(path, f"has {lora}" if lora else f"lacks {error}") from error
    for key, tensor in joined.items():
        _, block, _, kind = key.split(".")
        parts = tensor.tensor_split([width, 2 * width, 3 * width])
        for name, part in zip(_JOINED, parts, strict=True):
            converted[f"single_transformer_blocks.{block}.{name}.{kind}"] = torch.cat([part])
    return converted | weights  # it has taken out of `weights` all that it used
