"""Translate DiT weights between the official key layout and diffusers'."""

import re

import torch

type Weights = dict[str, torch.Tensor]

_EMBEDDER = "transformer_blocks.0.norm1.emb."
# Official prefix: diffusers prefix.
_OUTSIDE_BLOCKS = {
    "x_embedder.proj.": "pos_embed.proj.",
    "t_embedder.mlp.0.": _EMBEDDER + "timestep_embedder.linear_1.",
    "t_embedder.mlp.2.": _EMBEDDER + "timestep_embedder.linear_2.",
    "y_embedder.embedding_table.": _EMBEDDER + "class_embedder.embedding_table.",
    "final_layer.adaLN_modulation.1.": "proj_out_1.",
    "final_layer.linear.": "proj_out_2.",
}
# The official code computes query, key and value with one matrix, where diffusers has three.
_INSIDE_BLOCKS = {
    "attn.qkv.": ("attn1.to_q.", "attn1.to_k.", "attn1.to_v."),
    "attn.proj.": ("attn1.to_out.0.",),
    "mlp.fc1.": ("ff.net.0.proj.",),
    "mlp.fc2.": ("ff.net.2.",),
    "adaLN_modulation.1.": ("norm1.linear.",),
}


def unwrapped(key: str) -> str:
    """Drop what DDP, torch.compile and activation checkpointing add to a key."""
    wrappers = ("module", "_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in key.split(".") if part not in wrappers)


def count_blocks(weights: Weights) -> int:
    """Count the transformer blocks in either layout."""
    matches = (re.match(r"(?:transformer_)?blocks\.(\d+)\.", key) for key in weights)
    return len({match[1] for match in matches if match})


def _key_pairs(depth: int) -> dict[str, tuple[str, ...]]:
    """Map each official key to the diffusers keys that share its rows."""
    prefixes: dict[str, tuple[str, ...]] = {old: (new,) for old, new in _OUTSIDE_BLOCKS.items()}
    for i in range(depth):
        for old, parts in _INSIDE_BLOCKS.items():
            prefixes[f"blocks.{i}.{old}"] = tuple(f"transformer_blocks.{i}.{p}" for p in parts)
    return {
        old + kind: tuple(part + kind for part in parts)
        for old, parts in prefixes.items()
        for kind in ("weight", "bias")
        if old + kind != "y_embedder.embedding_table.bias"
    }


def to_diffusers(official: Weights) -> Weights:
    """Rename official weights without copying them. Unknown keys keep their names."""
    depth = count_blocks(official)
    pairs = _key_pairs(depth)
    weights: Weights = {}
    for key, tensor in official.items():
        names = pairs.get(key, (key,))
        parts = tensor.tensor_split(len(names)) if len(names) > 1 else (tensor,)
        weights.update(zip(names, parts, strict=True))
    for key in [key for key in weights if key.startswith(_EMBEDDER)]:
        for i in range(1, depth):
            weights[key.replace(".0.", f".{i}.", 1)] = weights[key]
    return weights


def official_spelling(key: str, file_keys: list[str]) -> str:
    """Return a diffusers key as an official file with these keys has it, or would have it."""
    written = {unwrapped(one): one for one in file_keys}
    key = re.sub(r"^transformer_blocks\.\d+\.norm1\.emb\.", _EMBEDDER, key)
    block = re.match(r"transformer_blocks\.(\d+)\.", key)
    pairs = _key_pairs(int(block[1]) + 1 if block else 0)
    official = next((old for old, parts in pairs.items() if key in parts), key)
    return written.get(official, written["pos_embed"].removesuffix("pos_embed") + official)


def embedders_are_equal(weights: Weights) -> bool:
    """Say whether all blocks of diffusers weights hold the same time and label embedders."""
    return all(
        torch.equal(tensor, weights[key.replace(".0.", f".{i}.", 1)])
        for key, tensor in weights.items()
        if key.startswith(_EMBEDDER)
        for i in range(1, count_blocks(weights))
    )


def to_official(weights: Weights) -> Weights:
    """Rename diffusers weights, into new CPU tensors. The result lacks the fixed `pos_embed`."""
    pairs = _key_pairs(count_blocks(weights))
    expected = to_diffusers({key: torch.empty(3) for key in pairs}).keys()
    if odd := weights.keys() - expected or expected - weights.keys():
        raise ValueError(
            f"This DiT does not fit the official layout, at {min(odd)}. Merge any adapters and "
            "remove any wrappers first, or use save_pretrained."
        )
    if not embedders_are_equal(weights):
        raise ValueError(
            "This DiT's blocks hold different time and label embedders, as after fine-tuning with "
            "stock diffusers. The official layout has room for one only: use save_pretrained."
        )
    return {
        key: torch.cat([weights[name].detach().cpu() for name in names])
        for key, names in pairs.items()
    }
