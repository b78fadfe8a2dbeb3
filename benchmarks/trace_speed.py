"""Time `tenstorrent.trace`, table included, and the lowering to ttnn, at several depths."""

import time

import torch
from machine import describe

from ditlab import tenstorrent, training


def main() -> None:
    print(describe())
    model, inputs = tenstorrent.on_meta("dit", depth=1)
    tenstorrent.trace(model, *inputs)  # imports ttnn
    print("| Model | Blocks | Ops | CPU seconds | ms an op |\n|---|---|---|---|---|")
    for name, depths in (("dit", (7, 28, 112)), ("flux", (15, 57, 114))):
        for depth in depths:
            model, inputs = tenstorrent.on_meta(name, depth=depth)
            start = time.process_time()
            count = len(tenstorrent.trace(model, *inputs).ops)
            took = time.process_time() - start
            print(f"| {name} | {depth} | {count:,} | {took:.1f} | {1000 * took / count:.2f} |")
    print("\n| Blocks | Lines of source | CPU seconds to lower | A block |\n|---|---|---|---|")
    for depth in (1, 28, 112):  # the first warms torch.export up. The width does not matter
        dit = training.new_dit(["a"], width=64, num_heads=2, depth=depth, device="cpu")
        call, start = (torch.zeros(1, 4, 16, 16), *torch.zeros(2, 1).long()), time.process_time()
        lines = tenstorrent.codegen(dit, *call).count("\n")
        took = time.process_time() - start
        print(f"| {depth} | {lines:,} | {took:.1f} | {took / depth:.2f} |")


if __name__ == "__main__":
    main()
