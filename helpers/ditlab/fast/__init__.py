"""Sample a DiT quickly. docs/fast.md has the measurements."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ditlab.fast._choose import accelerate, forms

RECIPE: Mapping[str, Any] = MappingProxyType(
    {"sampler": "dpm++", "steps": 8, "guidance_interval": (400, 900)}
)
"""The cheapest arguments for `sample_latents` that passed the quality gate."""

__all__ = ["RECIPE", "accelerate", "forms"]
