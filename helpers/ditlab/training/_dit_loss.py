"""The training objective."""

import torch
from diffusers import DiTTransformer2DModel

from ditlab._schedule import TRAIN_STEPS, alpha_bars

MAX_WEIGHT = 30.0


def diffusion_loss(
    model: DiTTransformer2DModel,
    latents: torch.Tensor,
    labels: torch.Tensor,
    generator: torch.Generator,
    *,
    label_dropout: float = 0.1,
) -> torch.Tensor:
    """Return the loss on clean latents (n, 4, h, w) with class numbers (n,).

    The CPU generator gives, in this order: timesteps, noise, and which labels are dropped.
    """
    count, device = len(latents), model.device
    t = torch.randint(TRAIN_STEPS, (count,), generator=generator)
    noise = torch.randn(latents.shape, generator=generator).to(device)
    dropped = torch.rand(count, generator=generator) < label_dropout
    labels = torch.where(dropped, model.config.num_embeds_ada_norm, labels.cpu())

    alpha_bar = _per_sample(alpha_bars()[t], noise)
    noisy = alpha_bar.sqrt() * latents.to(device) + (1 - alpha_bar).sqrt() * noise
    output = model(noisy, timestep=t.to(device), class_labels=labels.to(device)).sample
    predicted, blend = output[:, : noise.shape[1]], output[:, noise.shape[1] :]

    error = (predicted - noise) ** 2
    # Layout and class are settled at high noise, where the plain error is tiny. Weighting by
    # 1 / alpha_bar, up to a cap, makes a short run spend its steps there.
    loss = (error / alpha_bar.clamp(min=1 / MAX_WEIGHT)).mean()
    return loss + variance_loss(blend, error.detach(), t) if blend.numel() else loss


def variance_loss(blend: torch.Tensor, error: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
    """Return the term that trains a DiT's variance channels (Nichol and Dhariwal, 2021).

    It is the KL divergence, in nats, from the true denoising step to the model's.

    Args:
        blend: the variance channels, (n, 4, h, w). -1 picks the smallest sensible variance, and
            1 the largest.
        error: the squared error of the predicted noise, detached, in the same shape.
        t: the timesteps, (n,).
    """
    # The step from timestep 0 adds no noise, so its variance is never used.
    t = t.cpu()
    now, before = alpha_bars()[t.clamp(min=1)], alpha_bars()[t.clamp(min=1) - 1]
    beta = 1 - now / before
    smallest = beta * (1 - before) / (1 - now)
    log_ratio = (blend + 1) / 2 * _per_sample((beta / smallest).log(), blend)
    mean_gap = error * _per_sample(beta**2 / ((1 - beta) * (1 - now) * smallest), blend)
    divergence = (log_ratio - 1 + (1 + mean_gap) * torch.exp(-log_ratio)) / 2
    return (divergence * _per_sample(t > 0, blend)).mean()


def _per_sample(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.float().to(like.device).view(-1, 1, 1, 1)
