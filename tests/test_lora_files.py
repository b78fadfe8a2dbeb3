"""A LoRA that loads has its effect, in any layout, and whatever has none is named."""

import copy
import json

import diffusers
import peft
import pytest
import torch
from safetensors.torch import save_file

from small_flux import random_lora, small_flux
from support import assert_near, seeded

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:Already found a `peft_config`"),
]
BLOCK = "transformer_blocks.0"
QKV = [f"transformer.{BLOCK}.attn.to_{name}" for name in "qkv"]
CLIP = "text_model.encoder.layers.0"


@pytest.fixture
def pipe(dev):
    return copy.deepcopy(dev)


def draw(pipe):
    call = {"height": 32, "width": 32, "num_inference_steps": 1, "max_sequence_length": 8}
    return pipe("a fox", **call, generator=seeded(), output_type="latent").images


def halves(outputs, inputs):
    return [0.3 * torch.randn(shape, generator=seeded(1)) for shape in [(2, inputs), (outputs, 2)]]


def lora(layer, outputs, inputs, names=("lora_A", "lora_B")):
    pairs = zip(names, halves(outputs, inputs), strict=True)
    return {f"{layer}.{name}.weight": half for name, half in pairs}


def merged(pipe, paths, outputs, inputs, scale=1):
    """Return a copy with the product of the halves added, its rows shared out among the layers."""
    pipe, (down, up) = copy.deepcopy(pipe), halves(outputs, inputs)
    for path, rows in zip(paths, (scale * up @ down).chunk(len(paths)), strict=True):
        model, _, layer = path.partition(".")
        if not hasattr(pipe.text_encoder, "text_model"):
            layer = layer.removeprefix("text_model.")
        getattr(pipe, model).get_submodule(layer).weight.data += rows
    return pipe


KOHYA = ("lora_down", "lora_up")
LAYERS = [
    ("diffusion_model.double_blocks.0.img_attn.qkv", QKV, 96, 32),
    ("model.diffusion_model.double_blocks.0.img_attn.qkv", QKV, 96, 32),
    ("base_model.model.double_blocks.0.img_attn.qkv", QKV, 96, 32),
    ("lora_unet_double_blocks_0_img_attn_qkv", QKV, 96, 32),
    ("lora_unet_txt_in", ["transformer.context_embedder"], 32, 16),
    ("diffusion_model.final_layer.linear", ["transformer.proj_out"], 64, 32),
    (f"diffusion_model.{BLOCK}.attn.to_v", QKV[2:], 32, 32),
    (f"transformer.{BLOCK}.attn.to_v", QKV[2:], 32, 32),
    (f"{BLOCK}.attn.to_v", QKV[2:], 32, 32),
    (f"text_encoder.{CLIP}.self_attn.v_proj", [f"text_encoder.{CLIP}.self_attn.v_proj"], 8, 8),
    (
        f"lora_te1_{CLIP}.self_attn.v_proj".replace(".", "_"),
        [f"text_encoder.{CLIP}.self_attn.v_proj"],
        8,
        8,
    ),
    (f"lora_te1_{CLIP}.mlp.fc1".replace(".", "_"), [f"text_encoder.{CLIP}.mlp.fc1"], 16, 8),
]


@pytest.mark.parametrize(("names", "alpha"), [(("lora_A", "lora_B"), None), (KOHYA, 6)])
@pytest.mark.parametrize(
    ("layer", "paths", "outputs", "inputs"), LAYERS, ids=[c[0] for c in LAYERS]
)
def test_each_layout_adds_its_product(dev, pipe, layer, paths, outputs, inputs, names, alpha):
    weights = lora(layer, outputs, inputs, names)
    weights |= {f"{layer}.alpha": torch.tensor(alpha)} if alpha else {}
    before = copy.deepcopy(weights)
    pipe.load_lora_weights(weights)
    expected = draw(merged(dev, paths, outputs, inputs, (alpha or 2) / 2))
    assert (expected - draw(dev)).abs().max() > 1e-3
    assert_near(draw(pipe), expected, 2e-5)
    assert_near(weights, before, 0)


def test_xlabs_layout_and_inference_mode(dev, pipe):
    with torch.inference_mode():
        pipe.load_lora_weights(lora("double_blocks.0.processor.qkv_lora1", 96, 32, ("down", "up")))
    assert_near(draw(pipe), draw(merged(dev, QKV, 96, 32)), 2e-5)


