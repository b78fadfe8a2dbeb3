"""New Python environments outside the checkout, and the forms in which ditlab reaches them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


def new_environment(folder, version="3.12"):
    """Return the new environment's interpreter. uv finds or downloads a Python that pyenv lacks."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = sorted(pyenv.glob(f"versions/{version}.*/bin/python"))
    wanted = sys.executable if sys.version.startswith(version) else (found or [version])[-1]
    uv("venv", "--quiet", "--python", wanted, folder)
    return folder / "bin" / "python"


def install(python, *requirements):
    uv("pip", "install", "--quiet", "--python", python, *requirements)


def versions(python):
    listed = json.loads(uv("pip", "list", "--python", python, "--format", "json"))
    return {one["name"].lower(): one["version"] for one in listed}


def build_wheel(folder):
    uv("build", "--quiet", "--wheel", "--out-dir", folder, ROOT)
    (wheel,) = folder.glob("ditlab-*.whl")
    return wheel


def git_address(folder):
    """Commit the working tree's files to a new repository, so that edits are tested too."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=ditlab", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return f"git+{folder.as_uri()}"


def variables(python):
    """Return environment variables through which nothing of this checkout can be found."""
    paths = [one for one in os.environ["PATH"].split(os.pathsep) if str(ROOT) not in one]
    ours = ("PYTHONPATH", "VIRTUAL_ENV", "DITLAB_SOURCE", "DITLAB_OUTPUT", "MPLBACKEND")
    kept = {name: value for name, value in os.environ.items() if name not in ours}
    return kept | {"PATH": os.pathsep.join([str(python.parent), *paths])}
