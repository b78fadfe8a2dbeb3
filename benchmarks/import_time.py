"""Time a new Python process that imports ditlab, against one that imports nothing, or torch."""

import functools
import subprocess
import sys

from machine import describe

import ditlab


def main() -> None:
    programs = ("pass", "import ditlab", "import torch")
    runs = {
        one: functools.partial(subprocess.check_call, [sys.executable, "-c", one])
        for one in programs
    }
    times = ditlab.measure_all(runs)
    print(describe())
    for program, took in times.items():
        print(
            f"{program:14} {took}: {took.median_ms / times['pass'].median_ms:.1f} times the first"
        )


if __name__ == "__main__":
    main()
