#!/usr/bin/env python3
"""Runs convert.py on two local Ray nodes while it kills a converter, a worker and then a node.

    examples/ray/trial.py TILES/

Each kill comes while a slide is half written. The output must then be that of one undisturbed run, byte for byte, with
no file written twice. TILES is for tools/make_slide.py. Needs Linux with user namespaces, and iproute2.
"""

import argparse
import filecmp
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
OPTIONS = ["--qstep", "0.014"]
PATIENCE = 900
# The cluster has no network but its own loopback, sees no other process, and ends with this script.
APART = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


class Writer(NamedTuple):
    """A converter that has a partial file open, and the processes above it."""

    converter: int
    worker: int
    raylet: int
    partial: Path


def parent(process: int) -> int:
    return int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])


def writers() -> list[Writer]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "comm").read_text() == "dwell-htj2k\n":
                files, worker = [link.readlink() for link in (process / "fd").iterdir()], parent(int(process.name))
                begun = [file for file in files if file.suffix == ".partial" and file.stat().st_size > 0]
                found += [Writer(int(process.name), worker, parent(worker), file) for file in begun[:1]]
        except OSError:
            continue  # It has moved on meanwhile.
    return found


def finished(folder: Path) -> dict[Path, int]:
    """When each file was last written."""
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.dcm")}


def check(holds: bool, claim: str) -> None:
    if not holds:
        raise SystemExit(f"error: it is not so that {claim}")
    print(f"ok: {claim}", flush=True)


def confine_ray(folder: Path) -> None:
    """Even with usage statistics off, Ray reports that they are, and asks the clouds' metadata addresses where it runs.

    An empty address stops the first, and a cluster configuration in the home folder the second.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(HOME=str(folder), RAY_TMPDIR=str(folder), RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_USAGE_STATS_REPORT_URL="")
    # Despite its name, this is what keeps every node's address on the loopback.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def trial(args: argparse.Namespace, folder: Path) -> None:
    archive, expected, output = folder / "archive", folder / "expected", folder / "output"
    for number in range(args.slides):
        path = archive / f"case {number % 3}" / f"slide {number}.svs"
        path.parent.mkdir(parents=True, exist_ok=True)
        size = f"--megapixels={args.megapixels + number}"
        subprocess.run([sys.executable, ROOT / "tools/make_slide.py", args.tiles, path, size], check=True)
    subprocess.run([args.program, archive, "-o", expected, *OPTIONS], check=True, stderr=subprocess.DEVNULL)

    confine_ray(folder)
    # Ray reads its variables as it is imported.
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(num_cpus=1, include_dashboard=False, no_monitor=True)
    second = cluster.add_node(num_cpus=1)
    raylet = second.all_processes["raylet"][0].process.pid
    command = [sys.executable, str(HERE / "convert.py"), str(archive), str(output), f"--address={cluster.address}"]
    command += [f"--program={args.program}", "--cpus=1", "--shards=6", "--retries=5", "--pause=1", "--", *OPTIONS]
    driver, deadline = subprocess.Popen(command), time.monotonic() + PATIENCE

    seen: dict[Path, set[int]] = {}

    def watch() -> None:
        if time.monotonic() > deadline:
            raise SystemExit(f"error: the trial has taken {PATIENCE} s")
        time.sleep(0.02)
        for path, moment in finished(output).items():
            seen.setdefault(path, set()).add(moment)

    kills: dict[str, Callable[[Writer], None]] = {
        "converter": lambda writer: os.kill(writer.converter, signal.SIGKILL),
        "worker": lambda writer: os.kill(writer.worker, signal.SIGKILL),
        "node": lambda _: cluster.remove_node(second, allow_graceful=False),
    }
    struck: set[int] = set()
    for victim, kill in kills.items():
        while not (caught := [w for w in writers() if w.raylet == raylet and w.converter not in struck]):
            if driver.poll() is not None:
                raise SystemExit(f"error: the run ended before a {victim} was killed\nhelp: give more --slides")
            watch()
        # Stopped, it cannot finish its slide before the kill arrives.
        os.kill(caught[0].converter, signal.SIGSTOP)
        struck.add(caught[0].converter)
        kill(caught[0])
        print(f"killed a {victim} that was writing {caught[0].partial.relative_to(output)}", flush=True)
    while driver.poll() is None:
        watch()
    watch()

    made, wanted = (sorted(p.relative_to(root) for p in root.rglob("*") if p.is_file()) for root in (output, expected))
    check(driver.returncode == 0, "the run succeeded")
    check(made == wanted and len(made) >= args.slides, f"there are the {len(wanted)} files of one run, and no others")
    check(all(filecmp.cmp(output / name, expected / name, shallow=False) for name in made), "each has the same bytes")
    check(all(len(moments) == 1 for moments in seen.values()), "none was written again once it had its name")

    before = finished(output)
    (archive / "cut.svs").write_bytes(path.read_bytes()[:100_000])
    again = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=PATIENCE)
    named = "cut.svs: the file is cut short" in again.stderr and "5 of 6 shards are complete" in again.stdout
    check(again.returncode == 1 and named, "a second run names a damaged slide, and fails its shard alone")
    check(finished(output) == before, "it left the finished slides as they were")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tiles", type=Path)
    parser.add_argument("--slides", type=int, default=12)
    parser.add_argument("--megapixels", type=float, default=30, help="of the smallest slide")
    parser.add_argument("--program", type=Path, default=ROOT / "target/release/dwell-htj2k")
    parser.add_argument("--apart", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.apart:
        os.execvp(APART[0], [*APART, sys.executable, *sys.argv, "--apart"])
    args.program = args.program.absolute()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        trial(args, Path(folder).resolve())


if __name__ == "__main__":
    main()
