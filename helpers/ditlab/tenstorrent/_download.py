"""Download Tenstorrent's own releases of the simulator and of what it needs."""

import hashlib
import http.client
import json
import shutil
import subprocess
import sys
import tarfile
import urllib.request
from pathlib import Path

from ditlab.common._files import atomic, cache_path
from ditlab.tenstorrent._simulator import DESCRIPTOR, TESTED, sfpi_release
from ditlab.tenstorrent._ttnn import PACKAGES

_RELEASES = "https://github.com/tenstorrent"
_API = "https://api.github.com/repos/tenstorrent"
_LIBRARY = "libttsim_bh.so"


def simulator_path() -> Path:
    """Return where `install_simulator` puts the library, whether or not it has."""
    return cache_path("simulator-" + "-".join(TESTED.values())) / _LIBRARY


def install_simulator() -> Path:
    """Put ttsim, SFPI and the ttnn that suits them into the cache, unless they are there.

    Returns the value for TT_METAL_SIMULATOR. The installed ttnn stays as it is.
    """
    library = simulator_path()
    if library.is_file():
        return library
    with atomic(library.parent, exist_ok=True) as folder:
        folder.mkdir()
        _download_ttsim(folder / _LIBRARY)
        ttnn = _install_ttnn(folder / PACKAGES)
        _download_sfpi(ttnn)
        shutil.copy(ttnn / "tt_metal/soc_descriptors/blackhole_140_arch.yaml", folder / DESCRIPTOR)
    if not library.is_file():
        raise OSError(f"{library.parent} is in the way, and has no {_LIBRARY}. Delete it.")
    return library


def _download_ttsim(target: Path) -> None:
    tag = f"v{TESTED['ttsim']}"
    release = json.loads(_read(f"{_API}/ttsim/releases/tags/{tag}"))
    digests = {asset["name"]: asset.get("digest") for asset in release["assets"]}
    if not (digest := digests.get(_LIBRARY)):
        raise OSError(
            f"GitHub lists no hash for ttsim {tag}'s {_LIBRARY}, so it was not installed."
        )
    _download(f"{_RELEASES}/ttsim/releases/download/{tag}/{_LIBRARY}", digest, target)


def _install_ttnn(packages: Path) -> Path:
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        str(packages),
    ]
    done = subprocess.run([*pip, f"ttnn=={TESTED['ttnn']}"], capture_output=True, text=True)
    if done.returncode:
        raise OSError(
            f"Could not install ttnn {TESTED['ttnn']}, which needs x86-64 Linux with Python 3.12. "
            f"pip said:\n{done.stderr[-2000:]}"
        )
    return packages / "ttnn"


def _download_sfpi(ttnn: Path) -> None:
    release = sfpi_release(ttnn)
    version, digest = release["version"], release["x86_64_debian_txz_hash"]
    archive = ttnn / f"sfpi_{version}_x86_64_debian.txz"
    address = f"{_RELEASES}/sfpi/releases/download/{version}/{archive.name}"
    _download(address, f"{release['hashtype']}:{digest}", archive)
    with tarfile.open(archive) as files:
        files.extractall(ttnn / "runtime", filter="data")
    archive.unlink()


def _download(address: str, digest: str, target: Path) -> None:
    kind, _, expected = digest.partition(":")
    content = _read(address)
    if (found := hashlib.new(kind, content).hexdigest()) != expected:
        raise OSError(
            f"{address} has the {kind} {found}, and the published one is {expected}. Nothing was "
            "installed. Try again, and check any proxy."
        )
    target.write_bytes(content)


def _read(address: str) -> bytes:
    try:
        with urllib.request.urlopen(address, timeout=60) as response:
            return response.read()
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"Could not download {address} ({error}). Check the network.") from error
