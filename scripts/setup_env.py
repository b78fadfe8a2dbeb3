"""Create, update or repair .venv. `make setup` runs this with a bare Python 3.12."""

import hashlib
import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
# Written last, so a set-up that was cut short has none.
STAMP = VENV / "ditlab-setup.json"


def extras() -> str:
    """Leave ttnn out where glibc is too old for its wheel, which no marker can express."""
    libc, version = platform.libc_ver()
    has_wheel = libc == "glibc" and tuple(map(int, version.split(".")[:2])) >= (2, 34)
    return "dev,jax,watermark" + (",tenstorrent" if has_wheel else "")


def wanted() -> str:
    files = (ROOT / "pyproject.toml", ROOT / "constraints.txt")
    return hashlib.sha256(b"".join(f.read_bytes() for f in files) + extras().encode()).hexdigest()


def installed() -> set[str]:
    return {path.name for path in VENV.glob("lib/python3.12/site-packages/*.dist-info")}


def read_stamp() -> dict[str, object]:
    """Return the last set-up's record, or nothing if the environment no longer matches it."""
    try:
        stamp = json.loads(STAMP.read_text(encoding="utf-8"))
        return stamp if stamp["root"] == str(ROOT) and set(stamp["packages"]) <= installed() else {}
    except (OSError, ValueError, KeyError):
        return {}


def run(*arguments: str | Path, quiet: bool = False) -> bool:
    try:
        return subprocess.run(arguments, cwd=ROOT, capture_output=quiet).returncode == 0
    except OSError:
        return False


def create_venv() -> None:
    if run(PYTHON, "-c", "import sys; assert sys.version_info[:2] != (3, 12)", quiet=True):
        sys.exit(
            f"{VENV} belongs to another Python version. Move or delete it, and run make again."
        )
    if run(PYTHON, "-m", "pip", "--version", quiet=True):
        return
    for leftover in (*VENV.glob("bin/python*"), *VENV.glob("lib/python3.12/site-packages/pip*")):
        if leftover.name.startswith("python"):
            leftover.unlink()
        elif leftover.name == "pip" or leftover.name.startswith("pip-"):
            shutil.rmtree(leftover)
    if not run(sys.executable, "-m", "venv", VENV):
        sys.exit("Could not create .venv. On Debian or Ubuntu: sudo apt install python3.12-venv")


def install(*, from_scratch: bool) -> bool:
    """Install with uv, which is quick, or else with pip, which knows about pip.conf mirrors."""
    pins = ("-c", "constraints.txt")
    pip = (PYTHON, "-m", "pip", "install", *pins)
    uv = (PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, *pins, "--compile-bytecode")
    # An interrupted install can leave a package that is listed but incomplete.
    force = ("--force-reinstall",) if from_scratch else ()
    project = (*force, "-e", f".[{extras()}]")
    # Both OpenCV builds write the same files. The one that needs no libGL must come last.
    opencv = ("--force-reinstall", "--no-deps", "--quiet", "opencv-python-headless")
    if run(*pip, *force, "--quiet", "uv") and run(*uv, *project):
        return run(*uv, *opencv)
    return run(*pip, *project) and run(*pip, *opencv)


def main() -> None:
    create_venv()
    stamp = read_stamp()
    if stamp.get("wanted") == wanted():
        return
    print("Installing into .venv. The first time takes minutes, and up to 9 GB.", flush=True)
    STAMP.unlink(missing_ok=True)
    if not install(from_scratch=not stamp):
        sys.exit(
            "The install failed; see above. Check the network and disk space, and run it again."
        )
    record = {"root": str(ROOT), "wanted": wanted(), "packages": sorted(installed())}
    STAMP.write_text(json.dumps(record), encoding="utf-8")


if __name__ == "__main__":
    main()
