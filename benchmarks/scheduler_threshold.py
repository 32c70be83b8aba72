"""How long a hit waits behind cold prompts of 32K tokens, with and without `--long-prefill-token-threshold`.

    simulator/run python -m benchmarks.scheduler_threshold

Counts the tokens that vLLM's real scheduler has the model compute between the hit's arrival and its first token.
Prompts go in the order of their arrival, since the planner's order would need no threshold.
"""

import argparse
import itertools

from benchmarks.retention import print_header, print_row
from rigs.scheduler import LINE, Rig

COLD_TOKENS, HIT_TOKENS, NEW_TOKENS = 32_768, 8192, 200
MODELS = {"dense": dict(), "hybrid": dict(layout="hybrid", block_size=384, num_drafts=2)}


def tokens_waited(threshold: int, num_cold: int, model: str) -> tuple[int, int]:
    """With the number of steps that the cold prompts take."""
    limits = dict(max_num_batched_tokens=2048, long_prefill_token_threshold=threshold)
    rig = Rig(2000, options={"prefill_order": "arrival"}, **limits, **MODELS[model])
    rig.serve([1] * HIT_TOKENS)
    cold = [rig.add([100 + index] * COLD_TOKENS) for index in range(num_cold)]
    rig.step()
    hit, waited, num_steps = rig.add([1] * HIT_TOKENS + [2] * NEW_TOKENS), 0, 1
    while not hit.is_finished():
        num_steps += not all(request.is_finished() for request in cold)
        waited += rig.step().total_num_scheduled_tokens
    while rig.is_busy:
        rig.step()
        num_steps += not all(request.is_finished() for request in cold)
    assert rig.cached_tokens[hit.request_id] > 0.9 * HIT_TOKENS
    return waited, num_steps


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print_header("Line", "Model", "Cold prompts", "No threshold: tokens, steps", "512")
    for model, num_cold in itertools.product(MODELS, (1, 3, 4)):
        cells = ("{:,}, {}".format(*tokens_waited(threshold, num_cold, model)) for threshold in (0, 512))
        print_row(LINE, model, num_cold, *cells)


if __name__ == "__main__":
    main()
