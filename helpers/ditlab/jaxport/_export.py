"""Write a Flux pipeline as a bundle, which `ditlab.deploy` runs without torch."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
from tokenizers import Tokenizer

from ditlab.common._files import PathLike
from ditlab.flux._inputs import STEP, check_size, notice_size
from ditlab.jaxport._flux_stages import Stages
from ditlab.jaxport._writer import writing

_SCHEDULE = (
    *("shift", "use_dynamic_shifting", "base_shift", "max_shift"),
    *("base_image_seq_len", "max_image_seq_len"),
)
_OTHER_SCHEDULES = (
    *("invert_sigmas", "shift_terminal"),
    *("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"),
)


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
    config = pipe.scheduler.config
    odd = [key for key in _OTHER_SCHEDULES if config.get(key)]
    odd += ["time_shift_type"] * (config.time_shift_type != "exponential")
    if odd:
        raise ValueError(
            f"A bundle holds only Flux's own shifted Euler schedule, not one with {odd[0]}="
            f"{config[odd[0]]!r}. Restore the pipeline's own scheduler."
        )
    lengths = {"clip": pipe.tokenizer.model_max_length, "t5": stages.settings.text_tokens}
    manifest = {
        "kind": "flux",
        "sizes": wanted,
        "latent_channels": stages.channels,
        "settings": asdict(stages.settings),
        "schedule": {key: config[key] for key in _SCHEDULE},
    }
    with writing(Path(folder).expanduser(), manifest, stages.weights, platforms) as writer:
        ids = {f"{name}_ids": np.zeros((1, n), np.int32) for name, n in lengths.items()}
        text = writer.function("embed", stages.embed, ["clip", "t5"], **ids)
        for height, width in wanted:
            notice_size(stages.settings, height, width)
            shape = (1, height // STEP, width // STEP, 4 * stages.channels)
            latents = np.zeros(shape, stages.dtype)
            writer.function(
                f"step_{height}x{width}",
                stages.step,
                ["transformer"],
                latents=latents,
                text=text,
                sigmas=np.zeros(2, np.float32),
                guidance=np.float32(0),
            )
            writer.function(f"decode_{height}x{width}", stages.decode, ["vae"], latents=latents)
        for name, tokenizer in (("clip", pipe.tokenizer), ("t5", pipe.tokenizer_2)):
            plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
            plain.enable_truncation(lengths[name])
            plain.enable_padding(
                length=lengths[name], pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token
            )
            (writer.draft / f"{name}_tokenizer.json").write_text(plain.to_str(), encoding="utf-8")
    return Path(folder).expanduser()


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
