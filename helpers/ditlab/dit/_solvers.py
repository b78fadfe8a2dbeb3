"""The update rules, each of which takes latents from one timestep to the next."""

from collections.abc import Callable

import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler

from ditlab.dit._schedule import BETA_END, BETA_START, TRAIN_STEPS, alpha_bars, timesteps

# (latents, timestep, the model's guided output) -> the next latents
type Update = Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]

_BETAS = {"beta_start": BETA_START, "beta_end": BETA_END, "beta_schedule": "linear"}


def predict_clean(latents: torch.Tensor, noise: torch.Tensor, alpha_bar: float) -> torch.Tensor:
    return (latents - (1 - alpha_bar) ** 0.5 * noise) / alpha_bar**0.5


def make_sampler(
    name: str, steps: int, generator: torch.Generator, learns_variance: bool
) -> tuple[list[int], Update]:
    """Return the timesteps that a sampler visits, and its update rule."""
    visited = timesteps(steps)
    match str(name).strip().lower():
        case "ddpm":
            return visited, _ddpm(visited, generator, learns_variance)
        case "ddim":
            return visited, _ddim(visited)
        case "dpm++":
            return _dpm_solver(len(visited))
    raise ValueError(f"Unknown sampler {name!r}. Choose 'ddpm', 'ddim' or 'dpm++'.")


def _ddpm(visited: list[int], generator: torch.Generator, learns_variance: bool) -> Update:
    variance = "learned_range" if learns_variance else "fixed_large"
    scheduler = DDPMScheduler(**_BETAS, variance_type=variance, clip_sample=False)
    # Its own float32 table loses digits in 1 - alpha_bar, which the official code keeps.
    scheduler.alphas_cumprod = alpha_bars()
    scheduler.set_timesteps(timesteps=visited)

    def update(latents: torch.Tensor, t: int, output: torch.Tensor) -> torch.Tensor:
        # The official code draws noise for a doubled batch, and uses the first half.
        both = scheduler.step(torch.cat([output] * 2), t, torch.cat([latents] * 2), generator)
        return both.prev_sample[: len(latents)]

    return update


def _ddim(visited: list[int]) -> Update:
    """Written out, because diffusers 0.43's DDIMScheduler takes no custom timesteps."""
    signal = alpha_bars().tolist()
    after = dict(zip(visited, [signal[t] for t in visited[1:]] + [1.0], strict=True))

    def update(latents: torch.Tensor, t: int, output: torch.Tensor) -> torch.Tensor:
        noise = output[:, : latents.shape[1]]
        clean = predict_clean(latents, noise, signal[t])
        return after[t] ** 0.5 * clean + (1 - after[t]) ** 0.5 * noise

    return update


def _dpm_solver(steps: int) -> tuple[list[int], Update]:
    scheduler = DPMSolverMultistepScheduler(**_BETAS)
    if steps < TRAIN_STEPS:
        scheduler.set_timesteps(steps)
    else:  # its own spacing would visit one timestep twice, and divide by zero
        scheduler.set_timesteps(timesteps=timesteps(steps))

    def update(latents: torch.Tensor, t: int, output: torch.Tensor) -> torch.Tensor:
        return scheduler.step(output[:, : latents.shape[1]], t, latents).prev_sample

    return scheduler.timesteps.tolist(), update
