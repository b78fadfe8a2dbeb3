"""Run the full-size ports on ttnn's mock device, which checks ops and memory, and computes nothing.

Usage: mock_device.py DESCRIPTOR FOLDER. It prints JSON. A process can have only one kind of chip.
"""

import json
import os
import struct
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from diffusers import AutoencoderKL

from ditlab import tenstorrent, training
from ditlab.specs import DIT_XL, SD_VAE
from ditlab.tenstorrent._device import _on_device

# ttnn builds each op's kernels even here. This stands in for its compiler, and gives it empty ones.
COMPILER = """#!/bin/sh
[ "$1" = --version ] && echo stand-in
while [ $# -gt 1 ]; do case $1 in -o) made=$2 ;; -MF) needs=$2 ;; esac; shift; done
[ -z "$made" ] || cp "$0.elf" "$made"
[ -z "$needs" ] || echo "$made: $0" > "$needs"
"""


def empty_kernel():
    """Return a RISC-V ELF file with 16 bytes of zeros for code, and an empty relocation table."""
    names = b"\0.text\0.rela.text\0.symtab\0.strtab\0".ljust(36, b"\0")
    code_at, symbols_at, names_at, sections_at = 96, 112, 128, 164
    fields = 2, 243, 1, 0x1000, 52, sections_at, 0, 52, 32, 1, 40, 5, 4
    header = b"\x7fELF\1\1\1".ljust(16, b"\0") + struct.pack("<HH5I6H", *fields)
    segment = struct.pack("<8I", 1, code_at, 0x1000, 0x1000, 16, 16, 5, 16)
    sections = [
        (0,) * 10,
        (1, 1, 6, 0x1000, code_at, 16, 0, 0, 4, 0),
        (7, 4, 64, 0, symbols_at, 0, 3, 1, 4, 12),
        (18, 2, 0, 0, symbols_at, 16, 4, 1, 4, 16),
        (26, 3, 0, 0, names_at, len(names), 0, 0, 1, 0),
    ]
    table = b"".join(struct.pack("<10I", *section) for section in sections)
    return (header + segment).ljust(names_at, b"\0") + names + table


def prepare(descriptor, folder):
    wheel, programs = Path(find_spec("ttnn").origin).parent, folder / "runtime/sfpi/compiler/bin"
    programs.mkdir(parents=True)
    for name in ("tt_metal", "ttnn", "runtime/hw"):
        (folder / name).symlink_to(wheel / name)
    (programs / "riscv-tt-elf-g++.elf").write_bytes(empty_kernel())
    (programs / "riscv-tt-elf-g++").write_text(COMPILER)
    (programs / "riscv-tt-elf-g++").chmod(0o755)
    os.environ.pop("TT_METAL_SIMULATOR", None)
    os.environ.update(
        TT_METAL_MOCK_CLUSTER_DESC_PATH=descriptor,
        TT_METAL_RUNTIME_ROOT=str(folder),
        TT_METAL_CACHE=str(folder / "cache"),
        TT_METAL_LOGS_PATH=str(folder),
        TT_METAL_SLOW_DISPATCH_MODE="1",
        TT_METAL_INSPECTOR_RPC="0",
        TT_LOGGER_LEVEL="off",
    )


def memory_of(session, run):
    tt = session.ops
    tt.graph.begin_graph_capture(tt.graph.RunMode.NORMAL)  # so that buffers are really allocated
    shape = tuple(run().sample.shape)
    peak = tt.graph.extract_resource_usage_per_core(tt.graph.end_graph_capture()).peak_total
    dram = tt.get_memory_view(session.device, tt.BufferType.DRAM)
    return {
        "shape": shape,
        "peak_l1": peak,
        "dram": dram.num_banks * dram.total_bytes_allocated_per_bank,
        "dram_size": dram.num_banks * dram.total_bytes_per_bank,
    }


def refusal(run):
    try:
        run()
    except RuntimeError as error:
        return str(error).partition("backtrace")[0]


def validate(session):
    tt = session.ops
    dit = training.new_dit(["a"], width=1152, num_heads=16, depth=1, latent_size=32, device="cpu")
    dit.transformer_blocks.extend([dit.transformer_blocks[0]] * (DIT_XL.depth - 1))
    dit, pair = tenstorrent.to_ttnn(dit, session), torch.tensor([0, 1])
    found = {"dit": memory_of(session, lambda: dit(torch.zeros(2, 4, 32, 32), pair, pair))}
    decoder = tenstorrent.to_ttnn(AutoencoderKL(**SD_VAE), session)
    found["decoder"] = memory_of(session, lambda: decoder.decode(torch.zeros(1, 4, 32, 32)))

    heads, large = session.put(torch.zeros(1, 16, 256, 72)), session.put(torch.zeros(4096, 4096))
    attend = tt.transformer.scaled_dot_product_attention
    found["unpadded"] = refusal(lambda: attend(heads, heads, heads, is_causal=False))
    in_l1 = {"memory_config": tt.L1_MEMORY_CONFIG}
    found["too_large"] = refusal(lambda: [tt.relu(large, **in_l1) for _ in range(8)])
    return found


if __name__ == "__main__":
    prepare(sys.argv[1], Path(sys.argv[2]))
    with _on_device("mock device") as session:
        print(json.dumps(validate(session)))
