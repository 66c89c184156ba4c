#!/usr/bin/env bash
# The comparisons of docs/bench.md. It prints their tables, and draws their plots in docs/plots.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p docs/plots
set -x

python benchmarks/released.py build/experts 5
python benchmarks/workloads.py lite build/lite

mixpass bench build/experts --weights int4 --compare split_decode_attn=on,off --batch-max-tokens 144 --steady \
  --requests 32 --concurrency 16 --prompt-tokens 2048 --new-tokens 256 --repeats 3

mixpass bench build/lite --compare split_decode_attn=on,off --batch-max-tokens 144 --steady \
  --requests 32 --concurrency 16 --prompt-tokens 2048 --new-tokens 256 --plot docs/plots/split.png

mixpass bench build/lite --compare split_decode_attn=on,off --batch-max-tokens 144 --repeats 24 \
  --requests 3 --concurrency 2 --prompt-tokens 1024 --new-tokens 32

python benchmarks/needle.py

mixpass bench build/lite --compare enable_prefill_decode_mixed=on,off --repeats 3 \
  --trace benchmarks/traces/long_prompt.jsonl --plot docs/plots/mixed.png

mixpass bench build/lite --compare prefill_interval=16,none --no-enable-prefill-decode-mixed --max-running-requests 32 \
  --trace benchmarks/traces/heavy_decode.jsonl --plot docs/plots/guard.png
