"""Write a Flux pipeline as a bundle, which `ditlab.deploy` runs without torch."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import diffusers
import jax
import jax.export
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from ditlab.common._devices import jax_platform
from ditlab.common._files import PathLike
from ditlab.deploy import _bundle
from ditlab.flux._inputs import STEP, check_size, notice_size
from ditlab.jaxport._flux_stages import Stages

_SCHEDULE = (
    *("shift", "use_dynamic_shifting", "base_shift", "max_shift"),
    *("base_image_seq_len", "max_image_seq_len"),
)
_OTHER_SCHEDULES = (
    *("invert_sigmas", "shift_terminal"),
    *("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"),
)
_RUNS_ON = ("flatbuffers", "jax", "jaxlib", "numpy", "pillow", "safetensors", "tokenizers")
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(
    pipe: diffusers.FluxPipeline,
    folder: PathLike,
    *,
    sizes: Iterable[tuple[int, int]],
    platforms: Sequence[str] | None = None,
) -> Path:
    """Write a bundle, and return its folder. docs/bundles.md describes the format.

    An earlier bundle there is replaced in one step. Any other folder with files in it is refused.

    Args:
        sizes: each (height, width) that the bundle can draw. The first is its default.
        platforms: some of "cpu", "cuda", "rocm" and "tpu". By default, this machine's.
    """
    stages, wanted = Stages(pipe), _checked_sizes(sizes)
    if isinstance(platforms, str) or not set(platforms or ()) <= set(_PLATFORMS):
        raise ValueError(f"platforms must be a list of some of {_PLATFORMS}, not {platforms!r}.")
    config = pipe.scheduler.config
    odd = [key for key in _OTHER_SCHEDULES if config.get(key)]
    odd += ["time_shift_type"] * (config.time_shift_type != "exponential")
    if odd:
        raise ValueError(
            f"A bundle holds only Flux's own shifted Euler schedule, not one with {odd[0]}="
            f"{config[odd[0]]!r}. Restore the pipeline's own scheduler."
        )
    platforms = list(platforms or [jax_platform()])
    lengths = {"clip": pipe.tokenizer.model_max_length, "t5": stages.settings.text_tokens}
    weights = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), stages.weights)
    manifest = {
        "jax": jax.__version__,
        "platforms": platforms,
        "sizes": wanted,
        "latent_channels": stages.channels,
        "settings": asdict(stages.settings),
        "schedule": {key: config[key] for key in _SCHEDULE},
    }
    pins = "".join(f"{name}=={version(name)}\n" for name in _RUNS_ON)

    with _bundle.writing(Path(folder).expanduser(), manifest, pins) as draft, _no_locations():

        def write(name: str, stage: Any, models: Sequence[str], *inputs: Any) -> Any:
            used = {model: weights[model] for model in models}
            exported = jax.export.export(jax.jit(stage), platforms=platforms)(used, *inputs)
            (draft / f"{name}.jaxexport").write_bytes(exported.serialize())
            return [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in exported.out_avals]

        text = write(
            "embed",
            stages.embed,
            ["clip", "t5"],
            *(np.zeros((1, n), np.int32) for n in lengths.values()),
        )
        for height, width in wanted:
            notice_size(stages.settings, height, width)
            latents = np.zeros(
                (1, height // STEP, width // STEP, 4 * stages.channels), stages.dtype
            )
            levels = np.zeros(2, np.float32), np.float32(0)
            write(f"step_{height}x{width}", stages.step, ["transformer"], latents, text, *levels)
            write(f"decode_{height}x{width}", stages.decode, ["vae"], latents)
        for name, tokenizer in (("clip", pipe.tokenizer), ("t5", pipe.tokenizer_2)):
            plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
            plain.enable_truncation(lengths[name])
            plain.enable_padding(
                length=lengths[name], pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
            )
            (draft / f"{name}_tokenizer.json").write_text(plain.to_str(), encoding="utf-8")
        flat = {
            f"{model}/{name}": np.ascontiguousarray(array)
            for model, arrays in stages.weights.items()
            for name, array in arrays.items()
        }
        save_file(flat, draft / "weights.safetensors")
        # safetensors makes it private to this user, and bundles are served by others.
        shutil.copymode(draft / "embed.jaxexport", draft / "weights.safetensors")
    return Path(folder).expanduser()


@contextmanager
def _no_locations() -> Iterator[None]:
    """Keep the paths of this machine's source files out of the exported code."""
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        yield
    finally:
        jax.config.update(setting, before)


def _checked_sizes(sizes: Any) -> list[tuple[int, int]]:
    try:
        pairs = [(height, width) for height, width in sizes]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise ValueError(
            f"sizes must be a list of (height, width), such as [(256, 256)]: {sizes!r}."
        )
    return [*dict.fromkeys(check_size(*pair) for pair in pairs)]
