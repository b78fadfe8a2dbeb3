"""A DiT that is ready for its first training step."""

from collections.abc import Sequence

import torch
from diffusers import DiTTransformer2DModel

from ditlab.common._checks import seed_number, whole_number
from ditlab.common._devices import pick_device
from ditlab.dit._model import empty_dit, fill, to_diffusers, to_official
from ditlab.specs import DiTSizes


def new_dit(
    class_names: Sequence[str],
    *,
    latent_size: int = 16,
    width: int = 128,
    depth: int = 4,
    num_heads: int = 4,
    patch_size: int = 2,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> DiTTransformer2DModel:
    """Return an untrained DiT for (4, latent_size, latent_size) latents.

    It starts as the paper's does: every block is the identity and the output is zero. All blocks
    share one time and label embedder, and none drops labels by itself.
    """
    if isinstance(class_names, str) or not all(isinstance(name, str) for name in class_names):
        raise ValueError(f"class_names must be a list of strings, not {class_names!r}.")
    width = whole_number("width", width, 4)
    sizes = DiTSizes(
        width=width,
        depth=whole_number("depth", depth, 1),
        num_heads=whole_number("num_heads", num_heads, 1),
        mlp_width=4 * width,
        latent_size=whole_number("latent_size", latent_size, 1),
        patch_size=whole_number("patch_size", patch_size, 1),
        num_classes=whole_number("The number of class names", len(class_names), 1),
    )
    if width % 4:
        raise ValueError(f"width must be a multiple of 4 for the position table, not {width}.")
    if sizes.latent_size % sizes.patch_size:
        raise ValueError(f"latent_size must be a multiple of {patch_size}, not {latent_size}.")
    model = empty_dit(sizes, class_names)
    weights = to_official({k: torch.zeros(p.shape) for k, p in model.named_parameters()})
    generator = torch.Generator().manual_seed(seed_number(seed))
    for key, tensor in weights.items():
        if key.endswith("bias") or key.startswith("final_layer") or "adaLN" in key:
            continue
        if key.startswith(("t_embedder", "y_embedder")):
            tensor.normal_(std=0.02, generator=generator)
        else:
            torch.nn.init.xavier_uniform_(tensor.view(len(tensor), -1), generator=generator)
    return fill(model, to_diffusers(weights), pick_device(device), torch.float32)
