"""Load the mini Flux, or a real one."""

import copy
import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers import FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from transformers import AutoTokenizer, CLIPTextModel, CLIPTokenizer, T5EncoderModel

from ditlab.common._devices import pick_device, pick_dtype
from ditlab.common._files import PathLike, data_path
from ditlab.common._hub import fetch, hub_model, locate
from ditlab.common._weights import model_folder
from ditlab.flux import _files, _transformer
from ditlab.flux._memory import Plan, plan
from ditlab.flux._pipeline import FluxPipeline, settings_of, tidy_progress
from ditlab.specs import FLUX_DEV, MINI_FLUX_T5, SOURCES
from ditlab.vae import VAE, load_vae


def load_flux(
    source: PathLike = "mini",
    *,
    transformer: FluxTransformer2DModel | PathLike | None = None,
    vae: VAE | PathLike | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> FluxPipeline:
    """Return a diffusers FluxPipeline whose default size, steps and guidance suit the model.

    Args:
        source: "mini", "dev", "schnell", a Hub id or a pipeline's folder.
        transformer: takes the place of the source's, which is then not downloaded. A model, a GGUF
            file, a .safetensors file in Black Forest Labs' layout or diffusers', or a folder.
        vae: takes the place of the source's too. A model, which is copied, or whatever `load_vae`
            takes: "tiny" for the mini, or "madebyollin/taef1" for FLUX.1.
        device: by default `pick_device`'s. What does not fit on a CUDA GPU stays in RAM, and moves
            over as it is needed.
        dtype: by default a given model's, or float32 for the mini. Others get bfloat16 where the
            device has it, and otherwise float32 if that fits.
    """
    where, asked = pick_device(device), None if dtype is None else pick_dtype(dtype)
    if isinstance(transformer, str | os.PathLike):
        transformer = locate(transformer, SOURCES["flux"], lambda r: hub_model(r, "transformer"))
    elif isinstance(transformer, FluxTransformer2DModel):
        if asked not in (None, transformer.dtype):
            raise ValueError(f"This transformer is in {transformer.dtype}. Leave dtype out.")
        asked = transformer.dtype
    elif transformer is not None:
        kind = type(transformer).__name__
        raise ValueError(f"transformer must be a FluxTransformer2DModel or a path, not a {kind}.")
    given = {"transformer": transformer, "vae": (vae := _own_vae(vae))}
    names = [name for name in _files.MODELS if given.get(name) is None]

    @functools.cache
    def plan_for(root: Path) -> Plan:
        counts, quantised = _files.count_parameters(root), _transformer.quantised_bytes(transformer)
        return plan(counts[1:] if quantised else counts, where, asked, quantised)

    root = locate(source, SOURCES["flux"], lambda repo: _files.from_hub(repo, names, plan_for))
    with _no_side_effects():
        if root.resolve() == data_path("mini_flux"):
            chosen, offload = asked or torch.float32, "none"
            model = _load_transformer(transformer or root, root, chosen)
            vae = _fitted(vae or load_vae("ema", device="cpu"), root, chosen)
            pipe = FluxPipeline(transformer=model, vae=vae, **_mini_parts(root, chosen))
            guard = functools.partial(_cut_stock_length, settings_of(pipe).text_tokens)
            pipe.text_encoder_2.register_forward_pre_hook(guard)
        else:
            _files.check_index(root)
            _files.weight_files(root, names)
            chosen, offload = plan_for(root)
            if chosen == torch.float16:
                notice = "Flux can overflow in float16. Leave dtype out to be safe."
                warnings.warn(notice, stacklevel=2)
            models = {} if vae is None else {"vae": _fitted(vae, root, chosen)}
            models["transformer"] = _load_transformer(transformer or root, root, chosen)
            models |= {n: _files.load_model(root / n, chosen) for n in names if n not in models}
            try:
                pipe = FluxPipeline.from_pretrained(root, **models, torch_dtype=chosen)
            except Exception as error:  # each tokenizer's loader has its own kinds
                raise OSError(f"Could not load {root} ({error}). Download it again.") from error
    if offload == "model":
        pipe.enable_model_cpu_offload(device=where)
    elif offload == "sequential":
        pipe.enable_sequential_cpu_offload(device=where)
    else:
        pipe.to(where)
    return tidy_progress(pipe)


def _load_transformer(given: Any, root: Path, dtype: torch.dtype) -> FluxTransformer2DModel:
    if isinstance(given, Path) and given.is_file():
        return _transformer.from_file(given, root / "transformer", dtype)
    if isinstance(given, Path):
        given = _files.load_model(model_folder(given, "transformer"), dtype)
    _transformer.check_interface(given, root / "transformer")
    return given


def _own_vae(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        return load_vae(given, device="cpu")
    if isinstance(given, diffusers.AutoencoderKL | diffusers.AutoencoderTiny | None):
        return copy.deepcopy(given)  # the pipeline moves it, and changes its type
    raise ValueError(f"vae must be a VAE, or its name or path, not a {type(given).__name__}.")


def _fitted(vae: Any, root: Path, dtype: torch.dtype) -> Any:
    needed = _files.empty_model(root / "transformer").config.in_channels // 4
    if vae.config.latent_channels != needed:
        raise ValueError(
            f"This VAE has {vae.config.latent_channels} latent channels, and this Flux draws "
            f"{needed}. The mini takes 'tiny' or 'ema', and FLUX.1 takes 'madebyollin/taef1'."
        )
    vae.register_to_config(shift_factor=vae.config.shift_factor or 0.0)  # FluxPipeline adds it
    return torch.nn.Module.to(vae, dtype)  # its own `to` logs a needless warning


@contextmanager
def _no_side_effects() -> Iterator[None]:
    state = torch.get_rng_state()  # by hand, since importing torchax breaks fork_rng
    # Each library would show a widget for each model, and a saved notebook cannot show it again.
    had_bars = diffusers.logging.is_progress_bar_enabled()
    diffusers.logging.disable_progress_bar()
    hook = transformers.logging.set_tqdm_hook(lambda make, a, k: make(*a, **k | {"disable": True}))
    try:
        with warnings.catch_warnings():
            # Its successor is silently ignored by the older diffusers that we also support.
            warnings.filterwarnings("ignore", "`torch_dtype` is deprecated")
            yield
    finally:
        torch.set_rng_state(state)
        transformers.logging.set_tqdm_hook(hook)
        if had_bars:
            diffusers.logging.enable_progress_bar()


def _mini_parts(root: Path, dtype: torch.dtype) -> dict[str, Any]:
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    t5 = fetch(MINI_FLUX_T5, files)
    return {
        "scheduler": FlowMatchEulerDiscreteScheduler.from_pretrained(root / "scheduler"),
        "text_encoder": CLIPTextModel.from_pretrained(root / "text_encoder", dtype=dtype),
        "tokenizer": CLIPTokenizer.from_pretrained(root / "tokenizer"),
        "text_encoder_2": T5EncoderModel.from_pretrained(t5, dtype=dtype),
        "tokenizer_2": AutoTokenizer.from_pretrained(t5),
    }


def _cut_stock_length(length: int, t5: Any, args: Any) -> Any:
    """diffusers' other pipelines pad to FLUX.1's length, from which the mini draws mush."""
    if not args or args[0] is None or args[0].shape[1] != FLUX_DEV.text_tokens:
        return None
    warnings.warn(
        f"The mini reads {length} text tokens, not {FLUX_DEV.text_tokens}, so the rest are cut. "
        "ditlab.flux.img2img and ditlab.flux.inpaint also carry over its size and guidance.",
        stacklevel=1,
    )
    ids = args[0][:, :length].clone()
    ids[:, -1] = ids[:, -1].masked_fill(
        ids[:, -1] != t5.config.pad_token_id, t5.config.eos_token_id
    )
    return (ids, *args[1:])
