"""The site builds, a broken link stops it, and the manual keeps up with the package."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
from course import NOTEBOOKS

import ditlab
from support import ROOT, needs_jax

pytestmark = needs_jax  # the manual covers ditlab.jaxport


def test_the_manual_lists_every_public_name_and_notebook():
    api, readme = ((ROOT / page).read_text("utf-8") for page in ("docs/api.md", "README.md"))
    modules = [ditlab, *(getattr(ditlab, one) for one in {*dir(ditlab)} - {*ditlab.__all__})]
    assert not [name for module in modules for name in module.__all__ if f"`{name}`" not in api]
    pages = [*NOTEBOOKS.glob("*.ipynb"), *(ROOT / "docs").glob("*.md")]
    assert not [page for page in pages if f"({page.relative_to(ROOT)}" not in readme]


@pytest.mark.site
def test_the_site_fails_on_broken_links_and_on_nothing_else(tmp_path):
    heavy = shutil.ignore_patterns("*.safetensors", "*.pt")
    for folder in ("docs", "notebooks", "data"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=heavy)
    for file in ("README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / file, tmp_path)
    with (tmp_path / "docs" / "dit.md").open("a") as page:
        page.write("\n[a](no_such_page.md) [b](flux.md#no-such-heading)\n")
    command = ["make", "-C", ROOT, "-o", "setup", "docs", f"SITE={tmp_path / 'build' / 'site'}"]
    command += [f"SOURCE={tmp_path}", f"RUN={shlex.quote(sys.executable)} -m"]
    done = subprocess.run(command, capture_output=True, text=True)
    warnings = [line for line in done.stderr.splitlines() if "WARNING" in line or "ERROR" in line]
    assert done.returncode and len(warnings) == 2, done.stderr
    assert "no_such_page" in warnings[0] and "no-such-heading" in warnings[1]
    page = (tmp_path / "build" / "site" / "notebooks" / "01_sample_dit.html").read_text("utf-8")
    assert "<math" in page and "mathjax" not in page.replace("mathjax_ignore", "").lower()
    assert 'alt="First pictures. 8 pictures: dog; otter;' in page
    assert not re.findall(r'alt="[^"]*\.(?:png|jpe?g|svg)"', page)
    index = (tmp_path / "build" / "site" / "searchindex.js").read_text()
    assert all(word in index for word in ("sample_latents", "notebooks/10_", "libgl"))
