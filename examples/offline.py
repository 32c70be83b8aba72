"""`LLM()` with a host tier: a prompt that has left the device comes back without being computed again.

python examples/offline.py [MODEL]
"""

import sys

from vllm import LLM, SamplingParams

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The lighthouse keeper climbed the stairs every night, lit the lamp and wrote down the ships he saw. " * 7


def main() -> None:
    small = dict(enforce_eager=True, max_model_len=512, max_num_seqs=4, num_gpu_blocks_override=16)
    llm = LLM(MODEL, dtype="float16", kv_offloading_size=0.5, disable_log_stats=False, **small)
    for _ in range(2):
        (output,) = llm.generate(PROMPT + "One night", SamplingParams(seed=1, max_tokens=8), use_tqdm=False)
        print(f"{output.num_cached_tokens} tokens were cached. One night{output.outputs[0].text}")
        llm.reset_prefix_cache()
    for metric in llm.get_metrics():
        if metric.name == "vllm:kv_tier_hits":
            print(f"The {metric.labels['tier']} tier gave {metric.value} tokens.")


if __name__ == "__main__":
    main()
