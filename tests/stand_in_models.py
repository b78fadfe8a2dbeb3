"""Fill a stand-in Hub with the real repositories' layouts, and random weights."""

import shutil
from pathlib import Path

import torch
from diffusers import AutoencoderKL, AutoencoderTiny, DiTTransformer2DModel
from huggingface_hub import hf_hub_download
from timm.data import ImageNetInfo

from small_flux import small_flux
from support import random_vae, save_legacy_pipeline

VAE, T5 = "stabilityai/sd-vae-ft-ema", "google-t5/t5-small"
VAE_MSE = "stabilityai/sd-vae-ft-mse"
JUDGE = "timm/resnet18.a1_in1k"
UNET = "google/ddpm-cifar10-32"
FILES = {
    UNET: ["config.json", "scheduler_config.json", "diffusion_pytorch_model.safetensors"],
    JUDGE: ["config.json", "model.safetensors"],
    VAE: ["config.json", "diffusion_pytorch_model.safetensors"],
    T5: ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
}


def publish(root, *, real_size):
    """With `real_size`, the DiT has DiT-XL/2's size and the VAE is the real one. Flux is small."""
    for repo in (VAE, T5, JUDGE, UNET) if real_size else (T5,):
        (root / repo).mkdir(parents=True)
        for name in FILES[repo]:
            (root / repo / name).symlink_to(Path(hf_hub_download(repo, name)).resolve())
    if not real_size:
        random_vae().save_pretrained(root / VAE)
        # The real one's kinds of layer, deep enough that they share the work as they do there.
        thin = {"block_out_channels": [8, 16, 32, 32], "layers_per_block": 3}
        AutoencoderKL.from_config(random_vae().config, **thin).save_pretrained(root / VAE_MSE)
    torch.manual_seed(0)
    narrow = {"decoder_block_out_channels": [4] * 4, "num_decoder_blocks": [1] * 4}
    taesd = AutoencoderTiny(**({} if real_size else narrow))
    taesd.decoder.layers[-1].bias.data += 0.5  # grey, and not clipped to black
    taesd.save_pretrained(root / "madebyollin/taesd")

    info = ImageNetInfo()
    names = [info.index_to_description(number) for number in range(1000)]
    dit = save_legacy_pipeline(root / "facebook/DiT-XL-2-256", _random_dit(real_size), names)
    shutil.copytree(root / VAE, dit / "vae", symlinks=True)

    flux = root / "black-forest-labs/FLUX.1-dev"
    small_flux("dev", head_size=32).save_pretrained(flux, max_shard_size="1MB")
    for name in ("flux1-dev.safetensors", "ae.safetensors"):
        (flux / name).write_text("The same weights as single files, which must not be downloaded.")


def _random_dit(real_size):
    """As in the real file, every block holds a copy of the same embedder."""
    torch.manual_seed(0)
    small = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
    model = DiTTransformer2DModel(out_channels=8, **({} if real_size else small))
    for block in model.transformer_blocks:
        block.norm1.emb.load_state_dict(model.transformer_blocks[0].norm1.emb.state_dict())
    return model
