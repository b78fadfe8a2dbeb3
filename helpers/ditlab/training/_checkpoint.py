"""Write a run to disk, recognise it, and take it up again. docs/training.md has the format."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device
from diffusers import DiTTransformer2DModel

from ditlab.common._files import PathLike, atomic, locked
from ditlab.common._weights import FORMAT_KEY, FORMAT_VERSION, read_file
from ditlab.dit._model import notes_on, official_state_dict, to_diffusers

if TYPE_CHECKING:
    from ditlab.training._loop import Recipe

type Content = dict[str, Any]

_WAY_OUT = "The file is untouched. To start a new run, give it another checkpoint name."
_BUCKETS = 16
# As a share of the norm. Encoding in bfloat16, or on a GPU, moves a latent by up to about 2%.
_WEIGHT_TOLERANCE, _DATA_TOLERANCE = 1e-4, 0.05
# Of an optimiser's group: what the loop sets, and what only chooses a kernel.
_NOT_SETTINGS = ("params", "lr", "foreach", "fused", "capturable")
# Formats 1 and 2 hold the groups only as training left them. It never changes these.
_FIXED_SETTINGS = ("weight_decay", "betas", "momentum", "eps", "rate_share")


@dataclass
class Run:
    """Everything that the next step depends on.

    Attributes:
        random_state: the generator's, as the next step will find it.
        is_whole: false in the middle of an update.
    """

    recipe: "Recipe"
    max_gradient_norm: float
    model: torch.nn.Module
    ema: torch.nn.Module
    optimizers: list[torch.optim.Optimizer]
    random_state: torch.Tensor
    losses: list[float]
    is_whole: bool = True


@contextmanager
def attached(
    checkpoint: PathLike, run: Run, data: Sequence[torch.Tensor]
) -> Iterator[Callable[[], None]]:
    """Resume a fresh run from its file if there is one, and yield the function that saves it."""
    path, fingerprint = Path(checkpoint).expanduser(), _fingerprint(run, data)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Pass a file, such as {path / 'run.pt'}.")
    with locked(path):
        if path.exists() and _resume(path, run, fingerprint, data):
            print(f"Resuming {path.name} from step {len(run.losses)}.", flush=True)
        else:  # now, so that a model or a place that cannot be saved costs no training time
            _save(path, run, fingerprint)
        try:
            yield lambda: _save(path, run, fingerprint)
        except BaseException:
            is_sound = run.is_whole and all(w.isfinite().all() for w in run.model.parameters())
            if is_sound and run.losses:
                # The step that failed may have moved BatchNorm's statistics.
                for moved, kept in zip(run.model.buffers(), run.ema.buffers(), strict=True):
                    moved.detach().copy_(kept)
                _save(path, run, fingerprint)
                print(f"Interrupted. {path.name} is saved at step {len(run.losses)}.", flush=True)
            raise


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A DiT's are in the official layout, so that `load_dit` and the official code open them."""
    is_dit = isinstance(model, DiTTransformer2DModel)
    return official_state_dict(model) if is_dit else model.state_dict()


def _notes(model: torch.nn.Module) -> Content:
    return notes_on(model) if isinstance(model, DiTTransformer2DModel) else {}


def _plain(content: Any, kinds: type | tuple[type, ...]) -> Any:
    """Turn the values of these kinds into Python's numbers and lists, wherever they are nested."""
    return recursively_apply(
        lambda x: x.tolist(), content, test_type=lambda x: isinstance(x, kinds)
    )


def _save(path: Path, run: Run, fingerprint: Content) -> None:
    content = {
        FORMAT_KEY: FORMAT_VERSION,
        "ema": _weights(run.ema),
        "model": _weights(run.model),
        **_notes(run.model),
        "optimizers": [optimizer.state_dict() for optimizer in run.optimizers],
        "generator": run.random_state,
        "losses": run.losses,
        "recipe": asdict(run.recipe),
        "fingerprint": fingerprint,
    }
    try:
        with atomic(path) as draft:
            with draft.open("wb") as file:  # from the CPU, so that it opens on any machine
                torch.save(send_to_device(_plain(content, np.generic), "cpu"), file)
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(draft):
                raise pickle.PicklingError(", ".join(unsafe))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"{path} would not open again, since the model's or the optimizers' state holds more "
            f"than tensors and plain values ({error}). Change that, or leave checkpoint out."
        ) from error
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        raise OSError(
            f"Could not write the checkpoint {path} ({error}). Any earlier one is still whole. "
            "Check the disk's free space and the folder's permissions, then run again."
        ) from error


