"""Check that the simulator, ttnn and the SFPI compiler work together.

At any error, the simulator ends the process that loaded it. In a notebook that would be a dead
kernel with no message, so a new combination is first tried in a process of its own.
"""

import hashlib
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from ditlab.common._files import cache_path
from ditlab.tenstorrent._ttnn import PACKAGES, import_ttnn

TESTED = {"ttnn": "0.76.0", "SFPI": "7.67.0", "ttsim": "1.10.0"}
DESCRIPTOR = "soc_descriptor.yaml"
_SYSTEM_SFPI = Path("/opt/tenstorrent/sfpi")
_WAY_OUT = (
    f"The tested set is {', '.join(f'{name} {version}' for name, version in TESTED.items())}, for "
    "Blackhole. `make simulator`, or tenstorrent.install_simulator(), installs it."
)
_TRIAL = """
import torch, ttnn
device = ttnn.open_device(device_id=0)
x = ttnn.from_torch(torch.ones(32, 32), dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
assert (ttnn.to_torch(ttnn.silu(x)) - 0.731).abs().max() < 0.01, "SiLU gave a wrong result"
ttnn.close_device(device)
"""


def sfpi_release(ttnn_folder: Path) -> dict[str, str]:
    """Return what a ttnn wheel says of the SFPI release that it wants, such as its `version`."""
    text = (ttnn_folder / "tt_metal" / "sfpi-version").read_text(encoding="utf-8")
    return dict(re.findall(r"^sfpi_(\w+)='(.*)'$", text, re.MULTILINE))


def checked_settings(library: Path) -> dict[str, str]:
    """Return the environment in which ttnn opens the simulator, or raise OSError."""
    if not library.is_file():
        raise OSError(f"TT_METAL_SIMULATOR names {library}, which is not a file. {_WAY_OUT}")
    if not library.with_name(DESCRIPTOR).is_file():
        raise OSError(f"ttnn needs a {DESCRIPTOR} beside {library}. {_WAY_OUT}")
    folder, suited = Path(import_ttnn().__file__).parent, library.parent / PACKAGES / "ttnn"
    if suited.is_dir() and not suited.samefile(folder):
        raise OSError(
            "Another ttnn was imported before TT_METAL_SIMULATOR was set. Restart Python or the "
            "kernel, set it first, and import ttnn with tenstorrent.import_ttnn()."
        )
    defaults = {
        "TT_METAL_SLOW_DISPATCH_MODE": "1",  # these two are as the simulator's README asks
        "TT_METAL_DISABLE_SFPLOADMACRO": "1",
        "TT_METAL_INSPECTOR_RPC": "0",  # a debugging server
        "TT_METAL_CACHE": str(cache_path("ttnn/kernels")),
        "TT_METAL_LOGS_PATH": str(cache_path("ttnn/logs")),
    }
    settings = {name: os.environ.get(name) or value for name, value in defaults.items()}
    settings["TT_METAL_SIMULATOR"] = str(library)
    found = f"ttnn {_ttnn_version(folder)} with {_compiler_version(folder)}"
    digest = hashlib.sha256(library.read_bytes() + f"{found} {folder} {settings}".encode())
    if not (passed := cache_path(f"ttnn/passed/{digest.hexdigest()[:16]}")).exists():
        _try_out(folder, settings, found)
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    return settings


def _ttnn_version(folder: Path) -> str:
    found = metadata.distributions(name="ttnn", path=[str(folder.parent)])
    return next((one.version for one in found), "of unknown version")


def _compiler_version(folder: Path) -> str:
    root = Path(os.environ.get("TT_METAL_RUNTIME_ROOT") or folder)
    places = [root / "runtime" / "sfpi", _SYSTEM_SFPI]  # in ttnn's order
    for compiler in (place / "compiler" / "bin" / "riscv-tt-elf-g++" for place in places):
        if compiler.is_file():
            said = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
            return said.partition("\n")[0]
    raise OSError(
        f"ttnn {_ttnn_version(folder)} compiles its kernels with SFPI, which is in neither "
        f"{places[0]} nor {places[1]}. {_WAY_OUT}"
    )


def _try_out(folder: Path, settings: dict[str, str], found: str) -> None:
    path = os.pathsep.join([str(folder.parent), *filter(None, sys.path)])
    env = os.environ | settings | {"PYTHONPATH": path, "TT_LOGGER_LEVEL": "error"}
    done = subprocess.run([sys.executable, "-c", _TRIAL], env=env, capture_output=True, text=True)
    if done.returncode:
        lines = (done.stdout + done.stderr).splitlines()
        errors = [line for line in lines if re.search("error|fatal", line, re.IGNORECASE)]
        said = "\n".join(errors[:3] or lines[-3:])
        raise OSError(
            f"This simulator does not work with {found}. {_WAY_OUT} A trial said:\n{said}"
        )
