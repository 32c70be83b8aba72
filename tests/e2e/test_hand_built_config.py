"""The worker classes that the manual names, in a `VllmConfig` that never met `EngineArgs`."""

import json
import os
import subprocess
import sys

import pytest

from rigs import harness

PROMPT = [5, 6, 7, 8]
SEEDED = dict(seed=7, temperature=1.0, max_tokens=12, ignore_eos=True)
SCRIPT = """
import json, sys
from vllm import LLMEngine, SamplingParams
from vllm.config import CacheConfig, ModelConfig, ParallelConfig, SchedulerConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

model, worker, prompt, options = json.loads(sys.argv[1])
load_general_plugins()
current_platform.pre_register_and_update()
config = VllmConfig(
    model_config=ModelConfig(model, dtype="float16", enforce_eager=True, max_model_len=1024, skip_tokenizer_init=True),
    cache_config=CacheConfig(num_gpu_blocks_override=128),
    scheduler_config=SchedulerConfig(max_model_len=1024, is_encoder_decoder=False, max_num_seqs=16),
    parallel_config=ParallelConfig(worker_cls=worker),
)
engine = LLMEngine.from_vllm_config(config)
engine.add_request("0", {"prompt_token_ids": prompt}, SamplingParams(**options))
outputs = []
while engine.has_unfinished_requests():
    outputs += engine.step()
print("TOKENS", list(outputs[-1].outputs[0].token_ids))
"""


@pytest.mark.full
def test_it_gives_the_seeded_tokens_of_an_ordinary_engine(lookup_model, tmp_path):
    with harness.engine(lookup_model, tmp_path, skip_tokenizer_init=True) as ordinary:
        (expected,) = ordinary.generate([PROMPT], [SEEDED])
    worker = f"vllm_ascend_cache.adapters.v{harness.LINE.replace('.', '_')}.worker.Worker"
    command = [sys.executable, "-c", SCRIPT, json.dumps([str(lookup_model), worker, PROMPT, SEEDED])]
    env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert f"TOKENS {list(expected.outputs[0].token_ids)}" in done.stdout, done.stdout + done.stderr
