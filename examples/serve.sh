#!/usr/bin/env bash
# usage: serve.sh dense|w8a8sc|moe|vision|hybrid|hybrid-4-chips [MODEL [FLAG...]]
# vllm-ascend's own 310P recipes, with the caches on. A later flag overrides an earlier one. See docs/recipes.md.
set -euo pipefail

hybrid=(--mamba-ssm-cache-dtype float16 --limit-mm-per-prompt '{"image": 0, "video": 0}')
# `sizes` are the numbers of tokens in a decode step that get a graph. With several chips, a card has room for two.
case ${1-} in
dense)
    model=Qwen/Qwen3-8B sizes=1,2,4,8,16
    flags=(--max-model-len 16384)
    ;;
w8a8sc)
    # vllm-ascend's tutorial makes this checkpoint, for the number of chips that it will run on.
    model=./Qwen3-8B-w8a8sc sizes=1,2,4,8,16
    flags=(--max-model-len 20480 --quantization ascend --load-format sharded_state)
    ;;
moe)
    model=./Qwen3-30B-A3B-w8a8 sizes=1,16
    flags=(--max-model-len 16384 --quantization ascend --tensor-parallel-size 2)
    ;;
vision)
    model=Qwen/Qwen3-VL-8B-Instruct sizes=1,2,4,8,16
    flags=(--max-model-len 16384 --async-scheduling --mm-processor-cache-gb 4)
    ;;
hybrid)
    model=Qwen/Qwen3.5-9B sizes=3,12,48
    flags=(--max-model-len 32768 "${hybrid[@]}" --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}')
    ;;
hybrid-4-chips)
    model=Qwen/Qwen3.5-27B sizes=6,24
    flags=(--max-model-len 32768 "${hybrid[@]}" --speculative-config '{"method": "mtp", "num_speculative_tokens": 5}'
        --tensor-parallel-size 4 --async-scheduling)
    ;;
*)
    echo "usage: $0 dense|w8a8sc|moe|vision|hybrid|hybrid-4-chips [MODEL [FLAG...]]" >&2
    exit 2
    ;;
esac

exec vllm serve "${2:-$model}" --host 127.0.0.1 --dtype float16 --max-num-seqs 16 \
    --compilation-config "{\"cudagraph_mode\": \"FULL_DECODE_ONLY\", \"cudagraph_capture_sizes\": [$sizes]}" \
    --additional-config '{"ascend_compilation_config": {"enable_npugraph_ex": false, "fuse_norm_quant": false}}' \
    --enable-prefix-caching --kv-offloading-size 16 --enable-prompt-tokens-details "${flags[@]}" "${@:3}"
