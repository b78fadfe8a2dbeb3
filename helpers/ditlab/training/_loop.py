"""The training loop."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import DiTTransformer2DModel
from diffusers.models.attention_processor import AttnProcessor

from ditlab._checks import whole_number
from ditlab._labels import class_ids
from ditlab._paths import PathLike
from ditlab._progress import progress_bar
from ditlab.training import _checkpoint
from ditlab.training._loss import diffusion_loss
from ditlab.training._run import Recipe, Run, start_run


class Trained(NamedTuple):
    """The averaged (EMA) model in eval mode, and the loss of every step so far."""

    model: DiTTransformer2DModel
    losses: list[float]


def train(
    model: DiTTransformer2DModel,
    latents: torch.Tensor,
    labels: Any,
    recipe: Recipe,
    *,
    checkpoint: PathLike | None = None,
    save_every: int = 100,
    stop_at: int | None = None,
    bf16: bool = False,
    compile_blocks: bool = False,
    progress: bool = True,
) -> Trained:
    """Train a copy of a DiT on latents (n, 4, h, w) and their n labels.

    Args:
        model: from `new_dit`, or from `ditlab.load_dit` to fine-tune. It is left as it is.
        checkpoint: a file, written every `save_every` steps and at the end. If it exists, the run
            goes on from there. Raise `recipe.steps` to train a finished run further.
        stop_at: pause after this step, with the learning rate still following the whole recipe.
        bf16: compute the blocks in bfloat16. Faster only on hardware that has it.
        compile_blocks: run the blocks through `torch.compile`, which needs a C++ compiler.
    """
    labels = torch.tensor(class_ids(model, labels))
    latents = _checked_latents(model, latents, len(labels))
    save_every = whole_number("save_every", save_every, 1)
    last = recipe.steps if stop_at is None else whole_number("stop_at", stop_at, 1, recipe.steps)

    run = start_run(model, recipe)
    origin = _checkpoint.fingerprint(model, latents, labels)
    path = None if checkpoint is None else Path(checkpoint).expanduser()
    if path and path.exists():
        _checkpoint.resume(path, run, recipe, origin)
    elif path:  # now, so that a place that cannot be written costs no training time
        _checkpoint.save(path, run, recipe, origin)

    for block in run.model.transformer_blocks:
        # Block by block, so that the residual stream and the output layer stay in float32.
        if bf16:
            block.forward = torch.autocast(model.device.type, torch.bfloat16)(block.forward)
        if bf16 and model.device.type == "cpu":
            # On CPUs, torch 2.12's fused attention has a slow bfloat16 backward pass.
            block.attn1.set_processor(AttnProcessor())
        if compile_blocks:
            block.compile(options={"cpp.use_decompose_tanh": True, "pattern_matcher": False})

    with progress_bar("Training", last, progress, done=min(len(run.losses), last)) as bar:
        while len(run.losses) < last:
            _step(run, recipe, latents, labels)
            bar.set_postfix(loss=f"{run.losses[-1]:.3f}", refresh=False)
            bar.update()
            if path and (len(run.losses) % save_every == 0 or len(run.losses) == last):
                _checkpoint.save(path, run, recipe, origin)
    return Trained(run.ema, run.losses)


@torch.enable_grad()
def _step(run: Run, recipe: Recipe, latents: torch.Tensor, labels: torch.Tensor) -> None:
    step = len(run.losses)
    batch = torch.randint(len(latents), (recipe.batch_size,), generator=run.generator)
    loss = diffusion_loss(
        run.model, latents[batch], labels[batch], run.generator, label_dropout=recipe.label_dropout
    )
    run.model.zero_grad()
    loss.backward()
    gradient_norm = torch.nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
    if not torch.isfinite(loss + gradient_norm):
        raise ValueError(
            f"The loss turned to NaN or infinity at step {step + 1}; no checkpoint holds that "
            "step. Start a new run with a lower learning_rate."
        )
    for optimizer in run.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = recipe.rate(step)
        optimizer.step()
    # A short memory at first, or the average would long remember the untrained weights.
    decay = min(recipe.ema_decay, (step + 1) / (step + 10))
    with torch.no_grad():
        for average, current in zip(run.ema.parameters(), run.model.parameters(), strict=True):
            average.lerp_(current, 1 - decay)
    run.losses.append(loss.item())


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
