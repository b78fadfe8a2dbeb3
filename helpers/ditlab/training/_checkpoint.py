"""Write a run to disk and take it up again. docs/training.md describes the format."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from diffusers import DiTTransformer2DModel

from ditlab._labels import class_names
from ditlab._layout import to_diffusers
from ditlab._model import official_state_dict
from ditlab._paths import atomic
from ditlab._weights import FORMAT_KEY, FORMAT_VERSION, read_file
from ditlab.training._run import Recipe, Run

type Fingerprint = dict[str, torch.Tensor]

_WAY_OUT = "The file is untouched. To start a new run, give it another checkpoint name."


def fingerprint(
    model: DiTTransformer2DModel, latents: torch.Tensor, labels: torch.Tensor
) -> Fingerprint:
    """Summarise what a run starts from. A hash would change with the hardware's rounding."""
    latents = latents.cpu()
    return {
        "start": model.pos_embed.proj.weight.detach().flatten()[:64].float().cpu().clone(),
        "data": torch.cat([labels[:, None], latents.mean((2, 3)), latents.std((2, 3))], dim=1),
    }


def save(path: Path, run: Run, recipe: Recipe, origin: Fingerprint) -> None:
    content = {
        FORMAT_KEY: FORMAT_VERSION,
        "ema": official_state_dict(run.ema),
        "model": official_state_dict(run.model),
        "num_heads": run.model.config.num_attention_heads,
        "class_names": [str(name) for name in class_names(run.model)],
        "optimizers": [optimizer.state_dict() for optimizer in run.optimizers],
        "generator": run.generator.get_state(),
        "losses": run.losses,
        "recipe": asdict(recipe),
        **origin,
    }
    try:
        with atomic(path) as draft, draft.open("wb") as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        raise OSError(
            f"Could not write the checkpoint {path} ({error}). Any earlier one is still whole. "
            "Check the disk's free space and the folder's permissions, then run again."
        ) from error


def resume(path: Path, run: Run, recipe: Recipe, origin: Fingerprint) -> None:
    """Load a checkpoint into a fresh run, unless it belongs to another run."""
    # Not mapped: the optimizers would keep the file open, and Windows could not replace it.
    saved = read_file(path, mmap=False)
    if not isinstance(saved, dict) or FORMAT_KEY not in saved or "optimizers" not in saved:
        raise ValueError(f"{path} is not a ditlab training checkpoint. {_WAY_OUT}")
    if differences := _differences(saved, run, recipe, origin):
        raise ValueError(f"{path} is from another run: {'; '.join(differences)}. {_WAY_OUT}")
    for model, key in ((run.model, "model"), (run.ema, "ema")):
        weights = to_diffusers(saved[key])
        del weights["pos_embed"]
        model.load_state_dict(weights)
    for optimizer, state in zip(run.optimizers, saved["optimizers"], strict=True):
        optimizer.load_state_dict(state)
    run.generator.set_state(saved["generator"])
    run.losses.extend(saved["losses"])


def _differences(saved: dict[str, Any], run: Run, recipe: Recipe, origin: Fingerprint) -> list[str]:
    found = [
        f"its {name} is {saved['recipe'][name]}, not {value}"
        for name, value in asdict(recipe).items()
        if name != "steps" and saved["recipe"][name] != value
    ]
    if len(saved["losses"]) > recipe.steps:
        found.append(f"it has done {len(saved['losses'])} steps, more than {recipe.steps}")
    if saved["class_names"] != class_names(run.model):
        found.append("it has other classes")
    shapes = {key: tensor.shape for key, tensor in official_state_dict(run.model).items()}
    if (
        shapes != {key: tensor.shape for key, tensor in saved["model"].items()}
        or saved["num_heads"] != run.model.config.num_attention_heads
    ):
        found.append("its model has other sizes")
    elif not torch.allclose(saved["start"], origin["start"], atol=1e-4):
        found.append("it started from other weights")
    data = origin["data"]
    if saved["data"].shape != data.shape or not torch.allclose(saved["data"], data, atol=0.05):
        found.append("it was trained on other pictures")
    return found
