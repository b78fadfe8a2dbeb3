"""The update rules, each of which takes latents from one timestep to the next."""

from collections.abc import Callable

import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler

from ditlab.dit._inputs import BETA_END, BETA_START, TRAIN_STEPS, sampler_name, timesteps
from ditlab.dit._schedule import alpha_bars

# (latents, timestep, the model's guided output) -> the next latents
type Update = Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]

_BETAS = {"beta_start": BETA_START, "beta_end": BETA_END, "beta_schedule": "linear"}


def predict_clean(latents: torch.Tensor, noise: torch.Tensor, alpha_bar: float) -> torch.Tensor:
    return (latents - (1 - alpha_bar) ** 0.5 * noise) / alpha_bar**0.5


def make_sampler(
    name: str, steps: int, generators: list[torch.Generator], learns_variance: bool
) -> tuple[list[int], Update]:
    """Return the timesteps that a sampler visits, and its update rule.

    There is one generator for the whole batch, or one for each picture.
    """
    visited = timesteps(steps)
    match sampler_name(name):
        case "ddpm":
            return visited, _ddpm(visited, generators, learns_variance)
        case "ddim":
            return visited, _ddim(visited)
        case _:
            return _dpm_solver(len(visited))


def _ddpm(visited: list[int], generators: list[torch.Generator], learns_variance: bool) -> Update:
    variance = "learned_range" if learns_variance else "fixed_large"
    scheduler = DDPMScheduler(**_BETAS, variance_type=variance, clip_sample=False)
    # Its own float32 table loses digits in 1 - alpha_bar, which the official code keeps.
    scheduler.alphas_cumprod = alpha_bars()
    scheduler.set_timesteps(timesteps=visited)

    def update(latents: torch.Tensor, t: int, output: torch.Tensor) -> torch.Tensor:
        parts, count = [], len(generators)
        for x, y, rng in zip(latents.chunk(count), output.chunk(count), generators, strict=True):
            # The official code draws noise for a doubled batch, and uses the first half.
            both = scheduler.step(torch.cat([y] * 2), t, torch.cat([x] * 2), rng)
            parts.append(both.prev_sample[: len(x)])
        return torch.cat(parts)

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
