#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks of a folder that gpu_bundle.sh made, or only the STEPs named: tests, portable,
# models, offloading, tiers, runtime or htj2k. TESTS narrows the first to the test programs and names in it, such as
# "runtime engine:gpu". Random-weight models, up to 80 GB, are made in MODELS, by default on a RAM disk.
set -euo pipefail
cd "$(dirname "$0")/.."

export DWELL_BIN=$PWD/bin/dwell DWELL_HTJ2K_BIN=$PWD/bin/dwell-htj2k DWELL_TEST_DATA=$PWD/data
models=${MODELS:-/dev/shm/dwell-models}
mkdir --parents "$models"

step_tests() {
    if [ -z "${DWELL_SHARP_MODELS+set}" ]; then
        local paths=()
        for shape in qwen3-30b-a3b:4 llama-3.2-1b:4 qwen3.5-35b-a3b:4 gpt-oss-20b:2 glm-4.7-flash:2 nemotron-3-30b-a3b:7 \
            inkling-2-mini:4 deepseek-v4-flash:4 glm-5.3-flash:4; do
            paths+=("$models/sharp-${shape%:*}.gguf")
            [ -e "${paths[-1]}" ] || python3 tools/synth_gguf.py "${shape%:*}" "${paths[-1]}" --layers "${shape#*:}" --sharp
        done
        DWELL_SHARP_MODELS=$(IFS=: && echo "${paths[*]}")
    fi
    local failed=0
    for tests in ${TESTS:-$(ls tests)}; do
        [[ $tests == *:* ]] || tests+=:gpu
        DWELL_SHARP_MODELS=$DWELL_SHARP_MODELS "tests/${tests%%:*}" --ignored "${tests#*:}" || failed=1
    done
    return $failed
}

# The same GPU through Vulkan: as it is, and then as each of two lesser ones.
step_portable() {
    local failed=0 options
    for options in '' no-subgroups,bounds-checks,apple-limits no-matrices,amd-limits; do
        for tests in tests/*; do
            DWELL_PORTABLE=$options "$tests" --ignored portable:: || failed=1
        done
    done
    python3 tools/htj2k_figures.py data/images rates --devices vulkan --folder "$models"
    return $failed
}

step_models() {
    tools/gpu_figures.sh "$DWELL_BIN" "$models"
}

step_offloading() {
    tools/offload_figures.sh "$DWELL_BIN" "$models" speed
}

step_tiers() {
    tools/offload_figures.sh "$DWELL_BIN" "$models" tiers
}

step_runtime() {
    bin/overheads
    bin/ring
}

step_htj2k() {
    grep --max-count 1 'model name' /proc/cpuinfo
    python3 tools/htj2k_figures.py data/images start rates latency slides --devices cuda cpu --folder "$models"
}

[ $# -gt 0 ] || set -- tests models offloading tiers runtime htj2k portable
for step in "$@"; do
    declare -F "step_$step" >/dev/null || { echo "error: there is no step \"$step\"" >&2; exit 2; }
    "step_$step"
done
