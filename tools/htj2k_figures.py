#!/usr/bin/env python3
"""Measures the figures of htj2k.md and slides.md in docs/reference, and prints each PART as it stands there.

    tools/htj2k_figures.py IMAGES start rates latency slides --devices cuda cpu --folder /dev/shm
    tools/htj2k_figures.py IMAGES costs memory slides-on-disk

IMAGES has tiles/ and jpeg/. `latency` and `memory` need Pillow; `costs` needs imagecodecs, and `slides-on-disk`
pydicom and wsidicom too. Those run in processes of their own, as a child's peak memory counts its parent's.
"""

import argparse
import importlib
import itertools
import json
import math
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from make_slide import SIDE, level_sizes, read_tiles, tile_count, write_slide

T = TypeVar("T")
LOSSY, LOSSLESS = "--qstep 0.014", ""


@dataclass
class Run:
    seconds: float
    peak_megabytes: float
    printed: bytes


def apart(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(*headings: object) -> None:
    row(*headings)
    row(*["---"] * len(headings))


def named(route: str) -> str:
    return f"`{route}`" if route else "lossless"


def figure(value: float) -> str:
    """With three significant digits."""
    return f"{float(f'{value:.3g}'):,g}"


def write_picture(path: Path, photo: Path, size: tuple[int, int], sampling: str) -> None:
    """Repeats the photograph to fill a baseline JPEG of quality 85."""
    images = importlib.import_module("PIL.Image")
    part, picture = images.open(photo).convert("RGB"), images.new("RGB", size)
    for corner in itertools.product(range(0, size[0], part.width), range(0, size[1], part.height)):
        picture.paste(part, corner)
    picture.save(path, quality=85, subsampling=sampling)


def psnr(jpegs: list[Path], folder: Path) -> float:
    """Over all the samples of the codestreams in `folder`, as OpenJPEG decodes them."""
    codecs, squares, count = importlib.import_module("imagecodecs"), 0, 0
    for jpeg in jpegs:
        decoded = codecs.jpeg2k_decode((folder / f"{jpeg.stem}.j2c").read_bytes())
        errors = decoded.astype("int64") - codecs.jpeg_decode(jpeg.read_bytes())
        squares, count = squares + int((errors**2).sum()), count + errors.size
    return 10 * math.log10(255**2 * count / squares) if squares else math.inf


def read_back(folder: Path, tiles: list[bytes], size: tuple[int, int]) -> None:
    """Reads the first, a middle and the last tile of a lossless series with pydicom and wsidicom."""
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


class Figures:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.output = args, folder, folder / "out"
        self.tiles, self.photo = args.images / "tiles", args.images / "jpeg/flower_420.jpg"

    def run(self, *words: object) -> Run:
        command = [str(word) for word in (self.args.program, *words)]
        environment = os.environ | {"DWELL_CACHE": str(self.folder / "cache")}
        with tempfile.TemporaryFile() as errors:
            started = time.monotonic()
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment) as process:
                printed = process.stdout.read() if process.stdout else b""
                _, status, usage = os.wait4(process.pid, 0)
            seconds = time.monotonic() - started
            errors.seek(0)
            if status != 0:
                raise SystemExit(f"error: {' '.join(command)} failed\n{errors.read().decode(errors='replace')}")
        return Run(seconds, usage.ru_maxrss * 1024 / 1e6, printed)

    def convert(self, source: Path, options: str) -> Run:
        shutil.rmtree(self.output, ignore_errors=True)
        return self.run(source, "-o", f"{self.output}/", *options.split())

    def bench(self, source: Path, route: str, device: str, repeat: int = 1) -> dict[str, Any]:
        options = [*route.split(), f"--device={device}", f"--repeat={math.ceil(repeat * self.args.scale)}"]
        report: dict[str, Any] = json.loads(self.run("bench", source, "--json", *options).printed)
        if report["device"].removesuffix(":0") != device:
            raise SystemExit(f"error: {source} was to run on {device}, but ran on {report['device']}")
        return report

    def median_of(self, key: str, source: Path, route: str, device: str, repeat: int = 1) -> float:
        return median(float(self.bench(source, route, device, repeat)[key]) for _ in range(self.args.runs))

    def written(self) -> int:
        return sum(file.stat().st_size for file in self.output.iterdir())

    def picture(self, width: int, height: int, sampling: str) -> Path:
        path, size = self.folder / "picture.jpg", [round(side * self.args.scale**0.5) for side in (width, height)]
        apart(write_picture, path, self.photo, tuple(size), sampling)
        return path

    def slide(self, gigapixels: int) -> tuple[Path, list[tuple[int, int]]]:
        """Its file, and the sizes of its levels."""
        path, megapixels = self.folder / "slide.svs", 1000 * gigapixels * self.args.scale
        apart(write_slide, path, read_tiles(self.tiles), megapixels)
        return path, level_sizes(megapixels)

    def costs(self) -> None:
        """htj2k.md, What it costs and Quality"""

        def cost(source: Path, route: str) -> str:
            self.convert(source, f"{route} --format j2c")
            jpegs = sorted(source.glob("*.jpg")) if source.is_dir() else [source]
            ratio = self.written() / sum(jpeg.stat().st_size for jpeg in jpegs)
            if route == "--keep-planes":
                return f"{ratio:.2f}"
            reached = apart(psnr, jpegs, self.output)
            return f"{ratio:.2f}, " + ("exact" if reached == math.inf else f"{reached:.1f} dB")

        table("route", "tiles", "photograph")
        for route in [LOSSLESS, "--keep-planes", "--qstep 0.01", LOSSY, "--qstep 0.02", "--psnr 50"]:
            row(named(route), cost(self.tiles, route), cost(self.photo, route))
        print("\nThe finest --qstep:", " and ".join(cost(each, "--qstep 0.00001") for each in (self.tiles, self.photo)))
        searched, stepped = (self.median_of("seconds", self.tiles, route, "cpu") for route in ("--psnr 43", LOSSY))
        print(f"On the tiles, --psnr takes {searched / stepped:.1f} times as long as --qstep")

    def start(self) -> None:
        """htj2k.md, On a GPU"""
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        tile = min(self.tiles.glob("*.jpg"))
        words = [tile, "-fo", self.folder / "tile.jph", "--device", self.args.devices[0]]
        first, *later = (self.run(*words).seconds for _ in range(1 + self.args.runs))
        print(f"One tile, start to end: {median(later):.2f} s, and {first - median(later):.1f} s more the first time")

    def rates(self) -> None:
        """htj2k.md, An H100 and 16 cores: megapixels a second"""
        table("input", "route", *self.args.devices)
        for name, source, route, repeats in [
            ("tiles", self.tiles, LOSSY, {"gpu": 64, "cpu": 16}),
            ("tiles", self.tiles, LOSSLESS, {"gpu": 64, "cpu": 16}),
            ("tiles", self.tiles, "--psnr 43", {"gpu": 64, "cpu": 4}),
            ("tiles", self.tiles, "--ratio 1", {"gpu": 64, "cpu": 4}),
            ("the photograph", self.photo, LOSSY, {"gpu": 128, "cpu": 32}),
            ("the same, progressive", self.photo.with_stem("flower_420_progr"), LOSSY, {"gpu": 64, "cpu": 32}),
        ]:
            rates = (
                self.median_of("megapixels_per_second", source, route, on, repeats["cpu" if on == "cpu" else "gpu"])
                for on in self.args.devices
            )
            row(name, named(route), *map(figure, rates))

    def latency(self) -> None:
        """htj2k.md, An H100 and 16 cores: milliseconds for one picture"""
        table("megapixels", *self.args.devices)
        for side in [2000, 4000, 8000]:
            path = self.picture(side, side, "4:2:0")
            times = (1000 * self.median_of("seconds", path, LOSSY, device) for device in self.args.devices)
            row(figure(side**2 * self.args.scale / 1e6), *map(figure, times))

    def memory(self) -> None:
        """htj2k.md, Memory"""
        table("route", "input", "output", "peak")
        path = self.picture(16384, 12288, "4:4:4")
        for route in [LOSSLESS, LOSSY]:
            peak = self.convert(path, f"{route} --threads 2 --device cpu").peak_megabytes
            row(named(route), *(f"{size:.0f} MB" for size in (path.stat().st_size / 1e6, self.written() / 1e6, peak)))

    def slides(self) -> None:
        """slides.md, Speed and memory: in a RAM disk"""
        table("gigapixels in level 0", "route", "device", "megapixels/s", "peak memory")
        for gigapixels, devices in [(1, self.args.devices), (10, self.args.devices[:1])]:
            path, sizes = self.slide(gigapixels)
            megapixels = sum(map(tile_count, sizes)) * SIDE**2 / 1e6
            for route, device in itertools.product([LOSSY, LOSSLESS], devices):
                runs = [self.convert(path, f"{route} --device {device}") for _ in range(self.args.runs if route else 1)]
                rate, peak = megapixels / median(run.seconds for run in runs), max(run.peak_megabytes for run in runs)
                row(figure(gigapixels * self.args.scale), named(route), device, figure(rate), f"{peak:.0f} MB")

    def slides_on_disk(self) -> None:
        """slides.md, Speed and memory: on two threads"""
        table("gigapixels in level 0", "source", "lossless DICOM", "peak memory")
        for gigapixels in [1, 4]:
            path, sizes = self.slide(gigapixels)
            peak = self.convert(path, "--threads 2 --device cpu").peak_megabytes
            apart(read_back, self.output, read_tiles(self.tiles), sizes[0])
            files = (f"{size / 1e9:.2f} GB" for size in (path.stat().st_size, self.written()))
            row(figure(gigapixels * self.args.scale), *files, f"{peak:.0f} MB")
        print("\npydicom and wsidicom read the JPEG's pixels from the first, a middle and the last tile of each")


def main() -> None:
    target = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).resolve().parent.parent / "target"))
    program = os.environ.get("DWELL_HTJ2K_BIN", target / "release/dwell-htj2k")
    parts = ["costs", "start", "rates", "latency", "memory", "slides", "slides-on-disk"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    devices = ["cuda", "vulkan", "metal", "cpu"]
    parser.add_argument("--devices", nargs="+", choices=devices, default=["cpu"], help="the fastest first")
    parser.add_argument("--runs", type=int, default=3, help="for each median")
    parser.add_argument("--scale", type=float, default=1, help="of pixels and repeats: 0.01 makes a quick trial")
    parser.add_argument("--folder", type=Path, help="for the files: 18 GB with `slides`, 8 GB with `slides-on-disk`")
    parser.add_argument("--program", type=Path, default=program)
    args, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for name in args.parts:
            part = getattr(Figures(args, Path(folder)), name.replace("-", "_"))
            print(f"\n## {part.__doc__} (from {time.monotonic() - started:.0f} s)\n", flush=True)
            part()


if __name__ == "__main__":
    main()
