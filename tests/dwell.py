"""Runs the program under test: DWELL_BIN, on DWELL_DEVICE."""

import contextlib
import json
import os
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("DWELL_BIN", ROOT / "target/release/dwell")
DEVICE = os.environ.get("DWELL_DEVICE", "cpu")


def rounds_to_int8() -> bool:
    """Whether quantised weights meet activations of 8 bits: on the CPU, and in a GeForce card's GEMMs."""
    if DEVICE == "cpu":
        return True
    doctor = subprocess.run([BINARY, "doctor"], capture_output=True, encoding="utf-8", timeout=900).stdout
    return bool(re.search(r"sm_(8[6-9]|12\d), \d+ SMs", doctor))


def call(command: str, model: str | Path, *arguments: object) -> str:
    """The standard output of a command that must succeed."""
    line = [str(word) for word in (BINARY, *command.split(), "-m", model, "--device", DEVICE, *arguments)]
    done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def continuation(model: str | Path, prompt: str, steps: int, *options: object) -> dict[str, Any]:
    """What `dwell run --json` reports, with the 8 likeliest tokens of each step."""
    return json.loads(call("run", model, "--json", "--logprobs", 8, "-n", steps, *options, "--", prompt))


def greedy(model: str | Path, prompt: str, steps: int, *options: object) -> dict[str, Any]:
    return continuation(model, prompt, steps, "--temp", 0, *options)


@contextlib.contextmanager
def server(log: Path, *arguments: object) -> Iterator[tuple[str, subprocess.Popen]]:
    """The URL and the process of a ready server, on a free port. It must exit with status 0 when it is told to."""
    line = [str(word) for word in (BINARY, "serve", "--device", DEVICE, "--port", 0, *arguments)]
    with log.open("w") as stderr, subprocess.Popen(line, stderr=stderr) as process:
        try:
            deadline = time.monotonic() + 600
            while "ready: " not in log.read_text():
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline
                time.sleep(0.01)
            yield re.findall(r"listening on (\S+)", log.read_text())[0], process
            process.terminate()
            assert process.wait(600) == 0
        finally:
            process.kill()


@contextlib.contextmanager
def serve(log: Path, *arguments: object) -> Iterator[str]:
    with server(log, *arguments) as (url, _):
        yield url
