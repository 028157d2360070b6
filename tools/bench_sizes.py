#!/usr/bin/env python3
"""Measures how dwell-htj2k's time grows with a picture's pixels, from memory to memory.

    tools/bench_sizes.py PHOTO.jpg -- --qstep 0.014 --device cpu

Repeats the photograph to fill each size, as a baseline 4:2:0 JPEG of quality 85, and prints a Markdown table of
medians. What follows `--` goes to `dwell-htj2k bench`. Needs Pillow.
"""

import argparse
import importlib
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median


def write_picture(path: Path, photo: Path, megapixels: float) -> None:
    images, side = importlib.import_module("PIL.Image"), round(math.sqrt(megapixels * 1e6))
    part, picture = images.open(photo).convert("RGB"), images.new("RGB", (side, side))
    for corner in itertools.product(range(0, side, part.width), range(0, side, part.height)):
        picture.paste(part, corner)
    picture.save(path, quality=85, subsampling="4:2:0")


def main() -> None:
    target = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).resolve().parent.parent / "target"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--megapixels", type=float, nargs="+", default=[4, 16, 64, 200])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--program", type=Path, default=target / "release/dwell-htj2k")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, options = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]

    print("| megapixels | milliseconds | megapixels/s |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "picture.jpg")
        for megapixels in args.megapixels:
            write_picture(path, args.photo, megapixels)
            command = [str(args.program), "bench", "--json", str(path), *options]
            runs = [subprocess.run(command, check=True, stdout=subprocess.PIPE) for _ in range(args.runs)]
            rate = median(json.loads(run.stdout)["megapixels_per_second"] for run in runs)
            print(f"| {megapixels:g} | {1000 * megapixels / rate:.1f} | {rate:.0f} |", flush=True)


if __name__ == "__main__":
    main()
