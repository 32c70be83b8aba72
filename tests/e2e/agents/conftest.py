import pytest

from rigs.architectures import decoders
from rigs.architectures.parts import byte_tokenizer


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Qwen3 with a tokenizer of bytes."""
    decoders.qwen3(path := tmp_path_factory.mktemp("chat"))
    byte_tokenizer().save_pretrained(path)
    return path
