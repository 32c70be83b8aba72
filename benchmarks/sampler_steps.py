"""What a sampling option adds to an engine's decode step: 32 requests with top-k and top-p, and 2,000 tokens each.

    simulator/run [--line 0.35] python -m benchmarks.sampler_steps

The model is tiny but for its vocabulary. The counts come from the simulator and carry over to a card.
"""

import os
import random
import tempfile

import numpy as np
import transformers as hf
from torch_npu import simulation

from rigs.harness import BASE_OPTIONS, REAL_MODEL
from vllm_ascend_cache.tools.table import table

BATCH, VOCAB, HISTORY, NUM_STEPS = 32, 151_936, 2_000, 4
LONG_ARRAY = {"type": "array", "items": {"type": "integer"}, "minItems": 200}
# Each option, and how many of the requests have it.
CASES = {
    "Repetition penalty": (dict(repetition_penalty=1.05), BATCH),
    "Presence penalty": (dict(presence_penalty=1.5), BATCH),
    "All three penalties": (dict(repetition_penalty=1.05, presence_penalty=1.5, frequency_penalty=0.5), BATCH),
    "A penalty on one row": (dict(presence_penalty=1.5), 1),
    "A JSON schema on every row": (dict(schema=LONG_ARRAY), BATCH),
    "A JSON schema on one row": (dict(schema=LONG_ARRAY), 1),
    "Logit bias": (dict(logit_bias={11: 2.0, 12: -2.0}), BATCH),
}


def start(directory):
    from vllm import LLM

    shape = dict(hidden_size=32, intermediate_size=64, num_attention_heads=1, num_key_value_heads=1, head_dim=64)
    hf.Qwen3ForCausalLM(hf.Qwen3Config(vocab_size=VOCAB, num_hidden_layers=1, **shape)).half().save_pretrained(
        directory
    )
    sizes = dict(max_model_len=2 * HISTORY, max_num_batched_tokens=2 * HISTORY, max_num_seqs=BATCH)
    return LLM(directory, tokenizer=REAL_MODEL, enable_prefix_caching=True, **BASE_OPTIONS | sizes).llm_engine


def params(schema=None, **options):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    grammar = schema and StructuredOutputsParams(json=schema)
    common = dict(temperature=0.7, top_k=20, top_p=0.8, max_tokens=100, ignore_eos=not schema, detokenize=False)
    return SamplingParams(structured_outputs=grammar, **common, **options)


def per_step(engine, name, options, num_rows):
    """Launches, waits, and bytes over the bus, once every request is decoding."""
    shared = random.Random(0).choices(range(1_000, 40_000), k=HISTORY - 1)
    ids = [f"{name} {index}" for index in range(BATCH)]
    for index, request_id in enumerate(ids):
        engine.add_request(
            request_id, {"prompt_token_ids": [*shared, index]}, params(**options if index < num_rows else {})
        )
    decoding = set()
    while len(decoding) < BATCH:
        decoding.update(output.request_id for output in engine.step() if len(output.outputs[0].token_ids) > 2)
    with simulation.counting() as counts:
        assert [len(engine.step()) for _ in range(NUM_STEPS)] == [BATCH] * NUM_STEPS
    engine.abort_request(ids)
    while engine.has_unfinished_requests():
        engine.step()
    return (
        np.array([counts.launches, counts.synchronisations, counts.bytes_to_device + counts.bytes_to_host]) / NUM_STEPS
    )


def main():
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The counters are this process's.
    with tempfile.TemporaryDirectory() as directory:
        engine = start(directory)
        plain, rows = per_step(engine, "plain", {}, 0), []
        for name, case in CASES.items():
            added = [f"{value:,.0f}" for value in per_step(engine, name, *case) - plain]
            rows.append(dict(zip(["Option", "Launches", "Waits", "Bytes"], [name, *added], strict=True)))
        engine.engine_core.shutdown()
    print(table(rows, left=("Option",)))


if __name__ == "__main__":
    main()
