"""Run the notebooks' own cells under the full profile, with fewer steps and pictures."""

import os
from contextlib import contextmanager

import jupytext
import nbformat
from course import TEXT_COPIES
from nbclient import NotebookClient

# Text in a notebook's code: what takes its place. No cell or assertion is left out.
FEWER = {
    "01": {
        "STEPS = 250": "STEPS = 3",
        "LABELS = None": 'LABELS = ["golden retriever", 360]',
        "steps=50": "steps=2",
        "(0, 10, 20, 30, 40, 49)": "(0, 0, 0, 1, 1, 1)",
        "(999, 888, 777, 666, 555, 444, 333, 222, 111, 0)": "(999, 0)",
        # A row at a time, as in the cell: random weights magnify any other rounding 150 times.
        "steps=10": "steps=2, batch_size=1",
        "[subject] * 16, steps=20": "[subject] * 2, steps=2",
        "demo, steps=20": "demo[:2], steps=2",
        "(0, 1, 2, 6)": "(0, 1, 6)",
        "[scale][:6]": "[scale][:1]",
        "for _ in range(6)": "for _ in range(1)",
        "(2, 3, 5, 10, 25, 100)": "(2, 2, 2, 2, 3)",
    },
    "02": {
        "steps=50": "steps=2",
        ', "volcano", "mushroom"]': "]",
        '"] * 4': '"] * 2',
    },
    "03": {
        "bundled = {}": 'bundled = {"classes": ["fox", "owl"], "per_class": 3}',
        "steps=5500, batch_size=64": "steps=12, batch_size=4",
        "steps=50,": "steps=3,",
        "split.float(), 32": "split.float(), 4",
        "[label] * 32, steps=10": "[label] * 8, steps=3",
    },
    "04": {
        "labels = ditlab.class_ids(model, LABELS)": "labels = ditlab.class_ids(model, LABELS[:1])",
        "sample_latents(model, labels[-2:])": "sample_latents(model, labels, steps=2)",
        "spaced(10)": "spaced(5)",
        "range(0, 24, 2)": "[0]",
        "range(0, 24, 3)": "[0]",
        "spaced(30, 1.5)": "spaced(3, 1.5)",
        "timesteps=spaced(10, power)": "timesteps=spaced(2, power)",
        "spaced(steps, 1.5)": "spaced(2, 1.5)",
        "import fast, quality": "import fast, quality\nshort = {'sampler': 'adams', 'steps': 2}",
        "**fast.GATED_RECIPE": "**short",
        "repeats=3": "repeats=1",
        "repeats=2": "repeats=1",
    },
    "05": {"steps=20": "steps=2"},
    "06": {
        "steps=20": "steps=2",
        # Random weights leave a latent hundreds of times too large, which would swamp bfloat16.
        "latent.to(model.device)": "(latent / latent.std()).to(model.device)",
    },
    "07": {
        "steps=settings.steps": "steps=2",
        "checked_steps = 10": "checked_steps = 3",
        "repeats=25": "repeats=1",
        "generator=seeded()).images": "num_inference_steps=2, generator=seeded()).images",
    },
    "08": {"call={}": 'call={"num_inference_steps": 2}', 'steps": 12': 'steps": 3'},
    "09": {},
    "10": {"steps=12": "steps=2"},
    "11": {
        '"steps": 8': '"steps": 3',
        "timestep = torch": "latent /= latent.std(); timestep = torch",
    },
    "12": {
        "STEPS = 0 ": "STEPS = 2 ",
        "learning_rate=4e-4": "learning_rate=0.05",  # so that two steps leave a mark
        '"dev", 512': '"dev", 128',
        "generator, **options": 'generator, **{"num_inference_steps": 2} | options',
        '"strength": 0.8': '"strength": 0.8, "num_inference_steps": 2',
        '"steps": 10': '"steps": 2',
        '"steps": 20': '"steps": 2',
        "steps=20": "steps=2",
        "sample_size).images": "sample_size).images[:2]",
        "old_classes, 24": "old_classes, 1",
        "STEPS or 160, batch_size=6": "1, batch_size=1",
        '"pizza", *old_animals], [2, 4, 5, 6]': "old_animals[0]], [2, 4]",
        "[0, 0.1, 0.2, 0.4, 0.6, 1]": "[0, 0, 0, 0.5, 0, 1]",
    },
    "13": {
        ', "pizza", "volcano", "strawberry"]': "]",
        "range(999, -1, -111))": "[999, 0])",
        '"num_inference_steps": 12': '"num_inference_steps": 2',
    },
    "14": {"steps=10, count=24": "steps=2, count=4"},
    "15": {
        '"train" if is_mini else "full"': '"train"',  # no download
        "(20_000, 128, 0.002)": "(20, 2, 0.002)",
        "seed=0, steps=16):": "seed=0):\n    steps = 2 if isinstance(model, DiT) else 16",
        "steps=16, cfg_scale=2": "steps=2, cfg_scale=2",
    },
    "16": {"seeds = (0, 2, 5)": "seeds = (0,)"},
}


def brief(prefix):
    """Return a notebook's code cells, made brief."""
    (path,) = TEXT_COPIES.glob(f"{prefix}*.md")
    cells = jupytext.read(path, fmt="md:myst").cells
    sources = [cell.source for cell in cells if cell.cell_type == "code"]
    for old, new in FEWER[prefix].items():
        assert any(old in source for source in sources), f"{path.name} no longer has {old!r}"
        sources = [source.replace(old, new) for source in sources]
    return sources


@contextmanager
def kernel(hub, folder, **variables):
    """Yield a function that runs code and returns what it prints, with `hub` as the only Hub."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.address, "HF_HOME": str(hub.root.parent / "home")}
    env |= {"HF_HUB_DISABLE_XET": "1", "DITLAB_PROFILE": "full", "DITLAB_OUTPUT": str(folder)}
    client = NotebookClient(nbformat.v4.new_notebook(), startup_timeout=300)

    def run(source):
        client.nb.cells = [cell := nbformat.v4.new_code_cell(source)]
        client.execute_cell(cell, 0)
        return "".join(output.get("text", "") for output in cell.outputs)

    with client.setup_kernel(cwd=folder, env=env | variables):
        yield run
