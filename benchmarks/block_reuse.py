"""Reuse the middle blocks' work at every second step, as notebook 04 does."""

import copy
from typing import Any

import torch


class Reusing(torch.nn.Module):
    """A block that runs at one call, and at the next adds the same change again."""

    def __init__(self, block: torch.nn.Module) -> None:
        super().__init__()
        self.block = block
        self.saved: torch.Tensor | None = None

    def forward(self, tokens: torch.Tensor, **conditions: Any) -> torch.Tensor:
        change, self.saved = self.saved, None
        if change is None or change.shape != tokens.shape:  # as when guidance starts or ends
            change = self.saved = self.block(tokens, **conditions) - tokens
        return tokens + change


def with_reuse(model: Any) -> Any:
    """Return a copy of a DiT for one call of `sample_latents`, without a `batch_size`."""
    model = copy.deepcopy(model)
    blocks, kept = model.transformer_blocks, max(1, len(model.transformer_blocks) // 6)
    for number in range(kept, len(blocks) - kept):
        blocks[number] = Reusing(blocks[number])
    return model