@pytest.mark.parametrize("way", ["folder", "file", "save_lora_adapter", "state_dict"])
def test_pefts_own_files_keep_their_alpha(pipe, tmp_path, way):
    trained, alpha = small_flux("dev"), 2 if way == "state_dict" else 6
    config = peft.LoraConfig(
        r=2, lora_alpha=alpha, target_modules=["to_v"], init_lora_weights=False
    )
    if way in ("folder", "file"):
        peft.get_peft_model(trained.transformer, config).save_pretrained(tmp_path)
    else:
        trained.transformer.add_adapter(config)
        trained.transformer.save_lora_adapter(tmp_path)
    own = {key: value for key, value in trained.transformer.state_dict().items() if "lora" in key}
    source = {"file": tmp_path / "adapter_model.safetensors", "state_dict": own}.get(way, tmp_path)
    plain = draw(pipe)
    pipe.load_lora_weights(source)
    assert_near(draw(pipe), draw(trained), 1e-5)
    assert (draw(pipe) - plain).abs().max() > 0.01
    if way == "file":
        assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"] == 6
        (tmp_path / "adapter_config.json").unlink()
        with pytest.warns(UserWarning, match="alpha is taken to be its rank"):
            pipe.load_lora_weights(source, adapter_name="bare")


@pytest.mark.parametrize(
    "extra",
    [
        lora("lora_te3_encoder_block_0_layer_0_SelfAttention_v", 16, 16, KOHYA),
        lora("text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.v", 16, 16),
        lora("text_encoder_2.encoder.block.0.layer.0.SelfAttention.v", 16, 16),
        lora("lora_unet_double_blocks_7_img_attn_qkv", 96, 32, KOHYA),
        {"diffusion_model.double_blocks.0.img_attn.qkv.diff_b": torch.ones(96)},
        {"lora_unet_double_blocks_0_img_attn_qkv.dora_scale": torch.ones(96)},
    ],
    ids=min,
)
def test_a_part_with_no_place_is_named(dev, pipe, tmp_path, extra):
    weights = lora("lora_unet_double_blocks_0_img_attn_qkv", 96, 32, KOHYA) | extra
    save_file(weights, tmp_path / "a.safetensors")
    with pytest.warns(
        UserWarning, match=f"{len(extra)} of this LoRA's .* not used, from {min(extra)}"
    ):
        pipe.load_lora_weights(tmp_path / "a.safetensors")
    assert_near(draw(pipe), draw(merged(dev, QKV, 96, 32)), 2e-5)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({}, "matches no layer"),
        (lora("unet.down_blocks.0.attentions.0.proj_in", 32, 32), "matches no layer"),
        (lora("transformer.transformer_blocks.7.attn.to_v", 32, 32), "matches no layer"),
        (lora("lora_unet_down_blocks_0_attentions_0_proj_in", 32, 32, KOHYA), "Could not read"),
        ({f"{QKV[0]}.lora_A.weight": torch.ones(2, 32)}, "matches no layer"),
        ({"model": {"0.weight": torch.ones(2)}}, "Could not read"),
        (lora(QKV[0], 3072, 3072), "for another model.*takes 32 features to 32"),
        (lora(QKV[0], 32, 16), "for another model"),
        (lora("transformer.x_embedder", 32, 384), "for another model"),
        (lora(QKV[0], 32, 32) | lora(f"text_encoder.{CLIP}.mlp.fc1", 3072, 768), "another model"),
    ],
)
def test_a_lora_that_does_not_fit_leaves_the_pipeline_as_it_was(pipe, weights, message):
    before = draw(pipe)
    with pytest.raises(ValueError, match=message):
        pipe.load_lora_weights(weights)
    assert not pipe.get_list_adapters()
    assert torch.equal(draw(pipe), before)


def test_an_untrained_lora_is_named(pipe):
    weights = {k: v * ("lora_A" in k) for k, v in random_lora(pipe, "attn.to_v").items()}
    with pytest.warns(UserWarning, match="untrained"):
        pipe.load_lora_weights(weights)


def test_a_control_lora_loads_as_in_diffusers(pipe):
    weights = lora("transformer.x_embedder", 32, 128)
    weights["transformer.x_embedder.lora_B.bias"] = torch.ones(32)
    weights[f"transformer.{BLOCK}.attn.norm_added_q.weight"] = torch.zeros(8)
    stock = small_flux("dev")
    for loader in (pipe, stock):
        loader.load_lora_weights(weights)
    assert_near(pipe.transformer.state_dict(), stock.transformer.state_dict(), 0)


def test_diffusers_alone_still_drops_keys_in_silence():
    """Once this fails, see how much of flux/_lora.py is still needed."""
    weights = lora("lora_unet_txt_in", 32, 16, KOHYA) | lora("lora_te3_encoder", 16, 16, KOHYA)
    assert len(diffusers.FluxPipeline.lora_state_dict(weights)) == 2
