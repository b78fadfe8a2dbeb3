"""One run in several processes, as `torchrun` and `accelerate launch` start them.

Every process draws the same batch, computes its own rows of it, and takes the mean of all their
gradients. So the result does not depend on how many there are.
"""

import atexit
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ditlab.common._checks import whole_number
from ditlab.training import _fingerprint
from ditlab.training._run import Run

_TIMEOUT = "DITLAB_PEER_TIMEOUT"
_place = ContextVar("place", default=(0, 1))  # this process's rank, and how many there are


def own_rows(count: int) -> slice:
    """Return the rows of a batch that this process computes, inside a loss that `fit` calls.

    With one process, and outside `fit`, that is all of them.
    """
    rank, size = _place.get()
    if count % size:
        raise ValueError(
            f"A batch of {count} cannot be split evenly over {size} processes. Choose a "
            f"batch_size such as {count + -count % size}."
        )
    return slice(rank * count // size, (rank + 1) * count // size)


@contextmanager
def joined() -> Iterator[bool]:
    """Join the launcher's other processes, if there are any. Yield whether this is the first."""
    is_launched = int(os.environ.get("WORLD_SIZE") or 1) > 1 and "MASTER_ADDR" in os.environ
    if is_launched and not dist.is_initialized():
        given = os.environ.get(_TIMEOUT) or "600"
        seconds = whole_number(_TIMEOUT, int(given) if given.isdecimal() else given, 1)
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        with _talking():
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=timedelta(seconds=seconds)
            )
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    is_joined = dist.is_available() and dist.is_initialized()
    token = _place.set((dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1))
    try:
        yield _place.get()[0] == 0
    finally:
        _place.reset(token)


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo raises nothing more specific
        raise ConnectionError(
            f"Another process of this run has stopped, or did not answer within {_TIMEOUT} "
            f"seconds ({str(error).splitlines()[0]}). Launch it again: a checkpoint resumes."
        ) from error


def _is_alone() -> bool:
    return _place.get()[1] == 1


def _gathered(value: Any) -> list[Any]:
    """Return every process's value, which may hold tensors and plain values."""
    torch.save(value, buffer := io.BytesIO())
    found: list[Any] = [None] * _place.get()[1]
    with _talking():
        dist.all_gather_object(found, buffer.getvalue())
    return [torch.load(io.BytesIO(one), map_location="cpu") for one in found]


def check_same_run(run: Run, last: int, data: Sequence[torch.Tensor]) -> None:
    if _is_alone():
        return
    shapes = [(tuple(p.shape), p.requires_grad) for p in run.model.parameters()]
    first, *others = _gathered((repr((run.recipe, last, shapes)), _fingerprint.sketches(data)))
    if any(one[0] != first[0] or not _fingerprint.same_data(first[1], one[1]) for one in others):
        raise ValueError(
            "These processes were given different models, recipes or data. Give each the same: "
            "training splits every batch among them by itself."
        )


@contextmanager
def following_the_first(run: Run) -> Iterator[None]:
    """Give every process the first one's run as the block leaves it, or tell them it failed."""
    if _is_alone():
        yield
        return
    try:
        yield
    except Exception as error:
        _gathered(str(error))
        raise
    parts = [run.model, run.ema, *run.optimizers]
    is_first = _place.get()[0] == 0
    own = ([one.state_dict() for one in parts], run.random_state, run.losses) if is_first else None
    if isinstance(state := _gathered(own)[0], str):
        raise ValueError(f"The first process could not start this run: {state}")
    if not is_first:
        states, run.random_state, run.losses = state
        for part, saved in zip(parts, states, strict=True):
            part.load_state_dict(saved)


def average(loss: torch.Tensor, model: torch.nn.Module) -> torch.Tensor:
    """Replace the model's gradients by their mean over the processes, and return the loss's."""
    if _is_alone():
        return loss
    trained, size = [p for p in model.parameters() if p.requires_grad], _place.get()[1]
    # A layer may go unused by one process's rows, and not by another's.
    totals = torch.tensor([loss.item(), *(p.grad is not None for p in trained)], device=loss.device)
    with _talking():
        dist.all_reduce(totals)
        used = [p for p, count in zip(trained, totals[1:].tolist(), strict=True) if count]
        for parameter in used:
            own = parameter.grad
            parameter.grad = torch.zeros_like(parameter) if own is None else own.div_(size)
        for pending in [dist.all_reduce(p.grad, async_op=True) for p in used]:
            pending.wait()
    return totals[0] / size


def wait_for_all() -> None:
    if not _is_alone():
        _gathered(None)
