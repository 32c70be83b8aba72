import json

import pytest

from tests.ut.tools.mock_server import serving


@pytest.fixture
def server(monkeypatch):
    for name in ("VLLM_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("vllm_ascend_cache.tools.client._RETRY_SECONDS", (0, 0))
    with serving() as running:
        yield running


@pytest.fixture
def second_server():
    with serving() as running:
        yield running


@pytest.fixture
def trace(tmp_path):
    """Two prompts of two full blocks and a partial one, asked for in turn."""
    path = tmp_path / "costs $5^ or $6.jsonl"
    path.write_text("\n".join(json.dumps({"input_length": 1280, "hash_ids": [n, 7, 8]}) for n in (1, 2, 1, 2)))
    return str(path)


@pytest.fixture
def model(tmp_path):
    """A block of 512 tokens takes 1/4 GiB."""
    (tmp_path / "config.json").write_text('{"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}')
    return str(tmp_path)
