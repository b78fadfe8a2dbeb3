"""Ask ttnn's mock cards whether they accept the full-size models, and have room for them."""

import argparse

from ditlab import tenstorrent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=["dit", "vae", "flux"], help="by default, all")
    for name in parser.parse_args().models or ["dit", "vae", "flux"]:
        model, inputs = tenstorrent.on_meta(name)
        for card in ("p150", "n150"):
            fit = tenstorrent.check_fit(model, *inputs, card=card)
            memory = f"DRAM {fit.dram / 1e9:.2f} of {fit.dram_size / 1e9:.1f} GB"
            print(name, card, memory, f"L1 {fit.peak_l1 / 1e6:.2f} MB", fit.refusal, flush=True)


if __name__ == "__main__":
    main()
