"""A few steps of each script that builds the shipped weights, and of the GPU checks."""

from dataclasses import replace

import distil_mini_flux
import flux_data
import gpu
import pytest
import refine_mini_dit
import refine_mini_flux
import sharpen_student
import teach_clip
import torch
import train_mini_dit
import train_mini_flux
import train_tiny_vae
from safetensors.torch import load_file

import ditlab
from ditlab.training import Recipe, new_dit, train
from support import random_vae, seeded

pytestmark = pytest.mark.slow


@pytest.fixture
def call(call_main, monkeypatch, mini_flux):
    """Call a script's main, with a small VAE so that encoding takes no time."""
    monkeypatch.setattr(ditlab, "load_vae", lambda *_: random_vae(), raising=False)
    monkeypatch.setattr(flux_data, "PROMPTS", 40)
    return call_main


def shapes(file):
    return {key: (value.shape, value.dtype) for key, value in load_file(file).items()}


def test_bfloat16_with_compiled_blocks_follows_float32():
    model = new_dit(["a", "b"], width=16, depth=2, num_heads=2, latent_size=4, device="cpu")
    run = model, torch.randn(8, 4, 4, 4, generator=seeded()), [0, 1] * 4
    recipe, graphs = Recipe(steps=8, batch_size=4, warmup_steps=2), torch._dynamo.utils.counters
    ditlab.flux.check_compiler()
    before = graphs["stats"]["unique_graphs"]
    exact, quick = (train(*run, recipe, bf16=on, compile_blocks=on) for on in (False, True))
    assert graphs["stats"]["unique_graphs"] > before
    assert quick.losses != exact.losses
    assert quick.losses == pytest.approx(exact.losses, rel=0.01)
    weight = "transformer_blocks.1.ff.net.2.weight"
    moves = [
        one.model.get_parameter(weight) - model.get_parameter(weight) for one in (exact, quick)
    ]
    assert torch.cosine_similarity(*(move.flatten() for move in moves), dim=0) > 0.9


@pytest.mark.minis
def test_train_mini_dit(call, tmp_path):
    out, few = tmp_path / "model.safetensors", ["--per-class=1", "--steps=2", "--batch-size=2"]
    call(train_mini_dit, "--work", tmp_path, "--out", out, "--plain", *few)
    assert shapes(out) == shapes(ditlab.data_path("mini_dit/model.safetensors"))
    trained = ditlab.load_dit(out)
    assert ditlab.class_names(trained) == ditlab.class_names(ditlab.load_dit())
    assert trained.proj_out_2.weight.any(), "it starts at zero"


@pytest.mark.minis
def test_refine_mini_dit(call, tmp_path):
    out, few = tmp_path / "model.safetensors", ["--per-class=2", "--steps=2", "--batch-size=2"]
    call(refine_mini_dit, "--work", tmp_path, "--out", out, "--plain", *few)
    shipped, key = ditlab.data_path("mini_dit/model.safetensors"), "final_layer.linear.weight"
    assert shapes(out) == shapes(shipped)
    assert 0 < (load_file(out)[key] - load_file(shipped)[key]).abs().max() < 0.01


def test_the_best_guess_follows_bayes_rule():
    latents, signal = torch.randn(2, 3, 4, 2, 2, generator=seeded()), torch.tensor([0.2])
    noisy = torch.randn(1, 4, 2, 2, generator=seeded(1))
    for label, candidates in [(1, latents[1]), (2, latents.flatten(0, 1))]:
        given = torch.distributions.Normal(signal.sqrt() * candidates, (1 - signal).sqrt())
        chances = given.log_prob(noisy).sum((1, 2, 3)).softmax(0)
        found = refine_mini_dit.best_guess(noisy, signal, torch.tensor([label]), latents)
        torch.testing.assert_close(found[0], torch.einsum("n,nchw->chw", chances, candidates))


@pytest.mark.minis
def test_train_tiny_vae(call, tmp_path, monkeypatch):
    monkeypatch.setattr(train_tiny_vae, "SET_SIZE", 4)
    call(train_tiny_vae, "--work", tmp_path, "--out", tmp_path, "--plain", "--sets=3", "--steps=3")
    name = "diffusion_pytorch_model.safetensors"
    assert shapes(tmp_path / name) == shapes(ditlab.data_path("tiny_vae") / name)
    losses = torch.load(tmp_path / "checkpoint.pt")["losses"]
    assert len(losses) == 3 and min(losses) > 0


