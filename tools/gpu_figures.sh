#!/usr/bin/env bash
# Measures the GPU figures of docs/benchmarks.md with the program DWELL. The random-weight models, up to 73 GB, are made in
# FOLDER unless they are there; a RAM disk suits.
set -euo pipefail

dwell=${1:?usage: gpu_figures.sh DWELL FOLDER}
folder=${2:?usage: gpu_figures.sh DWELL FOLDER}
tools=$(dirname "$0")
shapes=(qwen3-30b-a3b qwen3.5-35b-a3b gpt-oss-20b llama-3.2-1b)
for shape in "${shapes[@]}"; do
    [ -e "$folder/$shape.gguf" ] || python3 "$tools/synth_gguf.py" "$shape" "$folder/$shape.gguf" &
    jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job"; done
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
routed=$folder/qwen3-30b-a3b.gguf

bench() {
    "$dwell" bench --device cuda --runs 3 --model "$@"
}

# Runs a command against a server of MODEL with so many slots.
serving() {
    : >"$folder/log"
    "$dwell" serve --device cuda -m "$1" --parallel "$2" 2>"$folder/log" &
    until grep --quiet 'ready: ' "$folder/log"; do
        kill -0 $! || { cat "$folder/log" >&2; exit 1; }
        sleep 0.2
    done
    "${@:3}"
    kill $!
    wait $!
}

echo "== the first start, which compiles the kernels"
time DWELL_CACHE=$folder/kernels "$dwell" run --device cuda -m "$folder/qwen3.5-35b-a3b.gguf" --raw -n 1 a
rm --recursive "$folder/kernels"

for shape in "${shapes[@]}"; do
    model=$folder/$shape.gguf
    for executor in megakernel batch; do
        echo "== decode: $(basename "$model"), $executor"
        bench "$model" --executor $executor -p 0 -n 128 -d 0,8192
    done
    echo "== prefill: $(basename "$model")"
    bench "$model" -p 512,4096 -n 0
done

echo "== stages"
bench "$routed" --executor megakernel -p 0 --profile "$folder/trace.json"

echo "== run, with sampling"
"$dwell" run --device cuda -m "$routed" --raw --temp 0.7 --top-k 40 --top-p 0.9 --seed 1 -n 129 --json a |
    python3 -c 'import json, sys; reply = json.load(sys.stdin); print(len(reply["tokens"]), "tokens:", reply["timings"])'

echo "== from the start to the first token and out"
time "$dwell" run --device cuda -m "$routed" --raw -n 1 a

for tokens in 4096 40960; do
    echo "== a prompt of $tokens tokens, and the most memory in use on the card"
    nvidia-smi --id 0 --query-gpu=memory.used --format=csv,noheader --loop-ms 100 >"$folder/memory" &
    bench "$routed" -p $tokens -n 0
    kill $!
    sort --numeric-sort "$folder/memory" | tail -n 1
done

echo "== the CPU alone"
python3 "$tools/synth_gguf.py" granite-3.1-1b-a400m "$folder/granite.gguf"
"$dwell" bench --device cpu --model "$folder/granite.gguf"

for sequences in 2 4 8 16 32 64 128 256; do
    echo "== $sequences sequences"
    bench "$routed" -p 0 -n 64 -d 128 --sequences $sequences
done

echo "== a long context"
bench "$routed" -p 4,1024 -n 64 -d 32768
bench "$routed" -p 0 -n 64 -d 32768 --kv-cache q8_0

for sm in 80 86; do
    echo "== prefill with the kernels of sm_$sm"
    DWELL_SM=$sm bench "$routed" --executor batch -p 4096 -n 0
    DWELL_SM=$sm bench "$routed" --executor batch -p 1024 -n 0 -d 32768
done

echo "== through HTTP"
bench "$routed" -p 0 -n 256
serving "$routed" 32 python3 "$tools/serve_load.py"
serving "$routed" 1 python3 "$tools/serve_load.py" --watch 10

# The end token is the last of the vocabulary.
for shape in qwen3-30b-a3b:151935 qwen3.5-35b-a3b:248319; do
    echo "== agents: ${shape%:*}"
    serving "$folder/${shape%:*}.gguf" 16 python3 "$tools/agent_load.py" --eos "${shape#*:}"
done

for shape in qwen3.5-35b-a3b gpt-oss-20b; do
    for sequences in 4 32 256; do
        echo "== $sequences sequences: $shape"
        bench "$folder/$shape.gguf" -p 0 -n 64 -d 128 --sequences $sequences
    done
    echo "== a long context: $shape"
    bench "$folder/$shape.gguf" -p 4,512 -n 0 -d 32768
done

for shape in glm-4.7-flash nemotron-3-30b-a3b inkling-2-mini; do
    echo "== $shape"
    python3 "$tools/synth_gguf.py" $shape "$folder/other.gguf"
    bench "$folder/other.gguf" --executor batch -p 4096 -n 0
    bench "$folder/other.gguf" --executor batch -p 0 -n 128 -d 0,32768
    bench "$folder/other.gguf" --executor batch -p 0 -n 32 -d 128 --sequences 32
done

for format in Q4_K NVFP4 UINT4_G128 Q8_0 FP8 FP8_G128; do
    echo "== $format"
    python3 "$tools/synth_gguf.py" qwen3-30b-a3b "$folder/other.gguf" --layers 12 --format $format
    bench "$folder/other.gguf" --executor batch -p 4096 -n 128
done

rm "$folder"/{memory,log,trace.json,granite.gguf,other.gguf}
