"""Time `tenstorrent.trace`, table included, on full-size models at several depths."""

import time

from machine import describe

from ditlab import tenstorrent


def main() -> None:
    print(describe())
    model, inputs = tenstorrent.on_meta("dit", depth=1)
    tenstorrent.trace(model, *inputs)  # imports ttnn
    print("| Model | Blocks | Ops | Seconds | ms an op |\n|---|---|---|---|---|")
    for name, depths in (("dit", (7, 28, 112)), ("flux", (15, 57, 114))):
        for depth in depths:
            model, inputs = tenstorrent.on_meta(name, depth=depth)
            start = time.perf_counter()
            count = len(tenstorrent.trace(model, *inputs).ops)
            took = time.perf_counter() - start
            print(f"| {name} | {depth} | {count:,} | {took:.1f} | {1000 * took / count:.2f} |")


if __name__ == "__main__":
    main()
