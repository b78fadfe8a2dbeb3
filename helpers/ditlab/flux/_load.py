"""Load the mini Flux, or a real one."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from transformers import AutoTokenizer, CLIPTextModel, CLIPTokenizer, T5EncoderModel

from ditlab.common._devices import pick_device, pick_dtype
from ditlab.common._files import PathLike, data_path
from ditlab.common._hub import fetch, locate
from ditlab.common._weights import read_file
from ditlab.flux import _files
from ditlab.flux._memory import plan
from ditlab.flux._pipeline import FluxPipeline, tidy_progress
from ditlab.specs import MINI_FLUX_T5, SOURCES
from ditlab.vae import load_vae


def load_flux(
    source: PathLike = "mini",
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> FluxPipeline:
    """Return a diffusers FluxPipeline whose default size, steps and guidance suit the model.

    Args:
        source: "mini", "dev", "schnell", a Hub id or a pipeline's folder.
        device: by default the first there is of CUDA, MPS and CPU. What does not fit on a CUDA
            GPU stays in RAM, and moves over as it is needed.
        dtype: by default float32 for the mini. Others get bfloat16 where the device has it, and
            otherwise float32 if that fits.
    """
    where, asked = pick_device(device), None if dtype is None else pick_dtype(dtype)

    def check_room(configs: Path) -> None:
        plan(_files.count_parameters(configs), where, asked)

    root = locate(source, SOURCES["flux"], lambda repo: _files.from_hub(repo, check_room))
    with _no_side_effects():
        if root.resolve() == data_path("mini_flux"):
            return tidy_progress(_load_mini(root, asked or torch.float32).to(where))
        _files.check_index(root)
        files = _files.weight_files(root)
        chosen, offload = plan(_files.count_parameters(root), where, asked)
        if chosen == torch.float16:
            warnings.warn("Flux can overflow in float16. Leave dtype out to be safe.", stacklevel=2)
        try:
            pipe = FluxPipeline.from_pretrained(root, torch_dtype=chosen)
        except Exception as error:  # each part's loader has its own kinds
            for file in files:
                read_file(file)  # whose errors name the cause
            raise OSError(f"Could not load {root} ({error}). Download or save it again.") from error
    if offload == "model":
        pipe.enable_model_cpu_offload(device=where)
    elif offload == "sequential":
        pipe.enable_sequential_cpu_offload(device=where)
    else:
        pipe.to(where)
    return tidy_progress(pipe)


@contextmanager
def _no_side_effects() -> Iterator[None]:
    state = torch.get_rng_state()  # by hand, since importing torchax breaks fork_rng
    try:
        with warnings.catch_warnings():
            # Its successor is silently ignored by the older diffusers that we also support.
            warnings.filterwarnings("ignore", "`torch_dtype` is deprecated")
            yield
    finally:
        torch.set_rng_state(state)


def _load_mini(root: Path, dtype: torch.dtype) -> FluxPipeline:
    t5 = fetch(
        MINI_FLUX_T5,
        ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
    )
    vae = load_vae("ema", device="cpu", dtype=dtype)
    vae.register_to_config(shift_factor=0.0)  # FluxPipeline adds it, and this VAE has None
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler.from_pretrained(root / "scheduler"),
        vae=vae,
        text_encoder=CLIPTextModel.from_pretrained(root / "text_encoder", dtype=dtype),
        tokenizer=CLIPTokenizer.from_pretrained(root / "tokenizer"),
        text_encoder_2=T5EncoderModel.from_pretrained(t5, dtype=dtype),
        tokenizer_2=AutoTokenizer.from_pretrained(t5),
        transformer=FluxTransformer2DModel.from_pretrained(root / "transformer", torch_dtype=dtype),
    )
