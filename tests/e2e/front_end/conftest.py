import pytest

from rigs.architectures import multimodal, poolers


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """Qwen3 with a tokenizer of bytes. It generates, embeds or reranks, as it is told."""
    poolers.qwen3_embedding(path := tmp_path_factory.mktemp("text"))
    return path


@pytest.fixture(scope="session")
def speech_model(tmp_path_factory):
    multimodal.qwen3_asr(path := tmp_path_factory.mktemp("speech"))
    return path