@pytest.fixture
def random_scenes(monkeypatch):
    monkeypatch.setattr(flux_data, "paint", lambda *_, **__: None)
    monkeypatch.setattr(ditlab, "encode", lambda _, all: torch.randn(len(all), 4, 22, 22))
    monkeypatch.setattr(train_mini_flux, "TOKENS_PER_BATCH", 200)


@pytest.mark.minis
def test_refine_mini_flux(call, tmp_path, random_scenes):
    call(refine_mini_flux, "--work", tmp_path, "--out", tmp_path, "--plain", "--steps=2")
    name, key = "transformer/diffusion_pytorch_model.safetensors", "proj_out.weight"
    before, after = (load_file(root / name) for root in (ditlab.data_path("mini_flux"), tmp_path))
    assert before.keys() == after.keys() and 0 < (after[key] - before[key]).abs().max() < 0.01


@pytest.mark.minis
def test_train_mini_flux(call, tmp_path, random_scenes):
    for steps in (1, 2):  # the second call resumes
        call(train_mini_flux, "--work", tmp_path, "--out", tmp_path, "--plain", "--steps", steps)
    assert len(torch.load(tmp_path / "checkpoint.pt")["losses"]) == 2
    name = "transformer/diffusion_pytorch_model.safetensors"
    assert shapes(tmp_path / name) == shapes(ditlab.data_path("mini_flux") / name)
    weights = load_file(tmp_path / name)
    assert weights["proj_out.weight"].any(), "it starts at zero"
    assert not weights["time_text_embed.guidance_embedder.linear_1.weight"][:, :86].any()


@pytest.mark.minis
def test_teach_clip(call, tmp_path, monkeypatch):
    pipe = ditlab.load_flux(device="cpu")
    pipe.transformer.time_text_embed.timestep_embedder.linear_2.bias.data[:8] = -1000  # shut
    monkeypatch.setattr(ditlab, "load_flux", lambda **_: pipe, raising=False)
    few = {name: replace(getattr(teach_clip, name), steps=2) for name in ("RECIPE", "CLIP_RECIPE")}
    for name, value in (few | {"SAMPLING_RUNS": 1, "TOKENS_PER_BATCH": 200}).items():
        monkeypatch.setattr(teach_clip, name, value)
    call(teach_clip, "--out", tmp_path)
    taught = load_file(tmp_path / "transformer/diffusion_pytorch_model.safetensors")
    before = pipe.transformer.half().state_dict()
    assert torch.equal(taught["x_embedder.weight"], before["x_embedder.weight"])
    adaln = "transformer_blocks.0.norm1.linear.weight"
    assert taught[adaln][:, :8].any() and torch.equal(taught[adaln][:, 8:], before[adaln][:, 8:])


@pytest.mark.minis
def test_distil_mini_flux(call, tmp_path):
    out = tmp_path / "student.safetensors"
    call(distil_mini_flux, "--work", tmp_path, "--out", out, "--groups=1", "--steps=2")
    assert shapes(out) == shapes(ditlab.data_path("mini_flux/four_steps.safetensors"))
    taught = load_file(out)["transformer.proj_out.lora_B.weight"]
    assert taught.any(), "it starts at zero"

    sharp = tmp_path / "sharp.safetensors"
    call(sharpen_student, "--start", out, "--work", tmp_path, "--out", sharp, "--steps=2")
    assert shapes(sharp) == shapes(out)
    moved = (load_file(sharp)["transformer.proj_out.lora_B.weight"] - taught).abs().max()
    assert 0 < moved < 1e-3, "it goes on from the first stage"


def test_the_gpu_checks_say_when_there_is_no_gpu(call, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DITLAB_DEVICE", "cpu")
    call(gpu, "--out", tmp_path / "gpu.md")
    assert "no usable CUDA GPU" in capsys.readouterr().out and not [*tmp_path.iterdir()]


def test_the_gpu_checks_run_on_a_cpu_and_can_fail(call, tmp_path, monkeypatch):
    monkeypatch.setitem(gpu.MOST_ERROR, "fp32", -1)
    trial = [
        "--on-cpu",
        "--backend=eager",
        "--parts",
        "dit_precisions",
        "training_steps",
        "mini_flux",
    ]
    with pytest.raises(SystemExit, match="True"):
        call(gpu, "--out", tmp_path / "gpu.md", *trial)
    rows = [row for row in (tmp_path / "gpu.md").read_text().splitlines() if "off by" in row]
    assert len(rows) >= 5 and all(("FAILS" in row) == ("DiT in fp32" in row) for row in rows)
