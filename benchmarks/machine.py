"""Name the hardware that a benchmark runs on."""

import platform
import re
from pathlib import Path

import torch


def describe() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = found[1] if found else platform.processor()
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{cpu} ({vectors}, {torch.get_num_threads()} threads){gpu}, torch {torch.__version__}"
