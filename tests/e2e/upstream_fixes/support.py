"""What the tests of stock's bugs share."""

import pytest
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

from rigs import harness
from rigs.fuzz.servers import TEMPLATE
from vllm_ascend_cache.upstream_fixes import table

STOCK = {"VLLM_ASCEND_CACHE_ENABLE": "0"}
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def on_lines_of(module):
    """Marks a test for the lines on which the table installs `module`."""
    rows = [fix for fix in table.FIXES if fix.module == module]
    assert rows, f"{module} is not in the table"
    return pytest.mark.line(*[harness.LINE] * any(fix.applies() for fix in rows))


def with_tokenizer(directory):
    """A server's options for a tokenizer of bytes, which it saves in `directory`."""
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    hf.GPT2Tokenizer({piece: index for index, piece in enumerate(pieces)}, []).save_pretrained(directory / "tokenizer")
    return dict(tokenizer=directory / "tokenizer", chat_template=TEMPLATE)
