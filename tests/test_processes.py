"""Training in two CPU processes, which talk over loopback."""

import json
import os
import runpy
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

def losses(flux, folder, stop_at):
    model = ditlab.load_dit(ditlab.data_path("reference/tiny.pt"), num_heads=4, device="cpu")
    latents = torch.randn(6, 4, *[model.config.sample_size] * 2, generator=torch.Generator())
    recipe = training.Recipe(steps=6, batch_size=4, warmup_steps=0)
    pictures = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
    dit = training.train(
        model, latents, range(6), recipe, checkpoint=f"{folder}/dit.pt", stop_at=stop_at
    )
    pipe = ditlab.load_flux(flux, device="cpu")
    lora = training.train_lora(
        pipe, pictures, "a", recipe, checkpoint=f"{folder}/lora.pt", stop_at=stop_at
    )
    return dit.losses + lora.losses

if __name__ == "__main__":
    found = [losses(sys.argv[1], "runs", stop_at) for stop_at in (2, 4)]
    json.dump(found, open(f"losses-{os.environ['RANK']}.json", "w"))
"""
ENV = {"DITLAB_DEVICE": "cpu", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENV["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def launch(folder, *command):
    """Return what the command wrote to stderr."""
    options = {"cwd": folder, "env": os.environ | ENV, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.run([sys.executable, *command], timeout=600, **options)
    assert process.returncode == 0, process.stderr
    return process.stderr


def test_two_processes_give_one_processs_losses_and_resume(dev_folder, tmp_path, capsys):
    """Two processes start a run and resume it, and then one finishes it."""
    (tmp_path / "train.py").write_text(PROGRAM)
    # It starts them through torchrun's code. Its --cpu would start one, and leave the rest to MPI.
    accelerate = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    accelerate += ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    launch(tmp_path, *accelerate, "train.py", dev_folder)
    saved = sorted(file.name for file in (tmp_path / "runs").iterdir())
    assert saved == ["dit.pt", "lora.lora.safetensors", "lora.pt"]

    losses = runpy.run_path(str(tmp_path / "train.py"))["losses"]
    alone = losses(dev_folder, tmp_path / "alone", 6)
    for rank in (0, 1):
        started, resumed = json.loads((tmp_path / f"losses-{rank}.json").read_text())
        assert started == pytest.approx(alone[:2] + alone[6:8], rel=1e-3)
        assert resumed == pytest.approx(alone[:4] + alone[6:10], rel=1e-3)
    assert losses(dev_folder, tmp_path / "runs", 6) == pytest.approx(alone, rel=1e-3)
    assert capsys.readouterr().out.count("from step 4.") == 2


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
    errors = launch(tmp_path, "-c", FAULTS, *(free_port() for _ in range(3)))
    found = [json.loads(line) for line in errors.splitlines() if line.startswith('["')]
    assert [steps for _, steps in found] == [2, 2, 2], errors
    assert [text.startswith("Another process") for text, _ in found] == [True, True, False]
    assert "one of its own" in found[2][0] and "Duplicate GPU" in found[2][0]
