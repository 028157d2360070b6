#!/usr/bin/env python3
"""Check nginx.conf with two replicas on the loopback: conversations keep their caches, and a drain loses no request.

    trial.py MODEL [--dwell PROGRAM] [--nginx PROGRAM]

Any model with a chat template will do, however small. Needs the standard library only.
"""

import argparse
import collections
import contextlib
import grp
import http.client
import itertools
import json
import os
import pwd
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

CONVERSATIONS = 16
TOKENS = 8
SYSTEM = "You are terse."


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(*command: object) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([str(word) for word in command], stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "it took too long"
        time.sleep(0.05)


def get(port: int, path: str) -> str:
    """The page, or nothing if it cannot be had."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection, contextlib.suppress(OSError):
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.read().decode() if answer.status == 200 else ""
    return ""


def metric(port: int, name: str) -> float:
    return sum(
        float(line.split()[1]) for line in get(port, "/metrics").splitlines() if line.startswith(f"dwell_{name} ")
    )


def turn(port: int, number: int, turns: int) -> dict[str, Any]:
    """Sends a turn of a conversation, in one of the shapes that clients use, and gives its usage."""
    texts = [f"Conversation {number}: " + f'tell me "about" {number}. ' * 30, *["Yes.", "Go on."] * turns]
    messages: list[dict[str, Any]] = [{"role": "system", "content": SYSTEM}]
    for role, text in zip(itertools.cycle(["user", "assistant"]), texts):
        shapes: list[dict[str, Any]] = [{"role": role, "content": text}, {"content": text, "role": role}]
        shapes.append({"role": role, "content": [{"type": "text", "text": text}]})
        messages.append(shapes[number % 3])
    request = {"messages": messages, "max_tokens": TOKENS, "stream": True, "stream_options": {"include_usage": True}}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        answer = connection.getresponse()
        events = [line[6:] for line in answer.read().decode().split("\n") if line.startswith("data: ")]
    assert answer.status == 200, answer.status
    assert events[-1] == "[DONE]", events[-1]
    usage: dict[str, Any] = json.loads(events[-2])["usage"]
    return usage


def check_affinity(port: int, replicas: list[int]) -> None:
    with ThreadPoolExecutor(4) as pool:
        first = list(pool.map(lambda number: turn(port, number, 0), range(CONVERSATIONS)))
        # In another order, so that taking replicas by turns cannot pass.
        numbers = sorted(range(CONVERSATIONS), key=lambda number: number % 2)
        second = dict(zip(numbers, pool.map(lambda number: turn(port, number, 1), numbers), strict=True))
    shares = [second[n]["prompt_tokens_details"]["cached_tokens"] / first[n]["prompt_tokens"] for n in numbers]
    print(f"second turns found at least {min(shares):.0%} of the first in a cache")
    assert min(shares) > 0.9
    assert all(metric(replica, "generated_tokens_total") > 0 for replica in replicas), "one replica did everything"


def check_drain(port: int, victim: subprocess.Popen[bytes], its_port: int, log: Path) -> None:
    stop, earlier = threading.Event(), len(log.read_text().splitlines())

    def chat(number: int) -> int:
        count = 0
        while not stop.is_set():
            count += bool(turn(port, number, count % 3))
        return count

    def answered() -> list[str]:
        return log.read_text().splitlines()[earlier:]

    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        chats = [pool.submit(chat, number) for number in range(CONVERSATIONS)]
        try:
            wait_until(lambda: len(answered()) > 100 and metric(its_port, "requests_running") > 0)
            victim.terminate()
            assert victim.wait(600) == 0
            until = len(answered()) + 100
            wait_until(lambda: len(answered()) > until)
        finally:
            stop.set()
        total = sum(chat.result() for chat in chats)
    statuses = collections.Counter(line.split()[3] for line in answered())
    retried = sum("," in line for line in answered())
    print(f"{total} requests during the drain, all whole; {retried} were passed on; statuses: {dict(statuses)}")
    assert set(statuses) == {"200"}
    assert retried > 0


def main() -> None:
    here = Path(__file__).resolve().parent
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--dwell", default=here.parent.parent / "target/release/dwell")
    parser.add_argument("--nginx", default="nginx")
    args = parser.parse_args()

    ports = free_ports(3)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        text = (here / "nginx.conf").read_text()
        for index, port in enumerate(ports):
            text = text.replace(f"127.0.0.1:{8080 + index}", f"127.0.0.1:{port}")
        (Path(folder) / "nginx.conf").write_text(text)
        serve = [args.dwell, "serve", "-m", args.model, "--device", "cpu", "--threads", 1, "--ctx", 4096, "--port"]
        replicas = [stack.enter_context(running(*serve, port)) for port in ports[1:]]
        wait_until(lambda: any(one.poll() for one in replicas) or all(get(port, "/health") for port in ports[1:]))
        assert not any(one.poll() for one in replicas), "`dwell serve` failed with this model"
        nginx = [args.nginx, "-p", folder, "-e", "stderr", "-c", f"{folder}/nginx.conf"]
        if os.geteuid() == 0:
            # Builds differ in the group that they give root's workers, and not every system has it.
            nginx += ["-g", f"user nobody {grp.getgrgid(pwd.getpwnam('nobody').pw_gid).gr_name};"]
        subprocess.run([*nginx, "-q", "-t"], check=True)
        stack.enter_context(running(*nginx))
        wait_until(lambda: bool(get(ports[0], "/health")))
        check_affinity(ports[0], ports[1:])
        check_drain(ports[0], replicas[0], ports[1], Path(folder) / "access.log")


if __name__ == "__main__":
    main()
