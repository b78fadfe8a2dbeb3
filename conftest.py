"""Make a plain `pytest --nbval` work, from any folder, and keep it out of the reader's files."""

import os
import re
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

SANITISER = Path(__file__).parent / "tests" / "nbval_sanitize.cfg"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")


def pytest_configure(config):
    option = config.option
    if option.quick:
        option.markexpr = f"({option.markexpr}) and not slow" if option.markexpr else "not slow"
    option.nbval_sanitize_with = option.nbval_sanitize_with or str(SANITISER)
    option.nbval_current_env = not option.nbval_kernel_name

    # Notebook kernels inherit these.
    outputs, patch = tempfile.TemporaryDirectory(prefix="ditlab-"), pytest.MonkeyPatch()
    config.add_cleanup(outputs.cleanup)
    config.add_cleanup(patch.undo)
    patch.setenv("DITLAB_OUTPUT", outputs.name)
    patch.setenv("DITLAB_PROGRESS", "0")
    patch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    patch.setenv("HF_HUB_VERBOSITY", "error")  # a first download may print a note on tokens
    if (workers := len(getattr(option, "tx", ()))) and "OMP_NUM_THREADS" not in os.environ:
        # Threads that outnumber the cores spend their time waiting for one another.
        patch.setenv("OMP_NUM_THREADS", str(max(1, os.cpu_count() // workers)))


def pytest_runtest_setup(item):
    if hasattr(item, "cell"):
        # Running a notebook in JupyterLab saves its progress bars, which are off in tests.
        item.cell.outputs = [out for out in item.cell.outputs if not _is_progress_bar(out)]


def _is_progress_bar(output):
    data = output.get("data", {})
    is_widget = "application/vnd.jupyter.widget-view+json" in data
    return is_widget and re.search(r"\[\d\d:\d\d[<,]", data.get("text/plain", ""))
