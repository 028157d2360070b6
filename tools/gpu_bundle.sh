#!/usr/bin/env bash
# Builds both programs, the libraries' benchmarks, and every test program that has a GPU test, into FOLDER. Copy that
# to a machine with a GPU, which needs no Rust, and run FOLDER/tools/gpu_check.sh there. The images in DWELL_TEST_DATA
# go along.
set -euo pipefail

folder=$(realpath --canonicalize-missing "${1:?usage: gpu_bundle.sh FOLDER}")
images=$(realpath "${DWELL_TEST_DATA:?it must name the folder that has images/}/images")
cd "$(dirname "$0")/.."
mkdir --parents "$folder"/{bin,tests,data}
cargo build --locked --release --bins --tests --example overheads --example ring \
    --message-format json-render-diagnostics | python3 -c '
import json, pathlib, subprocess, sys
for built in (message for message in map(json.loads, sys.stdin) if message.get("executable")):
    program, name = built["executable"], built["target"]["name"]
    if not built["profile"]["test"]:
        place = "bin"
    elif ": test" in subprocess.check_output([program, "--list", "--ignored", "gpu", "portable::"], text=True):
        place = "tests"
    else:
        continue
    subprocess.run(["strip", "-o", pathlib.Path(sys.argv[1], place, name), program], check=True)
' "$folder"
cp --recursive tools "$folder"
cp --recursive --no-preserve mode "$images" "$folder/data"
