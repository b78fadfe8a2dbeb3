"""Sample latents from a DiT with classifier-free guidance."""

import functools
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import DiTTransformer2DModel

from ditlab.common._checks import finite_number, seed_number, whole_number
from ditlab.common._output import progress_bar
from ditlab.dit._labels import class_ids
from ditlab.dit._schedule import TRAIN_STEPS, alpha_bars
from ditlab.dit._solvers import make_sampler, predict_clean


class Step(NamedTuple):
    """One denoising step: its timestep, the latents after it, and its guess at the clean ones."""

    timestep: int
    latents: torch.Tensor
    clean: torch.Tensor


def sample_latents(
    model: DiTTransformer2DModel,
    labels: Any,
    *,
    sampler: str = "ddpm",
    steps: int = 250,
    cfg_scale: float = 4.0,
    seed: int = 0,
    guided_channels: int = 3,
    guidance_interval: tuple[int, int] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> torch.Tensor:
    """Return float32 latents (len(labels), 4, h, w) on the CPU. The defaults are the official ones.

    Args:
        labels: class numbers or names: one, or a sequence, array or tensor of them.
        sampler: "ddpm", "ddim" or "dpm++".
        steps: from 2 to 1000.
        cfg_scale: the strength of guidance. 1 is none, and 0 ignores the label.
        seed: seeds a private CPU generator, which gives all the noise, in the official order.
        guided_channels: how many latent channels are guided, from the first.
        guidance_interval: (low, high) timesteps, inclusive. Outside them there is no guidance.
        batch_size: the most rows in one model call. A guided label takes two rows.
        progress: whether to show a progress bar.
    """
    trajectory = sample_steps(
        model,
        labels,
        sampler=sampler,
        steps=steps,
        cfg_scale=cfg_scale,
        seed=seed,
        guided_channels=guided_channels,
        guidance_interval=guidance_interval,
        batch_size=batch_size,
        progress=progress,
    )
    return deque(trajectory, maxlen=1)[0].latents


def sample_steps(
    model: DiTTransformer2DModel,
    labels: Any,
    *,
    sampler: str = "ddpm",
    steps: int = 250,
    cfg_scale: float = 4.0,
    seed: int = 0,
    guided_channels: int = 3,
    guidance_interval: tuple[int, int] | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Iterator[Step]:
    """Yield every step that `sample_latents` takes with the same arguments."""
    channels, side = model.config.in_channels, model.config.sample_size
    wanted = torch.tensor(class_ids(model, labels))
    both = torch.cat([wanted, torch.full_like(wanted, model.config.num_embeds_ada_norm)])
    scale = finite_number("cfg_scale, the guidance scale,", cfg_scale)
    guided = whole_number("guided_channels", guided_channels, 0, channels)
    low, high = _interval(guidance_interval)
    rows = len(both) if batch_size is None else whole_number("batch_size", batch_size, 1)
    generator = torch.Generator().manual_seed(seed_number(seed))
    learns_variance = (model.config.out_channels or channels) == 2 * channels
    visited, update = make_sampler(sampler, steps, generator, learns_variance)
    signal = alpha_bars().tolist()
    if scale != 1 and (high <= 1 or not any(low <= t <= high for t in visited)):
        warnings.warn(
            f"guidance_interval={guidance_interval} leaves guidance off: it is in timesteps, and "
            f"this run visits {visited[0]}, {visited[1]}, ... {visited[-1]}.",
            stacklevel=2,
        )

    def denoise() -> Iterator[Step]:  # nested, so that bad arguments fail at the call
        latents = torch.randn(len(wanted), channels, side, side, generator=generator)
        # An accelerated DiT saves work when it is told what is coming.
        call = (
            model._for_schedule(visited, both) if hasattr(type(model), "_for_schedule") else model
        )
        predict = functools.partial(_predict, model, call, rows=rows)
        with progress_bar("Sampling", len(visited), progress) as bar:
            for t in visited:
                if scale != 1 and low <= t <= high:
                    doubled = torch.cat([latents] * 2)
                    output, plain = predict(doubled, t, both).chunk(2)
                    push = output[:, :guided] - plain[:, :guided]
                    output[:, :guided] = plain[:, :guided] + scale * push
                else:
                    output = predict(latents, t, wanted)
                clean = predict_clean(latents, output[:, :channels], signal[t])
                latents = update(latents, t, output)
                if not latents.isfinite().all():
                    raise ValueError(
                        f"The latents turned to NaN or infinity at timestep {t}. Lower cfg_scale, "
                        "load the model with dtype=torch.float32, or check its weights."
                    )
                bar.update()
                yield Step(t, latents, clean)

    return denoise()


def _interval(interval: Any) -> tuple[int, int]:
    if interval is None:
        return 0, TRAIN_STEPS - 1
    try:
        low, high = interval
    except (TypeError, ValueError):
        raise ValueError(f"guidance_interval must be (low, high), not {interval!r}.") from None
    if isinstance(high, float | np.floating) and 0 < high <= 1:
        raise ValueError(
            f"guidance_interval takes timesteps from 0 to 999, not fractions such as {interval!r}. "
            "To guide the middle, pass (200, 800)."
        )
    low = whole_number("The low end of guidance_interval", low, 0, TRAIN_STEPS - 1)
    return low, whole_number("The high end of guidance_interval", high, low, TRAIN_STEPS - 1)


@torch.no_grad()
def _predict(
    model: Any, call: Any, latents: torch.Tensor, t: int, labels: torch.Tensor, rows: int
) -> torch.Tensor:
    """Run the model on at most `rows` latents at a time. Input and output are on the CPU."""
    device, dtype = model.device, model.dtype
    # In train mode, a stock diffusers DiT drops labels at random.
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        outputs = [
            call(
                x.to(device, dtype),
                timestep=torch.full((len(x),), t, device=device),
                class_labels=y.to(device),
            ).sample
            for x, y in zip(latents.split(rows), labels.split(rows), strict=True)
        ]
    finally:
        for module in training:
            module.training = True
    return torch.cat(outputs).float().cpu()
