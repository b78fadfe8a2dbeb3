"""What `to_ttnn` takes and refuses, through the golden functions and on ttnn's mock device."""

import copy
import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from diffusers import AutoencoderTiny
from ttnn_accuracy import CASES, pcc

import ditlab
from ditlab import tenstorrent, training
from ditlab.tenstorrent.port import _layers
from small_flux import random_lora, small_flux
from support import DATA, ROOT, needs_ttnn, random_vae, seeded, stock_tiny

pytestmark = needs_ttnn


@pytest.fixture
def session():
    with tenstorrent.open_session(card=False) as opened, torch.no_grad():
        torch.manual_seed(0)
        yield opened


def assert_near(found, expected):
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("sizes", "count"),
    [
        ({"width": 144, "num_heads": 2, "latent_size": 8}, 2),
        ({"width": 40, "num_heads": 4, "latent_size": 6}, 1),
        ({"width": 64, "num_heads": 2, "latent_size": 8, "patch_size": 4}, 17),
    ],
)
def test_a_dit_of_any_size(session, sizes, count):
    model = training.new_dit(["a", "b"], depth=2, device="cpu", **sizes)
    for parameter in model.parameters():
        parameter.normal_(std=0.1)
    side, before = sizes["latent_size"], copy.deepcopy(model.state_dict())
    inputs = torch.randn(count, 4, side, side), 50 * torch.arange(count), torch.arange(count) % 3
    assert_near(tenstorrent.to_ttnn(model, session)(*inputs).sample, model(*inputs).sample)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_each_block_keeps_its_own_embedder(session):
    model = stock_tiny()
    model.transformer_blocks[1].norm1.emb.class_embedder.embedding_table.weight.normal_(std=3)
    options = {"sampler": "ddim", "steps": 2, "cfg_scale": 1}
    found = ditlab.sample_latents(tenstorrent.to_ttnn(model, session), [1, 2], **options)
    assert_near(found, ditlab.sample_latents(model, [1, 2], **options))


@pytest.mark.parametrize("make", [random_vae, lambda: small_flux("dev").vae, AutoencoderTiny])
def test_a_decoder_at_a_size_that_fills_no_tile(session, make):
    vae = make().eval()
    latents = torch.randn(2, vae.config.latent_channels, 3, 5)
    ported = tenstorrent.to_ttnn(vae, session)
    assert_near(ported.decode(latents).sample, vae.decode(latents).sample)
    assert ditlab.quality.psnr(ditlab.decode(ported, latents), ditlab.decode(vae, latents)) > 35


@pytest.mark.parametrize("kind", ["dev", "schnell"])
def test_flux_runs_in_its_pipeline(session, kind):
    pipe = small_flux(kind)
    call = {"height": 48, "width": 80, "num_inference_steps": 2, "max_sequence_length": 7}
    expected = pipe(["a", "b"], generator=seeded(), output_type="latent", **call).images
    pipe.transformer = tenstorrent.to_ttnn(pipe.transformer, session)
    assert_near(pipe(["a", "b"], generator=seeded(), output_type="latent", **call).images, expected)


def test_weights_go_to_the_device_once(session, tiny):
    shapes = []

    def put(tensor, *args, **options):
        shapes.append(tensor.shape)
        return session.put(tensor, *args, **options)

    ported = tenstorrent.to_ttnn(tiny, dataclasses.replace(session, put=put))
    shapes.clear()
    ditlab.sample_latents(ported, 0, steps=3)
    assert len(shapes) == 3 * 2, "only the patches and the condition, at each step"


def untransposed(weight):
    return weight.reshape(weight.T.shape).T if weight.ndim == 2 else weight.transpose(2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dit-forward", "tiny-decoder", "flux-forward"])
def test_a_wrong_weight_layout_fails(session, name):
    def put(tensor, *dtype, **options):  # only weights are given a type
        return session.put(untransposed(tensor) if dtype else tensor, *dtype, **options)

    compute, goal = CASES[name]
    assert pcc(*compute(dataclasses.replace(session, put=put))) < goal


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [{"scale": 96**-0.5}, {"is_causal": True}])
def test_a_wrong_attention_fails(session, monkeypatch, wrong):
    op = tenstorrent.import_ttnn().transformer.scaled_dot_product_attention
    right = op.golden_function
    monkeypatch.setattr(op, "golden_function", lambda *args, **given: right(*args, **given | wrong))
    compute, goal = CASES["xl-block"]
    assert pcc(*compute(session)) < goal


def test_what_has_no_port_is_refused_by_name(session, tiny):
    pipe, tiled, geglu = small_flux("dev"), random_vae(), copy.deepcopy(tiny)
    pipe.load_lora_weights(random_lora(pipe, "attn.to_q"))
    tiled.enable_tiling()
    geglu.transformer_blocks[0].ff.net[0].approximate = "none"
    for model, words in [
        (torch.nn.Linear(2, 2), "no port of a Linear. It takes one of these"),
        (ditlab.fast.accelerate(tiny, "fp32", compile=False), "no port of a FastDiT"),
        (pipe.transformer, "lora.layer.Linear. Merge any LoRA"),
        (tiled, "disable_tiling"),
        (geglu, "tanh GELU"),
        (AutoencoderTiny(act_fn="silu"), "decoder with SiLU"),
        (AutoencoderTiny(upsample_fn="bilinear"), "Upsample.*bilinear"),
        (tenstorrent.on_meta("dit", depth=1)[0], "meta device"),
    ]:
        with pytest.raises(ValueError, match=words):
            tenstorrent.to_ttnn(model, session)


def test_bad_arguments(session, tiny):
    ported = tenstorrent.to_ttnn(tiny, session, weights=session.ops.bfloat8_b)
    assert repr(ported) == "<DiT in ttnn, with bfloat8_b weights>"
    for call, words in [
        (lambda: tenstorrent.to_ttnn(tiny, None), "open_session"),
        (lambda: tenstorrent.to_ttnn(tiny, session, weights="int8"), "weights must be"),
        (lambda: tenstorrent.to_ttnn(tiny, session, fidelity=2), "fidelity must be"),
        (lambda: ported(torch.ones(1, 4, 2, 2), *torch.ones(2, 1).long()), "latents of shape"),
        (lambda: copy.deepcopy(ported), "cannot be moved, copied or saved"),
        (lambda: tenstorrent.to_ttnn(random_vae(), session).encode(None), "encoder"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_large_results_stay_out_of_l1(session):
    layer, tt = _layers.Layer(_layers.Target(session, "bfloat16", "HiFi2")), session.ops
    assert layer.memory_for(torch.empty(2, 256, 1152), 4608) == tt.L1_MEMORY_CONFIG
    assert layer.memory_for(torch.empty(16, 1024, 1152)) == tt.DRAM_MEMORY_CONFIG


@pytest.mark.slow
def test_ttnn_accepts_the_full_sizes_and_they_fit(tmp_path):
    command = [sys.executable, ROOT / "tests" / "mock_device.py", DATA / "p150.yaml", tmp_path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))
    assert (found["dit"]["shape"], found["decoder"]["shape"]) == ([2, 8, 32, 32], [1, 3, 256, 256])
    for name in ("dit", "decoder"):
        assert 0 < found[name]["peak_l1"] < 1.5e6
        assert 2 * 675e6 < found[name]["dram"] < 12e9, "both together, even on an n150"
    assert "Padding is not supported on the head_dim" in found["unpadded"]
    assert "Out of Memory" in found["too_large"]
