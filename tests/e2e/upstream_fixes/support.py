"""What the tests of stock's bugs share."""

import re

import pytest
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

from rigs import harness
from rigs.fuzz.servers import TEMPLATE
from vllm_ascend_cache.upstream_fixes import table

STOCK = {"VLLM_ASCEND_CACHE_ENABLE": "0"}
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_ALL_FIXES = table.FIXES


def on_lines_of(module):
    """Marks a test for the lines on which the table installs `module`."""
    rows = [fix for fix in _ALL_FIXES if fix.module == module]
    assert rows, f"{module} is not in the table"
    return pytest.mark.line(*[harness.LINE] * any(fix.applies() for fix in rows))


def with_tokenizer(directory):
    """A server's options for a tokenizer of bytes, which it saves in `directory`."""
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    hf.GPT2Tokenizer({piece: index for index, piece in enumerate(pieces)}, []).save_pretrained(directory / "tokenizer")
    return dict(tokenizer=directory / "tokenizer", chat_template=TEMPLATE)


def _take_out(module):
    table.FIXES = tuple(fix for fix in table.FIXES if fix.module != module)


class _WithoutRow:
    """It is unpickled as None in the engine's process, and takes its rows out of the table there."""

    def __init__(self, module):
        self._module = module

    def __reduce__(self):
        return _take_out, (self._module,)


def without(module):
    """Options for `harness.engine`, which give our engine without this one fix."""
    return dict(revision=_WithoutRow(module))


def assert_ends_the_engine(engine, cause, prompt, options=None, adapter=None):
    """`cause` is a pattern for the engine's log."""
    params = dict(max_tokens=2, temperature=0)
    engine.generate([[1]], [params])
    assert engine.run(_is_fatal, prompt, params | (options or {}), adapter)
    assert re.search(cause, engine.log())


def _is_fatal(llm, prompt, options, adapter):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.exceptions import EngineDeadError

    try:
        llm.generate(prompt, SamplingParams(**options), lora_request=adapter and LoRARequest(**adapter))
    except EngineDeadError:
        return True
    return False
