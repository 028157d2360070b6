#!/usr/bin/env python3
"""Measure embeddings on the CPU, in `dwell serve` and in sentence-transformers, side by side.

The two take turns, so that a change in the machine's speed falls on both. Each has loaded its model and warmed up
before it is timed. Both tokenise, and Dwell also speaks HTTP. Linux only; needs sentence-transformers.

    compare_embeddings.py text.txt [--model NAME] [--threads N]
"""

import argparse
import base64
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

Vectors = NDArray[np.float32]
# A name, the words of a text, the number of texts, and how many go in one call.
CASES = [("queries, one at a time", 8, 200, 1), ("sentences", 20, 512, 512), ("passages", 150, 96, 96)]


def cpu_seconds(process: int) -> float:
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def ask(url: str, texts: list[str]) -> Vectors:
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    with urllib.request.urlopen(f"{url}/v1/embeddings", body) as answer:
        items = json.load(answer)["data"]
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])


def texts_of(words: list[str], length: int, count: int) -> list[str]:
    """From half of `length` words to all of it."""
    random = np.random.default_rng(1)
    starts, lengths = random.integers(len(words) - length, size=count), random.integers(length // 2, length + 1, count)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def compare(programs: dict[str, tuple[int, Callable[[list[str]], Vectors]]], words: list[str], runs: int) -> None:
    print("| texts per second | " + " | ".join(f"{name}, by the clock | by CPU time" for name in programs) + " |")
    for case, length, count, batch in CASES:
        texts = texts_of(words, length, count)
        ours, theirs = (embed(texts[:batch]) for _, embed in programs.values())
        assert np.allclose(ours, theirs, atol=0.005), "the two give other embeddings"
        rates: dict[str, list[tuple[float, float]]] = {name: [] for name in programs}
        for _ in range(runs):
            for name, (process, embed) in programs.items():
                began, used = time.perf_counter(), cpu_seconds(process)
                for first in range(0, count, batch):
                    embed(texts[first : first + batch])
                rates[name].append((count / (time.perf_counter() - began), count / (cpu_seconds(process) - used)))
        medians = [statistics.median(kind) for pairs in rates.values() for kind in zip(*pairs, strict=True)]
        print(f"| {case} | " + " | ".join(f"{median:.0f}" for median in medians) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="the texts are pieces of this file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--dwell", default=os.environ.get("DWELL_BIN", "target/release/dwell"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)
    torch.set_num_threads(args.threads)
    peer = SentenceTransformer(args.model, device="cpu")
    line = [args.dwell, "serve", args.model, "--device", "cpu", "--threads", str(args.threads), "--port", "0"]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(line, stderr=file) as server:
        try:
            while "ready: " not in (log := Path(file.name).read_text()):
                assert server.poll() is None, log
                time.sleep(0.1)
            ours = partial(ask, re.findall(r"listening on (\S+)", log)[0])
            programs = {"Dwell": (server.pid, ours), "sentence-transformers": (os.getpid(), peer.encode)}
            compare(programs, args.text.read_text(encoding="utf-8").split(), args.runs)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
