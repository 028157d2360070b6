"""A server meets real failures of a GPU: a barrier that misses its deadline under a watchdog, and a trap."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dwell

pytestmark = pytest.mark.skipif(dwell.DEVICE == "cpu", reason="needs a GPU")


@contextlib.contextmanager
def faulty_server(
    folder: Path, monkeypatch: pytest.MonkeyPatch, *options: object
) -> Iterator[tuple[str, subprocess.Popen]]:
    model, library = folder / "m.gguf", folder / "faulty_gpu.so"
    synth = [sys.executable, dwell.ROOT / "tools/synth_gguf.py", "granite-3.1-1b-a400m", model, "--layers", "8"]
    subprocess.run(synth, check=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("faulty_gpu.c")], check=True)
    os.mkfifo(folder / "trap")
    monkeypatch.setenv("TRAP_FIFO", str(folder / "trap"))
    monkeypatch.setenv("LD_PRELOAD", str(library))
    with dwell.server(folder / "log", "-m", model, "--parallel", 1, "--speculate", "off", *options) as started:
        yield started
    print((folder / "log").read_text())


def fetch(url: str, body: dict | None = None) -> tuple[int, str]:
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def complete(url: str, tokens: int) -> tuple[int, str]:
    body = {"prompt": "abc", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    status, text = fetch(f"{url}/v1/completions", body)
    return status, json.loads(text)["choices"][0]["text"] if status == 200 else text


def wait_for_metric(url: str, line: str) -> None:
    deadline = time.monotonic() + 60
    while f"\n{line}\n" not in (metrics := fetch(f"{url}/metrics")[1]):
        assert time.monotonic() < deadline, metrics
        time.sleep(0.005)


def test_a_missed_barrier_fails_only_the_request_in_flight(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    options = ["--executor", "megakernel", "--expert-cache", "20MiB", "--deterministic", "--threads", 2]
    with faulty_server(tmp_path, monkeypatch, *options) as (url, server), ThreadPoolExecutor() as pool:
        before = complete(url, 20)
        running = pool.submit(complete, url, 30_000)
        wait_for_metric(url, "dwell_requests_running 1")
        queued = pool.submit(complete, url, 20)
        wait_for_metric(url, "dwell_requests_queued 1")
        # The megakernel waits at a barrier for experts that a stopped host does not send, unless between two steps.
        while not running.done() and "after a failure" not in (tmp_path / "log").read_text():
            server.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            server.send_signal(signal.SIGCONT)
            time.sleep(0.2)
        print(running.result())
        assert running.result()[0] == 500
        assert before[0] == 200
        assert queued.result() == before
        assert fetch(f"{url}/health")[0] == 200
        wait_for_metric(url, "dwell_reloads_total 1")


def test_a_context_that_cannot_be_used_again_gives_503(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    with faulty_server(tmp_path, monkeypatch, "--executor", "batch") as (url, _), ThreadPoolExecutor() as pool:
        running = pool.submit(complete, url, 30_000)
        wait_for_metric(url, "dwell_requests_running 1")
        (tmp_path / "trap").write_text("")
        assert running.result()[0] == 500
        # This one may arrive during the reload, and wait for it.
        complete(url, 20)
        status, message = complete(url, 20)
        print(running.result(), status, message)
        assert status == 503
        assert "could not be loaded again" in message
        assert fetch(f"{url}/health")[0] == 503
