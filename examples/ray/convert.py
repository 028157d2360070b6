#!/usr/bin/env python3
"""Converts an archive of slides on a Ray cluster, with a task for each of dwell-htj2k's shards.

    examples/ray/convert.py /shared/archive /shared/converted --cpus 16 --gpus 1 -- --qstep 0.014

Every node needs the program, util-linux's setpriv, and both folders at these paths. What follows `--` goes to the
program. It skips what is finished, so a retry, or a second run of this script, does only what is left.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import ray

USAGE_ERROR = 2
# What begins each line of standard error that is more than progress.
LABELS = ("error:", "warning:", "note:", "help:", "setpriv:")


class ShardFailed(Exception):
    """Worth another try: the cause may have been the node, its disk or its GPU."""


def convert_shard(command: list[str], pause: float) -> tuple[str, str]:
    """Returns the program's closing line and its warnings. Printed here, Ray would merge those of different slides."""
    # Left alive by a killed worker, the program would go on holding the lock that the retry needs.
    line = ["setpriv", "--pdeathsig", "KILL", *command]
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    remarks = "".join(f"{line}\n" for line in done.stderr.splitlines() if line.startswith(LABELS))
    if done.returncode == 0:
        return done.stdout.strip(), remarks
    message = f"the program ended with status {done.returncode}\n{remarks}".strip()
    if done.returncode == USAGE_ERROR:
        raise ValueError(message)
    # Ray retries at once, which is too soon for a file server to come back.
    time.sleep(pause)
    raise ShardFailed(message)


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--address", default="auto", help="of the cluster (default: the one that is running)")
    parser.add_argument("--shards", type=int, help="tasks in all (default: 8 for each that can run at once)")
    parser.add_argument("--cpus", type=int, default=4, help="threads for each task (default: 4)")
    parser.add_argument("--gpus", type=float, default=0, help="1 for each task, or a share of one (default: none)")
    parser.add_argument("--retries", type=int, default=3, help="for each task (default: 3)")
    parser.add_argument("--pause", type=float, default=10, help="seconds after a failure (default: 10)")
    parser.add_argument("--program", default="dwell-htj2k")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, options = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if args.cpus < 1 or (args.shards is not None and args.shards < 1):
        parser.error("--cpus and --shards must be at least 1")
    if {"-f", "--force"} & set(options):
        parser.error("with --force, every retry would begin its shard again; convert into an empty folder instead")
    return args, options


def main() -> int:
    args, options = parse_arguments()
    ray.init(address=args.address)
    shards = args.shards or 8 * max(1, int(ray.cluster_resources().get("CPU", 0)) // args.cpus)
    command = [args.program, str(args.archive.absolute()), "-o", f"{args.output.absolute()}{os.sep}", *options]
    command += ["--threads", str(args.cpus), "--device", "cuda" if args.gpus else "cpu"]
    # A lost worker or node counts against the same retries.
    task = ray.remote(convert_shard).options(
        num_cpus=args.cpus, num_gpus=args.gpus, max_retries=args.retries, retry_exceptions=[ShardFailed]
    )
    pending = {task.remote([*command, f"--shard={index}/{shards}"], args.pause): index for index in range(shards)}

    failed = 0
    while pending:
        (finished,), _ = ray.wait(list(pending))
        index = pending.pop(finished)
        try:
            result, remarks = ray.get(finished)
            print(remarks, end="", file=sys.stderr)
            print(f"shard {index}: {result}", flush=True)
        except ray.exceptions.RayError as error:
            failed += 1
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
            print(f"error: shard {index}: {cause}", file=sys.stderr, flush=True)
    print(f"{shards - failed} of {shards} shards are complete")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
