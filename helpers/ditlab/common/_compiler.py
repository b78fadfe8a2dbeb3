"""What `torch.compile` needs of the machine."""

import importlib
import logging
import os
import shutil
import sys
from typing import Any

import torch


def cpu_options() -> dict[str, Any]:
    return {
        "cpp.use_decompose_tanh": True,  # Inductor's own tanh is several times slower
        # Unless it is named, the disk cache hands back loops that were made for one thread.
        "cpp.threads": torch.get_num_threads(),
    }


def check_compiler() -> None:
    """Raise OSError, saying what to install, unless `torch.compile` will find a C++ compiler."""
    name = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if not shutil.which(name):
        raise OSError(
            f"torch.compile needs a C++ compiler, and {name} was not found. Debian or Ubuntu: "
            "`sudo apt install g++`. macOS: `xcode-select --install`. conda: `conda install "
            "cxx-compiler`. Windows: use WSL. If you have another one, set CXX to it."
        )
    _import_quietly("torch.utils.cpp_extension")


def _import_quietly(module: str) -> None:
    """Inductor imports this module, which without a GPU may log a needless line about CUDA."""
    logger = logging.getLogger(module)
    logger.disabled, before = True, logger.disabled
    try:
        importlib.import_module(module)
    finally:
        logger.disabled = before
