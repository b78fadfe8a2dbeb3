"""Write a run to disk and take it up again. docs/training.md describes the format."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from diffusers import DiTTransformer2DModel

from ditlab.common._files import PathLike, atomic, locked
from ditlab.common._weights import FORMAT_KEY, FORMAT_VERSION, read_file
from ditlab.dit._labels import class_names
from ditlab.dit._model import official_state_dict, to_diffusers
from ditlab.training import _fingerprint
from ditlab.training._run import Run

_WAY_OUT = "The file is untouched. To start a new run, give it another checkpoint name."


@contextmanager
def attached(
    checkpoint: PathLike, run: Run, data: Sequence[torch.Tensor]
) -> Iterator[Callable[[], None]]:
    """Resume a fresh run from its file if there is one, and yield the function that saves it."""
    path, origin = Path(checkpoint).expanduser(), _fingerprint.fingerprint(run.model, data)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Pass a file, such as {path / 'run.pt'}.")
    save = functools.partial(_save, path, run, origin)
    with locked(path):
        if path.exists():
            _resume(path, run, origin, data)
            print(f"Resuming {path.name} from step {len(run.losses)}.", flush=True)
        else:  # now, so that a model or a place that cannot be saved costs no training time
            save()
        try:
            yield save
        except (KeyboardInterrupt, ConnectionError):  # the second, from another process's end
            save()
            print(f"Interrupted. {path.name} is saved at step {len(run.losses)}.", flush=True)
            raise


def _weights(model: Any) -> dict[str, torch.Tensor]:
    """A DiT's are in the official layout, so that `load_dit` and the official code open them."""
    is_dit = isinstance(model, DiTTransformer2DModel)
    return official_state_dict(model) if is_dit else model.state_dict()


def _notes(model: Any) -> dict[str, Any]:
    if not isinstance(model, DiTTransformer2DModel):
        return {}
    names = [str(name) for name in class_names(model)]
    return {"num_heads": model.config.num_attention_heads, "class_names": names}


def _save(path: Path, run: Run, origin: dict[str, Any]) -> None:
    content = {
        FORMAT_KEY: FORMAT_VERSION,
        "ema": _weights(run.ema),
        "model": _weights(run.model),
        **_notes(run.model),
        "optimizers": [optimizer.state_dict() for optimizer in run.optimizers],
        "generator": run.random_state,
        "losses": run.losses,
        "recipe": asdict(run.recipe),
        "fingerprint": origin,
    }
    try:
        with atomic(path) as draft, draft.open("wb") as file:
            torch.save(send_to_device(content, "cpu"), file)  # so that it opens on any machine
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        raise OSError(
            f"Could not write the checkpoint {path} ({error}). Any earlier one is still whole. "
            "Check the disk's free space and the folder's permissions, then run again."
        ) from error


def _resume(path: Path, run: Run, origin: dict[str, Any], data: Sequence[torch.Tensor]) -> None:
    # Not mapped: the optimizers would keep the file open, and Windows could not replace it.
    saved = read_file(path, mmap=False)
    if not isinstance(saved, dict) or FORMAT_KEY not in saved or "optimizers" not in saved:
        raise ValueError(f"{path} is not a ditlab training checkpoint. {_WAY_OUT}")
    if differences := _differences(saved, run, origin, data):
        raise ValueError(f"{path} is from another run: {'; '.join(differences)}. {_WAY_OUT}")
    for model, weights in ((run.model, saved["model"]), (run.ema, saved["ema"])):
        is_dit = isinstance(model, DiTTransformer2DModel)
        # The keys were compared above. A DiT's position table is fixed, and has no place to go.
        model.load_state_dict(to_diffusers(weights) if is_dit else weights, strict=not is_dit)
    for optimizer, state in zip(run.optimizers, saved["optimizers"], strict=True):
        optimizer.load_state_dict(state)
    run.random_state, run.losses = saved["generator"], saved["losses"]


def _differences(
    saved: dict[str, Any], run: Run, origin: dict[str, Any], data: Sequence[torch.Tensor]
) -> list[str]:
    found = [
        f"its {name} is {saved['recipe'].get(name)}, not {value}"
        for name, value in asdict(run.recipe).items()
        if name != "steps" and saved["recipe"].get(name) != value
    ]
    if len(saved["losses"]) > run.recipe.steps:
        found.append(f"it has done {len(saved['losses'])} steps, more than {run.recipe.steps}")
    notes = _notes(run.model)
    if saved.get("class_names") != notes.get("class_names"):
        found.append("it has other classes")
    old, new = (
        {k: v.shape for k, v in one.items()} for one in (saved["model"], _weights(run.model))
    )
    if old != new or saved.get("num_heads") != notes.get("num_heads"):
        return [*found, "its model has other sizes"]
    if saved[FORMAT_KEY] == 1:
        return found + _fingerprint.version_1_differences(saved, run.model, data)
    return found + _fingerprint.differences(saved["fingerprint"], origin)
