"""Logs of OpenAI-style requests, with a real tokenizer."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from rigs import harness
from rigs.commands import run_in_process
from rigs.harness import REAL_MODEL
from rigs.recording import replayed
from vllm_ascend_cache.tools.json_lines import TraceError
from vllm_ascend_cache.tools.prompts.tokenizing import LogTokenizer
from vllm_ascend_cache.tools.request_log import read_request

RULES = "Answer in few words, and name your source. " * 30
FIRST = [{"role": "system", "content": RULES}, {"role": "user", "content": "缓存是什么? " * 15}]
PARTS = [{"type": "text", "text": "Why?"}, {"type": "text", "text": "And how?"}]
BODIES = [
    {"messages": FIRST},
    {"messages": [*FIRST, {"role": "assistant", "content": "A store."}, {"role": "user", "content": PARTS}]},
    {"messages": [FIRST[0], {"role": "user", "content": "Hello"}], "add_generation_prompt": False},
    {"messages": FIRST, "cache_salt": "another tenant"},
    {"prompt": RULES},
    {"prompt": [RULES + "Now go on.", "Hello"]},
]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text("\n".join(json.dumps(body, ensure_ascii=False) for body in BODIES), "utf-8")
    return path


def text_of(tokenizer, **body):
    reader, request = LogTokenizer(lambda: tokenizer), read_request(1, body)
    (tokens,) = reader.prompts(request, reader.chat_of(request))
    return tokenizer.decode(list(tokens))


def test_chat_goes_through_the_models_template(tokenizer):
    text = text_of(tokenizer, messages=[{"role": "system", "content": None}, {"role": "user", "content": PARTS}])
    assert text == "<|im_start|>system\n<|im_end|>\n<|im_start|>user\nWhy?\nAnd how?<|im_end|>\n<|im_start|>assistant\n"


def test_template_gets_tools_calls_and_its_own_arguments(tokenizer, monkeypatch):
    template = "{{ tools[0].function.name }} {{ messages[0].tool_calls[0].function.arguments.city }} {{ mood }}"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Wuhan"}'}}
    body = dict(messages=[{"role": "assistant", "tool_calls": [call]}], tools=[{"function": {"name": "weather"}}])
    assert text_of(tokenizer, **body, chat_template_kwargs={"mood": "calm"}) == "weather Wuhan calm"


def test_images_tell_prompts_apart(tokenizer):
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}} for data in "AAB"]
    first, same, other = (text_of(tokenizer, messages=[{"role": "user", "content": [part]}]) for part in parts)
    assert first == same != other


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('No.') }}", "template refuses it: No.")]
)
def test_chat_that_cannot_be_rendered_is_named(tokenizer, monkeypatch, template, cause):
    monkeypatch.setattr(tokenizer, "chat_template", template)
    with pytest.raises(TraceError, match=f"^line 1: .*{cause}"):
        text_of(tokenizer, messages=FIRST)


def test_model_needs_its_tokenizer_files(tokenizer, log, tmp_path, capsys):
    config = shutil.copyfile(hf_hub_download(REAL_MODEL, "config.json"), tmp_path / "config.json")
    assert run_in_process("replay", log, "--model", config) == 2
    assert "tokenizer" in capsys.readouterr().err
    tokenizer.save_pretrained(tmp_path)
    row = replayed(log, "--model", config)[-1]
    # The second chat hits the first one's three blocks. The third, and the second completion, hit the rules' two.
    assert row["hit_tokens"] == (3 + 2 + 2) * 128


@harness.full_except_on("0.35")
def test_command_tokenises_without_the_npu_driver(tokenizer, log, tmp_path):
    """Where there is no driver, torch_npu cannot be imported."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libascend_hal.so: no such file')")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    command = [sys.executable, "-m", "vllm_ascend_cache.tools.main", "replay", log, "--model", REAL_MODEL, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=harness.ROOT, env=env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == replayed(log, "--model", REAL_MODEL)


@pytest.mark.full
def test_log_gives_what_the_server_records_of_the_same_requests(log, tmp_path):
    trace = tmp_path / "trace.jsonl"
    with harness.server(REAL_MODEL, tmp_path, harness.FORK | {"VLLM_ASCEND_CACHE_TRACE_FILE": str(trace)}) as server:
        for body in BODIES:
            request = read_request(1, body)
            assert server.post(request.path, **request.body, max_tokens=1).status_code == 200
    assert replayed(log, "--model", REAL_MODEL, "--blocks=50") == replayed(trace, "--model", REAL_MODEL, "--blocks=50")
