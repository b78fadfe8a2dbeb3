"""The real models' shapes, without their weights."""

import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel

from ditlab._model import Sizes, empty_dit


def on_meta(name: str, *, depth: int | None = None) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    """Return a full-size model on the meta device, and positional inputs for one picture.

    Args:
        name: "dit" (DiT-XL/2 at 256 px), "vae" (its decoder) or "flux" (FLUX.1-dev at 1024 px).
        depth: another number of transformer blocks. Flux keeps a third of them double.
    """

    def floats(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
        return [torch.empty(shape, device="meta") for shape in shapes]

    if name == "dit":
        dit = empty_dit(Sizes(1152, depth or 28, 16, 4608, 32, 2, 4, 8, 1000), None).to("meta")
        for block in dit.transformer_blocks:
            block.norm1.emb = dit.transformer_blocks[0].norm1.emb
        return dit.eval(), floats((1, 4, 32, 32)) + [one.long() for one in floats((1,), (1,))]
    with torch.device("meta"):
        if name == "vae":
            vae = AutoencoderKL(
                down_block_types=["DownEncoderBlock2D"] * 4,
                up_block_types=["UpDecoderBlock2D"] * 4,
                block_out_channels=[128, 256, 512, 512],
                layers_per_block=2,
            )
            return vae.decoder.eval(), floats((1, 4, 32, 32))
        if name == "flux":
            double = (depth or 57) // 3
            flux = FluxTransformer2DModel(
                num_layers=double, num_single_layers=(depth or 57) - double, guidance_embeds=True
            )
            shapes = (1, 4096, 64), (1, 512, 4096), (1, 768), (1,), (4096, 3), (512, 3), (1,)
            return flux.eval(), floats(*shapes)
    raise ValueError(f"Unknown model {name!r}. Choose 'dit', 'vae' or 'flux'.")
