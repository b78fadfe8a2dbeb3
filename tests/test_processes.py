"""Training in two CPU processes, which talk over loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import json, os, sys
import torch
from PIL import Image
import ditlab
from ditlab import training

flux, stop_at = sys.argv[1], int(sys.argv[2])
rank = os.environ.get("RANK", "0")
model = ditlab.load_dit(ditlab.data_path("reference/tiny.pt"), num_heads=4)
latents = torch.randn(6, 4, *[model.config.sample_size] * 2, generator=torch.Generator())
recipe = training.Recipe(steps=6, batch_size=4, warmup_steps=0)
dit = training.train(model, latents, range(6), recipe, checkpoint="runs/dit.pt", stop_at=stop_at)
pictures = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
lora = training.train_lora(
    ditlab.load_flux(flux), pictures, "a", recipe, checkpoint="runs/lora.pt", stop_at=stop_at
)
json.dump(dit.losses + lora.losses, open(f"losses-{rank}.json", "w"))
"""
ENV = {"DITLAB_DEVICE": "cpu", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENV["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def launch(folder, *command, **env):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(PROGRAM)
    options = {"cwd": folder, "env": os.environ | ENV | env, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *command], text=True, **options)


def finish(process):
    errors = process.communicate(timeout=600)[1]
    assert process.returncode == 0, errors


def test_two_processes_give_one_processs_losses_and_resume(dev_folder, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    finish(launch(one, "train.py", dev_folder, "6"))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    finish(launch(two, *torchrun, f"--master-port={free_port()}", "train.py", dev_folder, "3"))
    assert len(json.loads((two / "losses-1.json").read_text())) == 6
    # Its --cpu would start one process, and leave the others to MPI.
    accelerate = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    accelerate += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    finish(launch(two, *accelerate, "train.py", dev_folder, "6"))

    expected = json.loads((one / "losses-0.json").read_text())
    for rank in (0, 1):
        found = json.loads((two / f"losses-{rank}.json").read_text())
        assert found == pytest.approx(expected, rel=1e-3)
    saved = sorted(file.name for file in (two / "runs").iterdir())
    assert saved == ["dit.pt", "lora.lora.safetensors", "lora.pt"]


FAULTS = """
import json, os, signal, sys, time
import torch
import torch.distributed as dist
from ditlab import training

def run(fault, rank, port):
    os.environ.update(WORLD_SIZE="2", RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ["DITLAB_PEER_TIMEOUT"] = "5"
    all_reduce, steps = dist.all_reduce, []

    def like_nccl(tensor, group=None, **options):
        # In the default group, NCCL would end a process that waits for a missing peer.
        if group is None and steps[-1] == 2:
            if fault != "shares a GPU":
                os._exit(6)
            raise dist.DistBackendError("NCCL error\\nDuplicate GPU detected")
        return all_reduce(tensor, group=group, **options)

    def loss(model, generator, step):
        steps.append(step)
        if step == 2 and rank and fault != "shares a GPU":
            os._exit(9) if fault == "dies" else time.sleep(60)
        return model.weight.sum()

    dist.all_reduce = like_nccl
    try:
        training.fit(torch.nn.Linear(1, 1), loss, training.Recipe(steps=5), checkpoint=fault)
    except ConnectionError as error:
        if not rank:
            print(json.dumps([str(error), len(torch.load(fault)["losses"])]), file=sys.stderr)
    os._exit(0)

torch.optim.SGD([torch.ones(1)])  # its imports take seconds, so they come before the forks
for fault, port in zip(["dies", "stalls", "shares a GPU"], sys.argv[1:]):
    first, second = (os.fork() or run(fault, rank, port) for rank in (0, 1))
    os.waitpid(first, 0)
    os.kill(second, signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_lost_peer_is_an_error_and_the_last_step_is_saved(tmp_path):
    """Without a launcher, which would end the other process by itself."""
    process = launch(tmp_path, "-c", FAULTS, *(free_port() for _ in range(3)))
    errors = process.communicate(timeout=600)[1]
    found = [json.loads(line) for line in errors.splitlines() if line.startswith('["')]
    assert [steps for _, steps in found] == [2, 2, 2], errors
    assert [text.startswith("Another process") for text, _ in found] == [True, True, False]
    assert "one of its own" in found[2][0] and "Duplicate GPU" in found[2][0]
