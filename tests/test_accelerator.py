"""The notebooks' cells on a pretend accelerator, which finds tensors on the wrong device."""

from itertools import takewhile

import pytest
from nbclient.exceptions import CellExecutionError

from brief_runs import brief, kernel
from stand_in_hub import serving
from stand_in_models import publish
from support import ROOT, needs_ttnn

pytestmark = pytest.mark.slow

# Notebook: the text of the first cell that is left out, since it compiles or is for the CPU alone.
UNTIL = {"04": "mini, mini_decoder", "05": "import DiTTransformer2DModel", "07": "def graphs_for"}
CHANGES = {
    "flux.check_compiler(device)": "",
    '("mini", "tiny") if is_mini else (FULL_MODEL, None)': '"mini", None',
    "fast.accelerate(model)": 'fast.accelerate(model, "fp32")',
    'ditlab.load_vae(device="cpu")': 'ditlab.load_vae("mse", device="cpu")',  # with the real layers
    '"width": 256, "depth": 6': '"width": 32, "depth": 2',
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerator")
    publish(folder / "hub", real_size=False)
    variables = {"DITLAB_DEVICE": "pretend", "PYTHONPATH": str(ROOT / "tests")}
    with serving(folder / "hub") as hub, kernel(hub, folder, **variables) as run:
        run("import torch; from pretend_accelerator import Pretend")
        yield run


def run_cells(run, prefix, changes=CHANGES):
    run("torch.set_grad_enabled(True); Pretend.ops_run = 0")
    for source in takewhile(lambda one: UNTIL.get(prefix, "\0") not in one, brief(prefix)):
        for old, new in changes.items():
            source = source.replace(old, new)
        run(source)
    return int(run("print(Pretend.ops_run)"))


@pytest.mark.parametrize("prefix", ["01", "03", "04", pytest.param("05", marks=needs_ttnn), "07"])
def test_the_cells_keep_to_the_device(run, prefix):
    assert run_cells(run, prefix) > 500


@pytest.mark.mutation
@pytest.mark.parametrize(
    ("prefix", "right", "wrong", "error"),
    [
        ("01", "latents[:1].to(model.device)", "latents[:1]", "same device"),
        ("01", "latents[0, channel]", "latents[0, channel].to(model.device)", "numpy"),
        ("03", "noise.to(device)) ** 2", "noise) ** 2", "same device"),
        ("07", "ids.to(device, dtype)", "ids.to(dtype)", "same device"),
    ],
)
def test_a_device_mix_up_fails(run, prefix, right, wrong, error):
    with pytest.raises(CellExecutionError, match=error):
        run_cells(run, prefix, CHANGES | {right: wrong})
