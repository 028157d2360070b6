#!/usr/bin/env bash
# Measures the figures of docs/reference/offloading.md with the program DWELL, or only the STEPs named: speed or tiers. The
# random-weight model, 19 GB, is made in FOLDER unless it is there; a RAM disk suits. `tiers` also copies it for a while to
# DISK, by default /var/tmp, which must be on a real disk. It needs nvcc, for the machine's own limits.
set -euo pipefail

dwell=${1:?usage: offload_figures.sh DWELL FOLDER [STEP...]}
folder=${2:?usage: offload_figures.sh DWELL FOLDER [STEP...]}
steps=("${@:3}")
[ $# -gt 2 ] || steps=(speed tiers)
tools=$(dirname "$0")
model=$folder/qwen3-30b-a3b.gguf
ceilings=$(mktemp)
nvcc -O3 -arch=native -Xcompiler -march=native "$tools/gpu_ceilings.cu" -o "$ceilings" &
[ -e "$model" ] || python3 "$tools/synth_gguf.py" qwen3-30b-a3b "$model"
wait $!

echo "== the machine"
limits=$("$ceilings")
grep -E 'pinned|CPU' <<<"$limits"
rm "$ceilings"

# Runs a command, and then prints the most memory that it held on the host and on the card.
watched() {
    nvidia-smi --id 0 --query-gpu=memory.used --format=csv,noheader --loop-ms 100 >"$folder/memory" &
    python3 -c '
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print("host:", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10, "MiB")' "$@"
    kill $!
    echo "card: $(sort --numeric-sort "$folder/memory" | tail -n 1)"
    rm "$folder/memory"
}

bench=("$dwell" bench --device cuda --runs 3 --model "$model")
predict() {
    "$dwell" plan --device cuda --model "$model" "$@" | tail -n 3
}

step_speed() {
    echo "== a third of the experts"
    watched "${bench[@]}" --expert-cache 5600MiB -p 128,4096 -n 128
    predict --expert-cache 5600MiB
    for options in "--executor batch" --deterministic "--pin-budget 0" "--sequences 32 -n 16"; do
        echo "== the same, $options"
        # shellcheck disable=SC2086
        "${bench[@]}" --expert-cache 5600MiB -p 0 $options
    done

    for size in 12GiB 6GiB; do
        echo "== --gpu-memory $size"
        watched "${bench[@]}" --gpu-memory $size -p 0 -n 64 -d 0,32000
        predict --gpu-memory $size
    done
}

# Prints a run beside its plan, and leaves its speeds in `prefill` and `decode`.
measure() {
    local file=$1 tests=$2
    shift 2
    local options=(--device cuda --model "$file" --expert-cache 5600MiB --json "$@") speeds
    # shellcheck disable=SC2086
    speeds=$({ "$dwell" plan "${options[@]}" && "$dwell" bench "${options[@]}" $tests; } | python3 -c '
import json, sys
plan, *tests = map(json.loads, sys.stdin)
for test in tests:
    counts = {name: count for name, count in test["experts"].items() if name != "residency"}
    print(test["test"], [round(speed, 1) for speed in test["samples"]], counts, file=sys.stderr)
print("plan:", {name: rate for name, rate in plan.items() if name.endswith("_per_second")}, file=sys.stderr)
print("plan over decode: %.2f" % (plan["tokens_per_second"] / tests[-1]["tokens_per_second"]), file=sys.stderr)
print(tests[0]["tokens_per_second"], tests[-1]["tokens_per_second"])')
    read -r prefill decode <<<"$speeds"
}

ratio() {
    python3 -c 'import sys; print("%s: %.2f" % (sys.argv[1], float(sys.argv[2]) / float(sys.argv[3])))' "$@"
}

# Each run starts with a prompt, which needs nearly every expert, so the host's cache is full when decoding is timed.
step_tiers() {
    local prefill decode in_memory rate
    echo "== all experts in memory"
    measure "$model" "--runs 3 -p 128 -n 128"
    in_memory=$decode
    ratio "prefill of 128, over U" "$prefill" "$(awk '/^upload, pinned  / { print $3 }' <<<"$limits")"
    for size in 15GiB 12GiB; do
        echo "== --host-memory $size"
        measure "$model" "--runs 3 -p 128 -n 128" --host-memory $size
        ratio "decode, over that with all experts in memory" "$decode" "$in_memory"
    done

    echo "== --host-memory 8GiB, from the disk"
    copy=$(mktemp --tmpdir="${DISK:-/var/tmp}" --suffix .gguf)
    trap 'rm "$copy"' EXIT
    # Written past the page cache, which thus starts cold.
    dd if="$model" of="$copy" bs=64M oflag=direct conv=fdatasync status=none
    rate=$(LC_ALL=C dd if="$copy" of=/dev/null bs=16M skip=256 count=256 iflag=direct 2>&1 |
        awk '/copied/ { print $1 / $(NF - 3) / 1e9 }')
    echo "dd reads $rate GB/s"
    measure "$copy" "--runs 2 -p 0 -d 256 -n 32" --host-memory 8GiB
    ratio "decode, over the limit of that rate and 0.19 GB a token" "$decode" "$(awk "BEGIN { print $rate / 0.19 }")"
    ! command -v fincore >/dev/null || fincore "$copy"
}

for step in "${steps[@]}"; do
    "step_$step"
done
