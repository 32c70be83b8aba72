#!/usr/bin/env bash
# usage: serve.sh dense|hybrid|vision [MODEL [FLAG...]]
# Flags that keep on the caches which vllm-ascend's own 310P recipes switch off. A later flag overrides an earlier one.
set -euo pipefail

case ${1-} in
dense)
    model=Qwen/Qwen3-8B
    flags=(--max-model-len 16384)
    ;;
hybrid)
    model=Qwen/Qwen3.5-9B
    flags=(--max-model-len 32768 --mamba-ssm-cache-dtype float16 --limit-mm-per-prompt '{"image": 0, "video": 0}'
        --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}')
    ;;
vision)
    model=Qwen/Qwen3-VL-8B-Instruct
    flags=(--max-model-len 16384 --mm-processor-cache-gb 4)
    ;;
*)
    echo "usage: $0 dense|hybrid|vision [MODEL [FLAG...]]" >&2
    exit 2
    ;;
esac

exec vllm serve "${2:-$model}" --host 127.0.0.1 --dtype float16 --max-num-seqs 16 --enable-prefix-caching \
    --kv-offloading-size 16 --enable-prompt-tokens-details "${flags[@]}" "${@:3}"
