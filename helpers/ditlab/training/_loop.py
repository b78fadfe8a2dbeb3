"""The training loop, for any model and loss."""

import copy
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from diffusers import DiTTransformer2DModel
from diffusers.models.attention_processor import AttnProcessor

from ditlab.common._checks import whole_number
from ditlab.common._compiler import compile_options, may_compile
from ditlab.common._files import PathLike
from ditlab.common._output import progress_bar
from ditlab.dit._model import make_savable
from ditlab.training import _processes
from ditlab.training._checkpoint import attached
from ditlab.training._optimizers import default_optimizers
from ditlab.training._run import Recipe, Run


class Trained(NamedTuple):
    """The averaged (EMA) model in eval mode, and the loss of every step so far."""

    model: Any
    losses: list[float]


def fit(
    model: torch.nn.Module,
    loss: Callable[[Any, torch.Generator, int], torch.Tensor],
    recipe: Recipe,
    *,
    data: Sequence[torch.Tensor] = (),
    optimizers: Callable[[Any], list[torch.optim.Optimizer]] = default_optimizers,
    max_gradient_norm: float = 1.0,
    checkpoint: PathLike | None = None,
    save_every: int = 100,
    stop_at: int | None = None,
    callback: Callable[[int, Any], object] | None = None,
    callback_every: int = 100,
    bf16: bool = False,
    compile_blocks: bool = False,
    progress: bool = True,
) -> Trained:
    """Train a float32 copy of a model. Its frozen layers stay as they are, unless all are frozen.

    Under `torchrun` or `accelerate launch`, the processes share one run: see `own_rows`.

    Args:
        loss: takes the copy, a CPU generator and the step's number, and returns a batch's loss.
            If it draws only from that generator, a resumed run equals an unbroken one.
        data: the tensors that `loss` reads, so that a checkpoint of other data is refused.
        optimizers: makes them for the copy. A group's "rate_share" scales its learning rate.
        checkpoint: a file, written every `save_every` steps, at the end, and on Ctrl-C. If it
            exists, the run goes on from there. Raise `recipe.steps` to train further.
        stop_at: pause after this step, with the learning rate still following the whole recipe.
        callback: gets the number of steps done and the averaged model, to look at and not to
            change, every `callback_every` steps and at the end. Only the first process calls it.
        bf16: compute the transformer blocks in bfloat16. Faster only on hardware that has it.
        compile_blocks: run them through `torch.compile`, which needs a C++ compiler.
    """
    save_every = whole_number("save_every", save_every, 1)
    callback_every = whole_number("callback_every", callback_every, 1)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of (step, model), not {callback!r}.")
    last = recipe.steps if stop_at is None else whole_number("stop_at", stop_at, 1, recipe.steps)
    model = torch.nn.Module.float(copy.deepcopy(model))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        model.requires_grad_(True)
    if isinstance(model, DiTTransformer2DModel):
        model.eval()  # all that train mode changes in a stock DiT is its faulty label dropout
        if checkpoint is not None:
            make_savable(model)
    generator, ema = torch.Generator().manual_seed(recipe.seed), copy.deepcopy(model).eval()
    run = Run(recipe, model, ema, optimizers(model), generator.get_state(), losses=[])
    _speed_up_blocks(model, bf16, compile_blocks)

    with _processes.joined() as is_first, ExitStack() as stack:
        _processes.check_same_run(run, last, data)
        with _processes.following_the_first(run):
            path = checkpoint if is_first else None
            save = None if path is None else stack.enter_context(attached(path, run, data))
        generator.set_state(run.random_state)
        progress = progress and is_first
        with progress_bar("Training", last, progress, done=min(len(run.losses), last)) as bar:
            while (step := len(run.losses)) < last:
                model.zero_grad()
                with torch.enable_grad(), _without_subnormals():
                    (value := loss(model, generator, step)).backward()
                value = _processes.average(value, model)
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_gradient_norm)
                if not torch.isfinite(value + norm):
                    raise ValueError(
                        f"The loss turned to NaN or infinity at step {step + 1}; no checkpoint "
                        "holds that step. Start a new run with a lower learning_rate."
                    )
                with _uninterrupted():
                    _update(run, step)
                    run.losses.append(value.item())
                    run.random_state = generator.get_state()
                bar.set_postfix(loss=f"{run.losses[-1]:.3f}", refresh=False)
                bar.update()
                done = step + 1
                if save and (done % save_every == 0 or done == last):
                    save()
                if callback and is_first and (done % callback_every == 0 or done == last):
                    callback(done, run.ema)
        _processes.wait_for_all()
    return Trained(run.ema, run.losses)


@torch.no_grad()
def _update(run: Run, step: int) -> None:
    for optimizer in run.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group.get("rate_share", 1.0) * run.recipe.rate(step)
        optimizer.step()
    # A short memory at first, or the average would long remember the untrained weights.
    decay = min(run.recipe.ema_decay, (step + 1) / (step + 10))
    for average, current in zip(run.ema.parameters(), run.model.parameters(), strict=True):
        average.lerp_(current, 1 - decay)
    for kept, current in zip(run.ema.buffers(), run.model.buffers(), strict=True):
        kept.copy_(current)


def _speed_up_blocks(model: Any, bf16: bool, compiles: bool) -> None:
    """Block by block, so that the residual stream and the output layer stay in float32."""
    blocks = [
        m for name, m in model.named_modules() if re.search(r"transformer_blocks\.\d+$", name)
    ]
    if (bf16 or compiles) and not blocks:
        raise ValueError("This model has no transformer blocks. Leave bf16 and compile_blocks out.")
    device = next(model.parameters()).device
    compiles = compiles and may_compile(device)
    for block in blocks:
        if bf16:
            block.forward = torch.autocast(device.type, torch.bfloat16)(block.forward)
        if bf16 and device.type == "cpu" and hasattr(block, "attn1"):
            # On CPUs, torch 2.12's fused attention has a slow bfloat16 backward pass.
            block.attn1.set_processor(AttnProcessor())
        if compiles:
            block.compile(**compile_options(device, training=True))


@contextmanager
def _without_subnormals() -> Iterator[None]:
    """A trained model's attention gives numbers below 1e-38, on which a CPU is very slow."""
    was_flushing = (torch.tensor(1e-30, device="cpu") * 1e-10).item() == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that it never finds half of an update."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(*held[0])
