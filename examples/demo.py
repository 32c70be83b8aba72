"""Asks a real model the same seeded questions alone and in a batch, with the plugin off and then on."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Once upon a time",
    "My favourite recipe starts with",
    "The strangest thing about the old house was",
    "A good name for a cat is",
    "Dear diary, today",
    "The robot looked at the sunset and",
]


def ask(result: Path) -> None:
    """Nothing here mentions the plugin: vLLM loads it."""
    from vllm import LLM, SamplingParams

    limits = dict(max_model_len=512, max_num_seqs=8, max_num_batched_tokens=16, num_gpu_blocks_override=32)
    llm = LLM(MODEL, dtype="float16", enforce_eager=True, **limits)
    params = [SamplingParams(seed=seed, temperature=0.8, max_tokens=8 + seed) for seed in range(len(PROMPTS))]
    alone = [llm.generate(prompt, each, use_tqdm=False)[0] for prompt, each in zip(PROMPTS, params, strict=True)]
    together = llm.generate(PROMPTS, params, use_tqdm=False)
    result.write_text(
        json.dumps([[a.outputs[0].text, b.outputs[0].text] for a, b in zip(alone, together, strict=True)])
    )


def answers(enable: str) -> list[list[str]]:
    """From a process of its own, since vLLM loads plugins once."""
    with tempfile.TemporaryDirectory() as directory:
        result = Path(directory, "result.json")
        command = [sys.executable, Path(__file__).resolve(), result]
        environment = os.environ | {"VLLM_ASCEND_CACHE_ENABLE": enable}
        done = subprocess.run(
            command, env=environment, cwd=directory, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if done.returncode:
            sys.exit(done.stdout)
        return json.loads(result.read_text())


def main() -> None:
    print(f"{MODEL} answers {len(PROMPTS)} seeded prompts, each alone and then all in one batch.")
    for title, enable in [("Stock vllm-ascend", "0"), ("With vllm-ascend-cache", "1")]:
        print(f"\n{title} (starting the engine)", flush=True)
        pairs = answers(enable)
        for prompt, (alone, together) in zip(PROMPTS, pairs, strict=True):
            print(f"  {'same' if alone == together else 'CHANGED':<8}{prompt}... {alone!r}")
            if alone != together:
                print(f"  {'':<8}{'in the batch:':>{len(prompt) + 3}} {together!r}")
        print(f"  {sum(alone == together for alone, together in pairs)} of {len(pairs)} answers are reproduced.")


if __name__ == "__main__":
    if sys.argv[1:]:
        ask(Path(sys.argv[1]))
    else:
        main()
