import os
import subprocess
import sys
import types

import pytest
import torch
from safetensors.torch import load_file

import ditlab
from ditlab import official
from support import assert_near, tiny_weights


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, "-C", folder, *arguments], text=True).strip()


@pytest.fixture
def origin(tmp_path, monkeypatch):
    """A repository shaped like the official one, whose pinned commit is not its latest."""
    folder = tmp_path / "my origin"
    (folder / "diffusion").mkdir(parents=True)
    (folder / "models.py").write_text("VERSION = 'pinned'")
    (folder / "diffusion" / "__init__.py").write_text("from .inner import VALUE")
    (folder / "diffusion" / "inner.py").write_text("VALUE = 7")
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "first")
    monkeypatch.setattr(official, "COMMIT", git(folder, "rev-parse", "HEAD"))
    (folder / "models.py").write_text("VERSION = 'later'")
    git(folder, "commit", "-qam", "second")
    monkeypatch.setenv("DITLAB_DIT_REPO", str(folder))
    monkeypatch.setenv("DITLAB_CACHE", str(tmp_path / "cache"))
    return folder


def test_clone_is_pinned_and_then_needs_no_source(origin):
    folder = official.clone()
    assert "pinned" in (folder / "models.py").read_text()
    assert "later" in (origin / "models.py").read_text()
    origin.rename(origin.with_name("gone"))
    assert official.clone() == folder


@pytest.mark.parametrize("fault", ["address", "commit"])
def test_a_failed_clone_leaves_nothing(origin, tmp_path, monkeypatch, fault):
    if fault == "address":
        monkeypatch.setenv("DITLAB_DIT_REPO", str(tmp_path / "nowhere"))
    else:
        monkeypatch.setattr(official, "COMMIT", "1" * 40)
    with pytest.raises(OSError, match=r"Could not clone.*DITLAB_DIT_REPO"):
        official.clone()
    assert not [*(tmp_path / "cache").iterdir()]


def test_a_readers_changes_are_reported_and_kept(origin):
    file = official.clone() / "models.py"
    file.write_text("mine")
    with pytest.raises(OSError, match=r"differs from commit.*models\.py"):
        official.clone()
    assert file.read_text() == "mine"


def test_import_has_no_side_effects(origin, monkeypatch):
    others = {name: types.ModuleType(name) for name in ("models", "diffusion")}
    for name, module in others.items():
        monkeypatch.setitem(sys.modules, name, module)
    before = os.getcwd(), [*sys.path]  # noqa: PTH109
    try:
        models, diffusion = official.modules()
        assert (models.VERSION, diffusion.VALUE) == ("pinned", 7)
    finally:
        for name in [name for name in sys.modules if name.startswith("_official_dit")]:
            del sys.modules[name]
    assert before == (os.getcwd(), sys.path)  # noqa: PTH109
    assert all(sys.modules[name] is module for name, module in others.items())


@pytest.mark.skipif("DITLAB_DIT_REPO" not in os.environ, reason="set DITLAB_DIT_REPO to a clone")
class TestAgainstTheRealCode:
    @pytest.mark.parametrize("sampler", ["ddpm", "ddim"])
    @pytest.mark.parametrize("steps", [2, 3, 21, 37, 333, 1000])
    def test_samplers(self, tiny, sampler, steps):
        models, diffusion = official.modules()
        net = models.DiT(input_size=8, hidden_size=64, depth=2, num_heads=4, num_classes=10).eval()
        net.load_state_dict(tiny_weights())
        process = diffusion.create_diffusion(str(steps))
        loop = process.p_sample_loop if sampler == "ddpm" else process.ddim_sample_loop
        torch.manual_seed(5)
        noise = torch.randn(2, 4, 8, 8).repeat(2, 1, 1, 1)
        guidance = {"y": torch.tensor([3, 7, 10, 10]), "cfg_scale": 4.0}
        options = {"clip_denoised": False, "model_kwargs": guidance, "device": "cpu"}
        expected = loop(net.forward_with_cfg, noise.shape, noise, **options)[:2]
        ours = ditlab.sample_latents(tiny, [3, 7], sampler=sampler, steps=steps, seed=5)
        assert_near(ours, expected, 1e-3)

    def test_it_runs_the_shipped_file_as_it_is(self):
        models, _ = official.modules()
        net = models.DiT(input_size=16, hidden_size=256, depth=6, num_heads=4, num_classes=24)
        net.eval().load_state_dict(load_file(ditlab.data_path("mini_dit/model.safetensors")))
        inputs = torch.randn(2, 4, 16, 16), torch.tensor([5, 950]), torch.tensor([0, 24])
        assert_near(ditlab.load_dit(device="cpu")(*inputs).sample, net(*inputs), 1e-5)
