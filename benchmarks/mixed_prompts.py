"""`vllm bench serve` with long and short prompts against a real server of the small real model, stock and plugin.

    simulator/run python -m benchmarks.mixed_prompts

Both get the same prompts at the same times, and nothing hits. The rate keeps about half of the time for the long ones.
The times are a CPU's, so only their ratios are shown. vLLM needs pandas for this, which only line 0.23 has.
"""

import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

from rigs import harness

NUM_PROMPTS, LONG_EVERY = 32, 8
LONG_WORDS, SHORT_WORDS, OUTPUT_TOKENS = 1500, 30, 12
LOAD = 0.5
# A CPU takes about as long for this many tokens as a card for the usual 2,048.
OPTIONS = dict(max_model_len=4096, max_num_batched_tokens=256, num_gpu_blocks_override=256)
FIGURES = {
    "mean_ttft_ms": "First token: mean",
    "median_ttft_ms": "Median",
    "p99_itl_ms": "Gap between tokens: p99",
    "duration": "The whole run",
}


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(["one", "two", "red", "blue", "cat", "dog", "sun", "rain"], k=count))


def seconds_for_a_long_prompt(server: harness.Server) -> float:
    started = time.monotonic()
    server.complete(prompt=words(random.Random(1), LONG_WORDS), max_tokens=1)
    return time.monotonic() - started


def bench(server: harness.Server, directory: Path, rate: float) -> dict[str, float]:
    command = f"""vllm bench serve --dataset-name custom --dataset-path prompts.jsonl --skip-chat-template
    --custom-output-len {OUTPUT_TOKENS} --num-prompts {NUM_PROMPTS} --request-rate {rate} --ignore-eos --seed 0
    --model {server.model} --base-url {str(server.client.base_url).rstrip("/")} --temperature 0 --disable-tqdm
    --save-result --result-filename result.json"""
    subprocess.run(command.split(), cwd=directory, capture_output=True, check=True)
    result = json.loads((directory / "result.json").read_text())
    assert result["completed"] == NUM_PROMPTS
    return result


def main() -> None:
    rng, results, rate = random.Random(0), [], None
    prompts = [words(rng, SHORT_WORDS if index % LONG_EVERY else LONG_WORDS) for index in range(NUM_PROMPTS)]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "prompts.jsonl").write_text("".join(json.dumps({"prompt": one}) + "\n" for one in prompts))
        for enable in "01":
            env = harness.FORK | {"VLLM_ASCEND_CACHE_ENABLE": enable}
            with harness.server(harness.REAL_MODEL, directory, env, **OPTIONS) as server:
                seconds = seconds_for_a_long_prompt(server)
                rate = rate or LOAD * LONG_EVERY / seconds
                results.append(bench(server, directory, rate))
    stock, ours = results
    print(f"| {' | '.join(FIGURES.values())} |\n{'|---' * len(FIGURES)}|")
    print(f"| {' | '.join(f'{ours[figure] / stock[figure]:.2f}' for figure in FIGURES)} |")


if __name__ == "__main__":
    main()
