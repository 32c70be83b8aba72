"""Asks a real model seeded questions alone and in a batch, with the plugin off and on. Then restarts it."""

import json
import os
import subprocess
import sys
import tempfile
import time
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
STORY = "The lighthouse keeper climbed the stairs every night, lit the lamp and wrote down the ships he saw. " * 26


def ask(result: Path, topics: list[str]) -> None:
    """Nothing here mentions the plugin: vLLM loads it."""
    from vllm import LLM, SamplingParams

    limits = dict(max_model_len=1024, max_num_seqs=8, max_num_batched_tokens=16, num_gpu_blocks_override=32)
    llm, report = LLM(MODEL, dtype="float16", enforce_eager=True, **limits), {}
    if "seeds" in topics:
        params = [SamplingParams(seed=seed, temperature=0.8, max_tokens=8 + seed) for seed in range(len(PROMPTS))]
        alone = [llm.generate(prompt, each, use_tqdm=False)[0] for prompt, each in zip(PROMPTS, params, strict=True)]
        together = llm.generate(PROMPTS, params, use_tqdm=False)
        report["seeds"] = [[a.outputs[0].text, b.outputs[0].text] for a, b in zip(alone, together, strict=True)]
    if "story" in topics:
        started = time.perf_counter()
        (output,) = llm.generate(STORY + "One night", SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
        seconds = time.perf_counter() - started
        report["story"] = [output.outputs[0].text, len(output.prompt_token_ids), output.num_cached_tokens, seconds]
    result.write_text(json.dumps(report))


def engine(directory: str, settings: dict[str, str], *topics: str) -> dict:
    """In a process of its own, since vLLM loads plugins once."""
    result = Path(directory, "result.json")
    command = [sys.executable, Path(__file__).resolve(), result, *topics]
    environment = os.environ | {f"VLLM_ASCEND_CACHE_{name}": value for name, value in settings.items()}
    done = subprocess.run(
        command, env=environment, cwd=directory, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode:
        sys.exit(done.stdout)
    return json.loads(result.read_text())


def show_seeds(pairs: list[list[str]]) -> None:
    for prompt, (alone, together) in zip(PROMPTS, pairs, strict=True):
        print(f"  {'same' if alone == together else 'CHANGED':<8}{prompt}... {alone!r}")
        if alone != together:
            print(f"  {'':<8}{'in the batch:':>{len(prompt) + 3}} {together!r}")
    print(f"  {sum(alone == together for alone, together in pairs)} of {len(pairs)} answers are reproduced.")


def show_story(text: str, length: int, cached: int, seconds: float) -> None:
    print(f"  A prompt of {length} tokens; {cached} of them came from the disk. {seconds:.1f} s: One night{text!r}")


def main() -> None:
    print(f"{MODEL} answers {len(PROMPTS)} seeded prompts, each alone and then all in one batch.")
    with tempfile.TemporaryDirectory() as directory:
        disk = {"DISK_DIR": directory, "DISK_SIZE": "1GiB"}
        print("\nStock vllm-ascend (starting the engine)", flush=True)
        show_seeds(engine(directory, {"ENABLE": "0"}, "seeds")["seeds"])
        print("\nWith vllm-ascend-cache and a disk tier (starting the engine)", flush=True)
        first = engine(directory, disk, "seeds", "story")
        show_seeds(first["seeds"])
        show_story(*first["story"])
        print("\nThe same, after a restart (starting the engine)", flush=True)
        again = engine(directory, disk, "story")["story"]
        show_story(*again)
        print(f"  The answer is {'the same' if again[0] == first['story'][0] else 'NOT the same'}.")


if __name__ == "__main__":
    if sys.argv[1:]:
        ask(Path(sys.argv[1]), sys.argv[2:])
    else:
        main()
