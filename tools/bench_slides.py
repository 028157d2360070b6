#!/usr/bin/env python3
"""Measures dwell-htj2k on a generated slide: file to file against memory to memory, and its peak memory.

    tools/bench_slides.py TILES/ -- --qstep 0.014
    tools/bench_slides.py TILES/ --megapixels 10000 --runs 1 --no-bench --open

What follows `--` goes to dwell-htj2k. Both rates count every pixel of every tile. The file-to-file time is the whole
process's, with its estimate and its flush to the disk. Runs alternate, and a ratio is the median over pairs of them.
"""

import argparse
import importlib
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from make_slide import SIDE, level_sizes, read_tiles, tile_count, write_slide


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    printed: bytes


def run(*command: object) -> Run:
    started = time.monotonic()
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE) as process:
        printed = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit("error: dwell-htj2k failed")
    return Run(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, printed)


def check(folder: Path, tiles: list[bytes], size: tuple[int, int]) -> None:
    """Reads the first, a middle and the last tile of lossless output with pydicom and wsidicom."""
    pixels, codecs, wsidicom = map(importlib.import_module, ["pydicom.pixels", "imagecodecs", "wsidicom"])
    across, count = math.ceil(size[0] / SIDE), tile_count(size)
    with wsidicom.WsiDicom.open(folder) as slide:
        for index in (0, count // 2, count - 1):
            expected = codecs.jpeg_decode(tiles[index % len(tiles)])
            tile = slide.read_tile(0, (index % across, index // across))
            visible = expected[: tile.height, : tile.width].tobytes()
            frame = pixels.pixel_array(folder / "slide.level-0.dcm", index=index)
            if tile.tobytes() != visible or frame.tobytes() != expected.tobytes():
                raise SystemExit(f"error: tile {index} does not have its JPEG's pixels")
    print("pydicom and wsidicom read the JPEG's pixels from the first, a middle and the last tile")


def main() -> int:
    target = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).resolve().parent.parent / "target"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tiles", type=Path, help="a folder of 256x256 JPEGs")
    parser.add_argument("--megapixels", type=float, default=300)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="where the slide and its output go, such as /dev/shm")
    parser.add_argument("--program", type=Path, default=target / "release/dwell-htj2k")
    parser.add_argument("--no-bench", action="store_true", help="only convert")
    parser.add_argument("--open", action="store_true", help="check lossless output with pydicom and wsidicom")
    parser.add_argument("--at-least", type=float, default=0, help="fail if the ratio of the rates is below this")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, options = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]

    tiles, sizes = read_tiles(args.tiles), level_sizes(args.megapixels)
    count = sum(map(tile_count, sizes))
    megapixels, repeat = count * SIDE**2 / 1e6, math.ceil(count / len(tiles))
    files: list[Run] = []
    memory: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        slide, output = Path(folder, "slide.svs"), Path(folder, "out")
        write_slide(slide, tiles, args.megapixels)
        for _ in range(args.runs):
            shutil.rmtree(output, ignore_errors=True)
            files.append(run(args.program, slide, "-o", output, *options))
            if not args.no_bench:
                bench = run(args.program, "bench", args.tiles, "--json", "--format=j2c", "--repeat", repeat, *options)
                report = json.loads(bench.printed)
                # Its processor time includes the passes that warm up.
                coded = report["megapixels"] * (repeat + report["warm_up"]) / repeat
                memory.append((report["megapixels_per_second"], coded / bench.cpu_seconds))
        written = sum(file.stat().st_size for file in output.iterdir())
        print(f"{sizes[0][0]}x{sizes[0][1]}, {slide.stat().st_size / 1e9:.2f} GB to {written / 1e9:.2f} GB")
        print(f"peak memory: {max(each.peak_bytes for each in files) / 1e6:.0f} MB")
        rates = [(megapixels / each.seconds, megapixels / each.cpu_seconds) for each in files]
        ratios = []
        for side, name in enumerate(["a second", "a second of processor time"]):
            line = f"megapixels {name}: {median(rate[side] for rate in rates):.1f} file to file"
            if memory:
                ratios.append(median(ours[side] / theirs[side] for ours, theirs in zip(rates, memory, strict=True)))
                line += f", {median(rate[side] for rate in memory):.1f} in memory, ratio {ratios[-1]:.2f}"
            print(line, flush=True)
        if args.open:
            check(output, tiles, sizes[0])
    if ratios and min(ratios) < args.at_least:
        print(f"error: a ratio is {min(ratios):.2f}, below {args.at_least}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
