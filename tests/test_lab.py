"""Start JupyterLab as `make lab` does, and use notebook 01 in a real browser."""

import os
import re
import shutil
import signal
import subprocess
import urllib.error
import urllib.request

import pytest

from support import ROOT

pytestmark = pytest.mark.browser


@pytest.fixture
def address(tmp_path):
    """The address, with its token, of a JupyterLab on a copy of the notebook."""
    (tmp_path / "notebooks").mkdir()
    shutil.copy(ROOT / "notebooks" / "01_sample_dit.ipynb", tmp_path / "notebooks")
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    env = (
        os.environ | {name: str(tmp_path / f".{name}") for name in names} | {"DITLAB_PROGRESS": "1"}
    )
    quiet = "--LabApp.news_url=None --LabApp.extension_manager=readonly "
    quiet += "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    command = [
        "make",
        "lab",
        f"LAB_ROOT={tmp_path}",
        f"LAB_ARGS=--no-browser --ip=127.0.0.1 {quiet}",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **pipes) as server:
        try:
            links = (re.search(r"http://127\S+token=\w+", line) for line in server.stdout)
            yield next(link[0] for link in links if link)
        finally:
            os.killpg(server.pid, signal.SIGTERM)


def test_notebook_01_runs_in_jupyterlab(address):
    from playwright.sync_api import expect, sync_playwright

    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(address.split("/lab")[0] + "/api/contents")
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "Install Chromium, or set CHROMIUM to a Chrome or Chromium program."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(viewport={"width": 1200, "height": 12000})  # no cell is off screen
        page.set_default_timeout(120_000)
        page.goto(address)
        page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
        for menu, item in (("Edit", "Clear Outputs of All Cells"), ("Run", "Run All Cells")):
            page.get_by_role("menuitem", name=menu, exact=True).click()
            page.locator(".lm-Menu").get_by_text(item, exact=True).click()
        errors = page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')
        button, pictures = (
            page.get_by_role("button", name="Draw"),
            page.locator(".jp-RenderedImage img"),
        )
        button.or_(errors).first.wait_for(timeout=900_000)
        assert not errors.all_inner_texts()
        before = pictures.count()
        assert before >= 5
        button.click()
        expect(pictures).to_have_count(before + 1, timeout=120_000)
        page.screenshot(path=os.environ.get("SCREENSHOT"))