def _resume(path: Path, run: Run, fingerprint: Content, data: Sequence[torch.Tensor]) -> bool:
    """Return False for the file of a run that failed at its first step, which loses nothing."""
    # Not mapped: the optimizers would keep the file open, and Windows could not replace it.
    saved = read_file(path, mmap=False)
    if not isinstance(saved, dict) or not {FORMAT_KEY, "optimizers", "losses"} <= saved.keys():
        raise ValueError(f"{path} is not a ditlab training checkpoint. {_WAY_OUT}")
    if not saved["losses"]:
        return False
    if differences := list(_differences(saved, run, fingerprint, data)):
        raise ValueError(f"{path} is from another run: {'; '.join(differences)}. {_WAY_OUT}")
    for model, weights in ((run.model, saved["model"]), (run.ema, saved["ema"])):
        is_dit = isinstance(model, DiTTransformer2DModel)
        # The keys were compared above. A DiT's position table is fixed, and has no place to go.
        model.load_state_dict(to_diffusers(weights) if is_dit else weights, strict=not is_dit)
    for optimizer, state in zip(run.optimizers, saved["optimizers"], strict=True):
        optimizer.load_state_dict(state)
    run.random_state, run.losses = saved["generator"], saved["losses"]
    return True


# What a run started from. A hash would change with the hardware's rounding, so these are sketches,
# which keep distances.


