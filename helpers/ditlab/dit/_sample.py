"""Sample latents from a DiT with classifier-free guidance."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from diffusers import DiTTransformer2DModel

from ditlab.common._checks import finite_number, seed_numbers, whole_number
from ditlab.common._output import progress_bar
from ditlab.dit._edit import STRENGTH, checked_edit
from ditlab.dit._inputs import guided_timesteps
from ditlab.dit._labels import class_ids
from ditlab.dit._schedule import alpha_bars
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
    seed: int | Sequence[int] = 0,
    guided_channels: int = 3,
    guidance_interval: tuple[int, int] | None = None,
    start: torch.Tensor | None = None,
    strength: float = STRENGTH,
    mask: Any = None,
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
            With a list, each picture has its own seed, and is what that seed gives alone.
        guided_channels: how many latent channels are guided, from the first.
        guidance_interval: (low, high) timesteps, inclusive. Outside them there is no guidance.
        start: latents from `encode` to start from, one for all labels or one for each.
        strength: the share of the steps that is run on `start`. 0 returns it, and 1 ignores it.
        mask: where to repaint `start`: 1 or white to repaint, 0 or black to keep exactly. A PIL
            image, array or tensor, of the latents' size or the picture's.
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
        start=start,
        strength=strength,
        mask=mask,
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
    seed: int | Sequence[int] = 0,
    guided_channels: int = 3,
    guidance_interval: tuple[int, int] | None = None,
    start: torch.Tensor | None = None,
    strength: float = STRENGTH,
    mask: Any = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Iterator[Step]:
    """Yield every step that `sample_latents` takes with the same arguments."""
    channels, side = model.config.in_channels, model.config.sample_size
    wanted = torch.tensor(class_ids(model, labels))
    both = torch.cat([wanted, torch.full_like(wanted, model.config.num_embeds_ada_norm)])
    scale = finite_number("cfg_scale, the guidance scale,", cfg_scale)
    guided = whole_number("guided_channels", guided_channels, 0, channels)
    rows = len(both) if batch_size is None else whole_number("batch_size", batch_size, 1)
    generators = [torch.Generator().manual_seed(one) for one in seed_numbers(seed, len(wanted))]
    edit = checked_edit(start, strength, mask, (len(wanted), channels, side, side))
    learns_variance = (model.config.out_channels or channels) == 2 * channels
    visited, update = make_sampler(sampler, steps, generators, learns_variance)
    signal = alpha_bars().tolist()
    visited = edit.remaining(visited) if edit else visited
    with_guidance = guided_timesteps(visited, scale, guidance_interval)

    def denoise() -> Iterator[Step]:  # nested, so that bad arguments fail at the call
        if edit and not visited:
            yield Step(0, edit.start, edit.start)
            return
        shape = (len(wanted) // len(generators), channels, side, side)
        noise = torch.cat([torch.randn(shape, generator=one) for one in generators])
        latents = edit.first(noise, signal[visited[0]]) if edit else noise
        # An accelerated DiT saves work when it is told what is coming.
        call = (
            model._for_schedule(visited, both) if hasattr(type(model), "_for_schedule") else model
        )
        predict = functools.partial(_predict, model, call, rows=rows)
        with progress_bar("Sampling", len(visited), progress) as bar:
            for t, signal_after in zip(
                visited, [*(signal[t] for t in visited[1:]), 1], strict=True
            ):
                if t in with_guidance:
                    doubled = torch.cat([latents] * 2)
                    output, plain = predict(doubled, t, both).chunk(2)
                    push = output[:, :guided] - plain[:, :guided]
                    output[:, :guided] = plain[:, :guided] + scale * push
                else:
                    output = predict(latents, t, wanted)
                clean = predict_clean(latents, output[:, :channels], signal[t])
                latents = update(latents, t, output)
                if edit:
                    latents, clean = (
                        edit.kept(latents, noise, signal_after),
                        edit.kept(clean, noise, 1),
                    )
                if not latents.isfinite().all():
                    raise ValueError(
                        f"The latents turned to NaN or infinity at timestep {t}. Lower cfg_scale, "
                        "load the model with dtype=torch.float32, or check its weights."
                    )
                bar.update()
                yield Step(t, latents, clean)

    return denoise()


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
