"""Sample a DiT quickly. docs/fast.md has the measurements."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ditlab.common._kernels import linear_layer
from ditlab.fast._choose import accelerate, forms

RECIPE: Mapping[str, Any] = MappingProxyType(
    {"sampler": "dpm++", "steps": 16, "guidance_interval": (200, 800)}
)
"""Arguments for `sample_latents` that passed the quality gate with a twentieth of the passes."""

__all__ = ["RECIPE", "accelerate", "forms", "linear_layer"]
