import errno
import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import ditlab
from environments import install, new_environment
from small_flux import small_flux
from support import DATA, ROOT, seeded

pytest.importorskip("torchax", reason="needs the jax extra")
import ditlab.jaxport  # at once, since torchax alone breaks torch.compile for other tests
from ditlab import deploy
from ditlab.deploy import _bundle

V1 = DATA / "bundle_v1"


@pytest.fixture(scope="module")
def exported(dev, tmp_path_factory):
    return ditlab.jaxport.export(
        dev, tmp_path_factory.mktemp("a bundle"), sizes=[(32, 48), (16, 16)]
    )


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(V1, tmp_path / "bundle")


def gap(a, b):
    return np.abs(np.asarray(a, int) - np.asarray(b)).max()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_it_matches_torch(exported, dev):
    model = deploy.load(exported)
    for steps, guidance, seed in [(2, 3.5, 0), (5, 1.0, 2**40 + 7)]:
        found = model(["a fox", ""], steps=steps, guidance=guidance, seed=seed)
        options = {"num_inference_steps": steps, "guidance_scale": guidance}
        expected = dev(["a fox", ""], height=32, width=48, **options, generator=seeded(seed)).images
        assert max(map(gap, found, expected)) <= 1
    assert model("a", steps=2) == model("a", steps=2) != model("a", steps=2, seed=1)
    noise = torch.randn(1, 16, 4, 6, generator=seeded(3))
    assert gap(model("a", steps=2, noise=noise)[0], model("a", steps=2, seed=3)[0]) <= 1
    alone = [model(text, steps=2, seed=seed)[0] for text, seed in [("a", 7), ("b", 1)]]
    assert model(["a", "b"], steps=2, seed=[7, 1]) == alone
    with pytest.warns(UserWarning, match="CLIP reads 77 of its 102 tokens"):
        model("x" * 100, steps=1)
    with pytest.raises(ValueError, match=r"height=48, width=32 was not exported.*\(32, 48\)"):
        model("a", height=48, width=32)


@pytest.mark.slow
def test_the_mini_with_the_tiny_vae_goes_to_jax_and_into_a_bundle(tmp_path):
    pipe, prompt = ditlab.load_flux(vae="tiny", device="cpu"), "a big owl at sunset"
    call = {"height": 128, "width": 144, "num_inference_steps": 4}
    (expected,) = pipe(prompt, **call, generator=seeded()).images
    (ported,) = ditlab.jaxport.to_jax(pipe)(prompt, **call, generator=seeded()).images
    (deployed,) = deploy.load(ditlab.jaxport.export(pipe, tmp_path, sizes=[(128, 144)]))(
        prompt, steps=4
    )
    assert max(gap(ported, expected), gap(deployed, expected)) <= 1 < np.std(expected)


def test_it_holds_no_local_path_and_no_torch(exported):
    for name, content in contents(exported).items():
        assert b"site-packages" not in content, name
    assert "torch" not in (exported / "requirements.txt").read_text()


@pytest.mark.slow
def test_bfloat16_without_guidance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipe = small_flux("schnell").to(torch.bfloat16)
    ditlab.jaxport.export(pipe, "new/relative", sizes=[(32, 16)], platforms=["cpu", "tpu"])
    noise = torch.randn(1, 16, 4, 2, generator=seeded(), dtype=torch.bfloat16).float()
    expected = pipe(
        "a", height=32, width=16, num_inference_steps=4, max_sequence_length=256, generator=seeded()
    )
    assert gap(deploy.load("new/relative")("a", noise=noise)[0], expected.images[0]) <= 0.1 * 255


@pytest.mark.slow
def test_version_1_still_draws_its_picture(tmp_path):
    archive = shutil.make_archive(tmp_path / "v1", "zip", DATA, V1.name)
    for source in (V1, archive):
        (picture,) = deploy.load(source)("a fox", steps=2, seed=1)
        assert gap(picture, Image.open(DATA / "bundle_v1.png")) <= 1


@pytest.mark.slow
def test_its_requirements_run_it_in_a_new_environment(exported, tmp_path):
    pytest.importorskip("uv")
    python = new_environment(tmp_path / "env")
    install(python, "-r", exported / "requirements.txt")
    install(python, "--no-deps", ROOT)
    program = f"""
import importlib.util, sys
assert not importlib.util.find_spec("torch")
def forbid(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo", "pickle.find_class"), event
import ditlab.deploy
sys.addaudithook(forbid)
ditlab.deploy.load({str(exported)!r})("a fox", steps=2)[0].save("a.png")
assert ditlab.data_path("mini_dit/model.safetensors").is_relative_to(sys.prefix)
assert ditlab.data_path("mini_flux/transformer/config.json").is_file()
"""
    subprocess.run([python, "-c", program], cwd=tmp_path, check=True)
    assert gap(Image.open(tmp_path / "a.png"), deploy.load(exported)("a fox", steps=2)[0]) <= 1