def _fingerprint(run: Run, data: Sequence[torch.Tensor]) -> Content:
    numbers = {weight: number for number, weight in enumerate(run.model.parameters())}
    groups = [
        {"kind": type(optimizer).__name__, "weights": [numbers[w] for w in group["params"]]}
        | {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
        for optimizer in run.optimizers
        for group in optimizer.param_groups
    ]
    return {
        "weights": torch.cat([_sketch(weight[None]).float() for weight in numbers]),
        "buffers": {name: _sketch(value[None]) for name, value in run.model.named_buffers()},
        "frozen": [not weight.requires_grad for weight in numbers],
        "data": sketches(data),
        "groups": _plain(groups, (np.generic, torch.Tensor)),
        "max_gradient_norm": run.max_gradient_norm,
    }


def _differences(
    saved: Content, run: Run, new: Content, data: Sequence[torch.Tensor]
) -> Iterator[str]:
    old, notes = saved.get("fingerprint", {}), _notes(run.model)
    settings = asdict(run.recipe) | {
        "prediction": notes.get("prediction", "noise"),
        "max_gradient_norm": run.max_gradient_norm,
    }
    stored = saved["recipe"] | {
        "steps": run.recipe.steps,  # which may be raised
        "prediction": saved.get("prediction", "noise"),
        "max_gradient_norm": old.get("max_gradient_norm", run.max_gradient_norm),
    }
    for name, value in settings.items():
        if stored.get(name) != value:
            yield f"its {name} is {stored.get(name)}, not {value}"
    if len(saved["losses"]) > run.recipe.steps:
        yield f"it has done {len(saved['losses'])} steps, more than {run.recipe.steps}"
    if saved.get("class_names") != notes.get("class_names"):
        yield "it has other classes"
    before, now = (
        {(key, getattr(value, "shape", None)) for key, value in weights.items()}
        for weights in (saved["model"], _weights(run.model))
    )
    if before != now or saved.get("num_heads") != notes.get("num_heads"):
        key = min((key for key, _ in before ^ now), default="num_heads")
        yield f"its model has other sizes, weights or buffers, at {key}"
        return
    yield from _optimizer_differences(saved, new["groups"])
    for name, sketch in old.get("buffers", {}).items():
        if not _near(sketch, new["buffers"].get(name, sketch), _WEIGHT_TOLERANCE):
            yield f"it started from another buffer {name}"
    if old.get("frozen", new["frozen"]) != new["frozen"]:
        yield "other layers were frozen"
    if old:
        same_start = _near(old["weights"], new["weights"], _WEIGHT_TOLERANCE)
        same_pictures = same_data(old["data"], new["data"])
    else:
        same_start, same_pictures = _compare_format_1(saved, run.model, data)
    if not same_start:
        yield "it started from other weights"
    if not same_pictures:
        yield "it was trained on other pictures or labels"


def _optimizer_differences(saved: Content, groups: list[Content]) -> Iterator[str]:
    old_groups = saved.get("fingerprint", {}).get("groups") or [
        {key: _plain(group.get(key), torch.Tensor) for key in _FIXED_SETTINGS}
        for state in saved["optimizers"]
        for group in state["param_groups"]
    ]
    old_sizes = [len(g["params"]) for state in saved["optimizers"] for g in state["param_groups"]]
    if old_sizes != [len(group["weights"]) for group in groups]:
        yield "its optimizers have other groups of weights"
        return
    for old, new in zip(old_groups, groups, strict=True):
        if other := [key for key in (*old, "rate_share") if old.get(key) != new.get(key)]:
            key = other[0]
            yield f"its optimizer has {key}={old.get(key)!r:.40}, not {new.get(key)!r:.40}"


def _compare_format_1(
    saved: Content, model: DiTTransformer2DModel, data: Sequence[torch.Tensor]
) -> tuple[bool, bool]:
    """Format 1 kept only 64 of a DiT's weights, and each latent's label, means and spreads."""
    start = model.pos_embed.proj.weight.detach().flatten()[:64].cpu()
    same_start = torch.allclose(saved["start"], start, atol=1e-4)
    if len(data) != 2:
        return same_start, False
    latents, labels = (tensor.cpu() for tensor in data)
    summary = torch.cat([labels[:, None], latents.mean((2, 3)), latents.std((2, 3))], dim=1)
    same_shape = saved["data"].shape == summary.shape
    return same_start, same_shape and torch.allclose(saved["data"], summary, atol=0.05)


def sketches(data: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    try:
        tensors = [torch.atleast_1d(torch.as_tensor(item)) for item in data]
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"data must be a list of tensors ({error}).") from error
    return [torch.cat([*map(_sketch, tensor.split(1024))]) for tensor in tensors]


def same_data(old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> bool:
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(_near(*pair, _DATA_TOLERANCE) for pair in pairs)


def weights_as_data(model: torch.nn.Module) -> torch.Tensor:
    """Return the start of each matrix of a frozen model, which a loss reads as it reads data."""
    starts = [w.detach().flatten()[:256].float().cpu() for w in model.parameters() if w.ndim > 1]
    return torch.nn.utils.rnn.pad_sequence(starts, batch_first=True)


def _sketch(rows: torch.Tensor) -> torch.Tensor:
    """A count sketch, (n, ...) -> (n, 16): each bucket sums some of a row, with random signs."""
    rows = rows.detach().cpu()[..., None].flatten(1)
    rows = torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows
    rows = rows.float() if rows.is_floating_point() else rows.long()
    rows = rows.where(rows.abs() < 1e18, 0)  # NaN, and a mask's infinity, would equal nothing
    # NumPy's legacy generator, whose numbers are promised never to change.
    signs = 2 * np.random.RandomState(0).randint(2, size=rows.shape[1], dtype=np.int8) - 1
    signed = torch.nn.functional.pad(rows * torch.from_numpy(signs), (0, -len(signs) % _BUCKETS))
    return signed.unflatten(1, (signed.shape[1] // _BUCKETS, _BUCKETS)).sum(1)


def _near(old: torch.Tensor, new: torch.Tensor, tolerance: float) -> bool:
    if (old.shape, old.dtype) != (new.shape, new.dtype) or not old.is_floating_point():
        return torch.equal(old, new)
    return bool(((old - new).norm(dim=1) <= tolerance * old.norm(dim=1)).all())
