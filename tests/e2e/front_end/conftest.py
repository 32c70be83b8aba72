import pytest

from rigs.architectures import multimodal, poolers
from rigs.architectures.parts import byte_tokenizer


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """Qwen3 with a tokenizer of bytes. It generates, embeds or reranks, as it is told."""
    poolers.qwen3_embedding(path := tmp_path_factory.mktemp("text"))
    # The routes for decisions need each answer to be one token.
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def speech_model(tmp_path_factory):
    multimodal.qwen3_asr(path := tmp_path_factory.mktemp("speech"))
    return path
