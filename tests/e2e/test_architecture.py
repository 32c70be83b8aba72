"""docs/architecture.md follows a disk hit through the code. A real one makes those calls, in that order."""

import itertools
import json
import os
import re
import subprocess
import sys

from rigs import harness
from rigs.tiers import BLOCK, disk

pytestmark = harness.full_except_on("0.30")

SCRIPT = """
import json, sys, threading, time

calls = []
def note(frame, event, _):
    if event == "call" and "vllm_ascend_cache" in frame.f_code.co_filename:
        calls.append(frame.f_code.co_qualname)

from vllm import LLM, SamplingParams

threading.setprofile(note)
llm = LLM(sys.argv[1], skip_tokenizer_init=True, **json.loads(sys.argv[2]))
tiers = llm.llm_engine.engine_core.engine_core.scheduler.connector.side.tiers
def ask(length, **extra_args):
    params = SamplingParams(max_tokens=32, ignore_eos=True, extra_args=extra_args)
    return llm.generate({"prompt_token_ids": [5] * length}, params, use_tqdm=False)[0]

ask(int(sys.argv[3]))
while tiers.is_writing:
    time.sleep(0.01)
assert llm.reset_prefix_cache()
tiers.host.clear()
calls.clear()
sys.setprofile(note)
output = ask(2 * int(sys.argv[3]), cache_from="device")
sys.setprofile(None)
with open(sys.argv[4], "w") as file:
    json.dump([output.kv_transfer_params["ascend_cache_hits"], list(calls)], file)
"""


def test_a_real_disk_hit_makes_the_calls_that_the_page_names_in_their_order(dense_model, tmp_path):
    page = (harness.ROOT / "docs" / "architecture.md").read_text()
    named = re.findall(r"`([A-Z]\w+\.\w+)`", page.split("## One request")[1].split("\n## ")[0])
    arguments = [dense_model, json.dumps(harness.BASE_OPTIONS), str(2 * BLOCK + 1), tmp_path / "trace.json"]
    env = os.environ | disk(tmp_path / "disk") | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    subprocess.run([sys.executable, "-c", SCRIPT, *arguments], env=env, check=True, timeout=harness.TIMEOUT)

    hits, calls = json.loads((tmp_path / "trace.json").read_text())
    assert hits == {"device": 0, "host": 0, "disk": 2 * BLOCK}
    assert len(named) > 20
    later_calls = iter(calls)
    assert list(itertools.takewhile(lambda name: name in later_calls, named)) == named