@pytest.mark.parametrize("role", ["manifest", "weights", "embed", "step", "t5_tokenizer"])
@pytest.mark.parametrize("fault", ["cut off", "altered", "missing"])
def test_a_damaged_file_is_named(bundle, role, fault):
    (file,) = bundle.glob(f"{role}*")
    whole = file.read_bytes()
    file.unlink()
    if fault != "missing":
        altered = whole.replace(b"1", b"2") if role != "manifest" else whole.replace(b"3.5", b"4.5")
        file.write_bytes(whole[:-20] if fault == "cut off" else altered)
    with pytest.raises((OSError, ValueError), match=f"{file.name} .*{fault}"):
        deploy.load(bundle)


def reseal(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest | {"sha256": _bundle.seal(manifest)}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=3), "version 3.*Upgrade ditlab"),
        (lambda m: m.update(platforms=["rocm"]), "exported for the platform rocm"),
        (lambda m: m["files"]["weights"].update(path="../outside"), "points outside"),
        (
            lambda m: m["files"]["weights"].update(path=str(DATA / "bundle_v1.png")),
            "points outside",
        ),
        (lambda m: m["files"]["weights"].update(path="link"), "points outside"),
    ],
)
def test_manifests_that_are_refused(bundle, change, message):
    (bundle / "link").symlink_to(DATA / "bundle_v1.png")
    reseal(bundle, change)
    with pytest.raises(ValueError, match=message):
        deploy.load(bundle)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_another_folder_is_never_overwritten(dev, tmp_path, name):
    (tmp_path / name).write_text("{}")
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match="not a bundle"):
            ditlab.jaxport.export(dev, target, sizes=[(16, 16)])
    assert contents(tmp_path) == {name: b"{}"}


@pytest.mark.parametrize("sizes", [[], (256, 256), [(250, 256)], None])
def test_bad_sizes_write_nothing(dev, tmp_path, sizes):
    with pytest.raises(ValueError, match="sizes"):
        ditlab.jaxport.export(dev, tmp_path / "new", sizes=sizes)
    assert not [*tmp_path.iterdir()]


SAVE = """
import itertools, os, sys
from pathlib import Path
import filelock
from ditlab.deploy import _bundle

def write(left):
    def die_in_time(event, _):
        nonlocal left
        left -= event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if left < 0:
            os._exit(9)
    sys.addaudithook(die_in_time)
    with _bundle.writing(Path(sys.argv[1]), {"new": True}, "pins") as draft:
        (draft / "weights.safetensors").write_text("new weights")
        (draft / "embed.jaxexport").write_text("new function")
    os._exit(0)

for point in itertools.count():
    os.fork() or write(point)
    if os.waitstatus_to_exitcode(os.wait()[1]) != 9:
        break
    print("new" in _bundle.read(Path(sys.argv[1]))[0], flush=True)
"""


def test_a_kill_at_any_point_leaves_a_whole_bundle(bundle):
    (bundle / "notes.txt").write_text("mine")
    seen = subprocess.check_output([sys.executable, "-c", SAVE, bundle], text=True).split()
    assert {*seen} == {"False", "True"}, "kills should land both before and after the switch"
    _, files = _bundle.read(bundle)
    kept = {bundle / name for name in ("manifest.json", "requirements.txt", "notes.txt")}
    assert {*bundle.iterdir()} == kept | {*files.values()}


@pytest.mark.parametrize("successes", [0, 1, 2])
def test_a_full_disk_leaves_the_earlier_bundle(bundle, monkeypatch, successes):
    before, left = contents(bundle), iter(range(successes))

    def fsync(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"No space left.*still whole"):  # noqa: SIM117
        with _bundle.writing(bundle, {}, "pins") as draft:
            (draft / "weights.safetensors").write_text("new weights")
            (draft / "embed.jaxexport").write_text("new function")
    assert contents(bundle) == before
    assert len([*bundle.iterdir()]) == len(before)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_damaged_zip_is_named(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        for file in sorted(V1.iterdir()):
            archive.write(file, file.name)
    whole = (tmp_path / "a.zip").read_bytes()
    (tmp_path / "a.zip").write_bytes(whole[:70] + b"\xff" * 40 + whole[110:])
    with pytest.raises(ValueError, match=r"a\.zip is cut off, damaged"):
        deploy.load(tmp_path / "a.zip")


@pytest.mark.parametrize("is_new", [False, True])
def test_a_second_writer_is_refused_and_spoils_nothing(bundle, tmp_path, is_new):
    folder, link = tmp_path / "new" if is_new else bundle, tmp_path / "link"
    link.symlink_to(folder)
    with _bundle.writing(link, {}, "pins") as draft:
        (draft / "weights.safetensors").write_text("first")
        with pytest.raises(OSError, match="Another program"), _bundle.writing(folder, {}, "pins"):
            pass
    assert link.is_symlink()
    assert _bundle.read(folder)[1]["weights"].read_text() == "first"


def test_a_bundle_for_the_cpu_still_runs_once_jax_has_a_gpu(monkeypatch):
    monkeypatch.setattr("ditlab.deploy._functions.jax_platform", lambda: "cuda")
    with pytest.warns(UserWarning, match="runs on the CPU"):
        assert deploy.load(V1).sizes == [(32, 48)]
