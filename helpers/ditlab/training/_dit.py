"""The DiT's loss, and the training loop set up for it."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers import DiTTransformer2DModel

from ditlab.common._files import PathLike
from ditlab.diffusion import TRAIN_STEPS
from ditlab.dit._labels import class_ids
from ditlab.dit._sample import alpha_bars, sample_latents
from ditlab.training._classes import training_labels
from ditlab.training._loop import Trained, fit
from ditlab.training._processes import own_rows
from ditlab.training._run import Recipe

MAX_WEIGHT = 30.0
_KEEP_WEIGHT, _KEPT_PICTURES = 4.0, 96


def train(
    model: DiTTransformer2DModel,
    latents: torch.Tensor,
    labels: Any,
    recipe: Recipe,
    *,
    keep: Any = None,
    checkpoint: PathLike | None = None,
    save_every: int = 100,
    stop_at: int | None = None,
    callback: Callable[[int, Any], object] | None = None,
    callback_every: int = 100,
    bf16: bool = False,
    compile_blocks: bool = False,
    progress: bool = True,
) -> Trained:
    """Train a copy of a DiT on latents (n, 4, h, w) and their n labels. `fit` has the options.

    The model comes from `new_dit`, or from `ditlab.load_dit` to fine-tune, and is left as it is.
    Labels are class names or numbers. Those from `read_folder` go to the classes of their names.
    `keep` lists classes that the model should go on drawing as it does now. Each step then also
    holds a batch of its own pictures of them to its first predictions.
    """
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    if checkpoint is not None and not isinstance(model, DiTTransformer2DModel):
        raise ValueError(
            f"A checkpoint holds a plain DiT, not a {type(model).__name__}. Merge or unwrap it, "
            "or leave checkpoint out."
        )
    model = model if isinstance(model, DiTTransformer2DModel) else copy.deepcopy(model).eval()
    labels = torch.tensor(training_labels(model, labels))
    latents = _checked_latents(model, latents, len(labels))
    kept = () if keep is None else _own_pictures(model, keep, progress)
    teacher = _for_inference(model) if kept else None

    def loss(dit: DiTTransformer2DModel, generator: torch.Generator, _: int) -> torch.Tensor:
        batch = torch.randint(len(latents), (recipe.batch_size,), generator=generator)
        dropout = recipe.label_dropout
        error = diffusion_loss(dit, latents[batch], labels[batch], generator, label_dropout=dropout)
        if not kept:
            return error
        batch = torch.randint(len(kept[0]), (recipe.batch_size,), generator=generator)
        inputs = _noised(dit, kept[0][batch], kept[1][batch], generator, dropout)
        with torch.no_grad():
            before = _output(teacher, inputs)
        return error + _KEEP_WEIGHT * inputs.weighted((_output(dit, inputs) - before) ** 2)

    return fit(
        model,
        loss,
        recipe,
        data=(latents, labels, *kept[1:]),
        checkpoint=checkpoint,
        save_every=save_every,
        stop_at=stop_at,
        callback=callback,
        callback_every=callback_every,
        bf16=bf16,
        compile_blocks=compile_blocks,
        progress=progress,
    )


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
    inputs = _noised(model, latents, labels, generator, label_dropout)
    output, channels = _output(model, inputs), latents.shape[1]
    error, blend = (output[:, :channels] - inputs.noise) ** 2, output[:, channels:]
    loss = inputs.weighted(error)
    return loss + variance_loss(blend, error.detach(), inputs.t) if blend.numel() else loss


class _Noised(NamedTuple):
    latents: torch.Tensor
    t: torch.Tensor
    labels: torch.Tensor
    noise: torch.Tensor
    alpha_bar: torch.Tensor

    def weighted(self, error: torch.Tensor) -> torch.Tensor:
        # Layout and class are settled at high noise, where the plain error is tiny. Weighting by
        # 1 / alpha_bar, up to a cap, makes a short run spend its steps there.
        return (error / self.alpha_bar.clamp(min=1 / MAX_WEIGHT)).mean()


def _noised(
    model: Any, latents: torch.Tensor, labels: torch.Tensor, rng: torch.Generator, dropout: float
) -> _Noised:
    count, device = len(latents), model.device
    t = torch.randint(TRAIN_STEPS, (count,), generator=rng)
    noise = torch.randn(latents.shape, generator=rng)
    dropped = torch.rand(count, generator=rng) < dropout
    labels = torch.where(dropped, model.config.num_embeds_ada_norm, labels.cpu())
    latents, labels, t, noise = (one[own_rows(count)] for one in (latents, labels, t, noise))
    noise = noise.to(device)
    alpha_bar = _per_sample(alpha_bars()[t], noise)
    noisy = alpha_bar.sqrt() * latents.to(device) + (1 - alpha_bar).sqrt() * noise
    return _Noised(noisy, t.to(device), labels.to(device), noise, alpha_bar)


def _output(model: Any, inputs: _Noised) -> torch.Tensor:
    return model(inputs.latents, timestep=inputs.t, class_labels=inputs.labels).sample


def _for_inference(model: Any) -> Any:
    is_ready = not model.training and model.dtype == torch.float32
    return model if is_ready else torch.nn.Module.float(copy.deepcopy(model)).eval()


def _own_pictures(model: Any, keep: Any, progress: bool) -> tuple[torch.Tensor, ...]:
    """Return rough latents of these classes, up to four of each, and their labels."""
    classes = torch.tensor(class_ids(model, keep))
    labels = classes.repeat(min(4, max(1, _KEPT_PICTURES // len(classes))))
    options: dict[str, Any] = {"sampler": "dpm++", "steps": 8, "guidance_interval": (200, 800)}
    return sample_latents(model, labels, **options, batch_size=32, progress=progress), labels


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


def _checked_latents(model: DiTTransformer2DModel, latents: Any, count: int) -> torch.Tensor:
    latents = torch.as_tensor(latents).detach().float()
    side = model.config.sample_size
    expected = (count, model.config.in_channels, side, side)
    if latents.shape != expected:
        raise ValueError(
            f"This model and {count} labels need latents of shape {expected}, not "
            f"{tuple(latents.shape)}. Make them with ditlab.encode, and give new_dit their size."
        )
    if not latents.isfinite().all():
        raise ValueError("The latents hold NaN or infinity. Encode the pictures in float32.")
    return latents
