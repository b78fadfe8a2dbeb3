"""Refuse, by name, whatever in a pipeline the JAX port would not reproduce."""

from collections.abc import Iterator
from typing import Any

import diffusers

from ditlab.flux._files import MODELS
from ditlab.flux._inputs import STEP
from ditlab.flux._pipeline import FluxPipeline

# Options of the Euler scheduler that change more than its noise levels, and their usual values.
_EULER = {"stochastic_sampling": False, "num_train_timesteps": 1000, "use_flow_sigmas": False}


def check_portable(pipe: diffusers.FluxPipeline) -> None:
    if any(hasattr(part, "_hf_hook") for part in pipe.components.values()):
        raise ValueError("This pipeline is offloaded. Load it with load_flux(..., device='cpu').")
    if getattr(pipe, "token_range", None):
        raise ValueError("This pipeline is compiled for torch. Pass the one it was made from.")
    if 2 * pipe.vae_scale_factor != STEP:
        raise ValueError(f"Flux's VAE shrinks by 8, and this one by {pipe.vae_scale_factor}.")
    if feature := next(_unported(pipe), None):
        raise ValueError(
            f"The JAX port does not reproduce {feature}. Undo that, or use the torch pipeline."
        )


def _unported(pipe: Any) -> Iterator[str]:
    for method in ("__call__", "encode_prompt", "prepare_latents"):
        known = [getattr(kind, method) for kind in (diffusers.FluxPipeline, FluxPipeline)]
        if getattr(type(pipe), method) not in known:
            yield f"{type(pipe).__name__}'s own {method}"
    if type(pipe.scheduler) is not diffusers.FlowMatchEulerDiscreteScheduler:
        yield f"{type(pipe.scheduler).__name__}, only FlowMatchEulerDiscreteScheduler"
    for key, usual in _EULER.items():
        if (value := pipe.scheduler.config.get(key) or usual) != usual:
            yield f"the scheduler's {key}={value!r}"
    if not isinstance(pipe.vae, diffusers.AutoencoderKL | diffusers.AutoencoderTiny):
        yield f"a VAE of the class {type(pipe.vae).__name__}"
    if getattr(pipe.vae, "use_tiling", False):
        yield "the VAE's enable_tiling()"
    for name in MODELS:
        if (model := getattr(pipe, name)) is None:
            yield f"a pipeline without its {name}"
        elif hasattr(model, "_orig_mod"):
            yield f"a {name} that torch.compile has wrapped"
        elif getattr(model, "hf_quantizer", None) is not None:
            yield f"a quantised {name}"
        else:
            for part in model.modules():  # caches, layerwise casting and group offloading
                for hook in getattr(getattr(part, "_diffusers_hook", None), "hooks", ()):
                    yield f"the {name}'s {hook}"
