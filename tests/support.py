"""What several test files share."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, DDIMScheduler, DiTTransformer2DModel
from safetensors.torch import load_file

import ditlab

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "tests" / "data"
TINY = ditlab.data_path("reference/tiny.pt")
EXPECTED = load_file(ditlab.data_path("reference/expected.safetensors"))
NAMES = [
    "golden retriever",
    "otter",
    "crane, wading bird",
    "crane, hoist",
    "Arctic fox, white fox",
    "red fox",
    "hot-air balloon",
    "macaw",
    "geyser",
    "Käfer",
]


def tiny_weights():
    return torch.load(TINY)


def forward(model):
    x, t, y = (EXPECTED[f"forward.{name}"].to(model.device) for name in "xty")
    with torch.no_grad():
        return model(x.to(model.dtype), t, y).sample.float().cpu()


def assert_near(actual, expected, within):
    torch.testing.assert_close(actual, expected, atol=within, rtol=0)


def gap(a, b):
    """The largest difference between two pictures, in levels of 255."""
    return np.abs(np.asarray(a, int) - np.asarray(b)).max()


def assert_is_tiny(model):
    assert not model.training
    assert_near(forward(model), EXPECTED["forward.out"], 1e-5)


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def stock_tiny():
    """The tiny model as diffusers alone would hold it: untied, with its default settings."""
    ours = ditlab.load_dit(TINY, num_heads=4, device="cpu")
    stock = DiTTransformer2DModel.from_config({**ours.config, "norm_eps": 1e-5})
    stock.load_state_dict(ours.state_dict())
    return stock.eval()


def save_legacy_pipeline(folder, model=None, names=NAMES):
    """Lay a model out as facebook/DiT-XL-2-256 is: .bin weights and the old class name."""
    stock = model or stock_tiny()
    (folder / "transformer").mkdir(parents=True)
    torch.save(stock.state_dict(), folder / "transformer" / "diffusion_pytorch_model.bin")
    config = {key: value for key, value in stock.config.items() if key != "norm_eps"}
    config |= {"_class_name": "Transformer2DModel", "cross_attention_dim": None}
    (folder / "transformer" / "config.json").write_text(json.dumps(config))
    labels = {str(number): names[number] for number in reversed(range(len(names)))}
    index = {"_class_name": "DiTPipeline", "id2label": labels}
    (folder / "model_index.json").write_text(json.dumps(index))
    DDIMScheduler(clip_sample=False).save_pretrained(folder / "scheduler")
    return folder


def random_vae():
    """A small VAE with random weights, and the real one's stride of 8."""
    return AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[4] * 4,
        norm_num_groups=2,
    ).eval()


needs_ttnn = pytest.mark.skipif(not find_spec("ttnn"), reason="ttnn needs Linux and Python 3.12")
needs_jax = pytest.mark.skipif(not find_spec("torchax"), reason="needs the jax extra")


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)
